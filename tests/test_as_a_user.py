"""Outside the checkout: the package from a wheel and from a git URL, and then the manual's examples."""

import json
import os
import shutil
import sys

import pytest

from .manual import examples_of
from .processes import ROOT, launch_two_ranks, run

pytestmark = pytest.mark.examples

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if examples_of(page)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("trl_shaping", "configs"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def installed(requirement, folder):
    """How to run the installed copy, once its recipes are copied to `folder` and found to be whole."""
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    outside = {"cwd": folder, "env": {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}}
    assert str(site) in run(sys.executable, "-c", "import trl_shaping; print(trl_shaping.__file__)", **outside)
    assert (site / "trl_shaping/py.typed").exists()
    run(site / "bin/trl-shaping", "recipes", "--copy", "configs", **outside)
    run("diff", "-r", folder / "configs", ROOT / "configs")
    return outside


@pytest.fixture(scope="module")
def after_quickstart(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    run(sys.executable, "-m", "build", source, "--outdir", folder / "dist")  # the wheel is built from the sdist
    outside = installed(*folder.glob("dist/*.whl"), folder)
    (folder / "printed").write_text(run(folder / "site/bin/trl-shaping", "quickstart", timeout=1200, **outside))
    return folder


def test_the_quickstart_runs_offline_from_a_wheel_and_every_method_gains(after_quickstart):
    runs = after_quickstart / "runs/quickstart"
    summary = json.loads((runs / "summary.json").read_text())
    assert list(summary) == ["grpo", "ears", "vane"]
    for scores in summary.values():
        assert scores["after"] - scores["before"] >= 0.25
        assert f"{scores['after']:.1%}" in (after_quickstart / "printed").read_text()
    assert (runs / "quickstart.png").read_bytes().startswith(b"\x89PNG")
    assert "Held-out results on number_sets" in (runs / "report.html").read_text(encoding="utf-8")


def test_a_copied_recipe_trains_on_two_ranks_from_a_git_url(source, model, tmp_path):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=source)
    outside = installed(f"git+{source.as_uri()}", tmp_path)
    recipe = ["--config", "configs/smollm2/mctaco_ears.yaml", "--max_steps", "2"]
    tiny = ["--model_name_or_path", model, "--dataset_name", "number_sets"]
    launch_two_ranks("-m", "trl_shaping", "train", *recipe, *tiny, **outside)
    output = tmp_path / "runs/smollm2/mctaco-ears"
    assert json.loads((output / "run.json").read_text())["processes"] == 2
    assert (output / "model.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_leave_the_quickstart_as_it_was(page, after_quickstart, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (quickstart := tmp_path / "runs/quickstart").symlink_to(after_quickstart / "runs/quickstart")
    before = {path: os.path.getmtime(path) for path in quickstart.glob("*/model.safetensors")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as in a notebook, or in a script in this folder
    namespace = {"__name__": "__main__"}
    for example in examples_of(page):
        example.run(namespace)
    assert {path: os.path.getmtime(path) for path in before} == before != {}
