"""Outside the checkout: the package from a wheel and from a git URL, and then the manual's examples."""

import json
import os

import pytest

from .installing import copy_source, install
from .manual import examples_of
from .processes import ON_LOOPBACK, ROOT, python, run

pytestmark = pytest.mark.examples

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if examples_of(page)]


def test_the_quickstart_runs_offline_from_a_wheel_and_every_method_gains(after_quickstart):
    runs = after_quickstart / "runs/quickstart"
    summary = json.loads((runs / "summary.json").read_text())
    assert list(summary) == ["grpo", "ears", "vane"]
    for scores in summary.values():
        assert scores["after"] - scores["before"] >= 0.25
        assert f"{scores['after']:.1%}" in (after_quickstart / "printed").read_text()
    assert (runs / "quickstart.png").read_bytes().startswith(b"\x89PNG")
    assert "Held-out results on number_sets" in (runs / "report.html").read_text(encoding="utf-8")


def test_a_copied_recipe_trains_from_a_git_url(model, tmp_path):
    source = copy_source(tmp_path / "source")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=source)
    site = install(f"git+{source.as_uri()}", tmp_path)
    recipe = ["--config", "configs/smollm2/mctaco_ears.yaml", "--max_steps", "2"]
    tiny = ["--model_name_or_path", model, "--dataset_name", "number_sets"]
    python("-m", "trl_shaping", "train", *recipe, *tiny, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert (tmp_path / "runs/smollm2/mctaco-ears/model.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_pages_examples_run_from_the_wheel(page, after_quickstart, users_folder):
    site = after_quickstart / "site"
    path = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    output = python(ROOT / "tests/manual.py", page, cwd=users_folder, env=ON_LOOPBACK | {"PYTHONPATH": path})
    assert f"The examples ran with {site}" in output
    if page.name == "scale.md":
        assert json.loads((users_folder / "runs/two-ranks/run.json").read_text())["processes"] == 2
