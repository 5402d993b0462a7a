"""The package as a user installs it, outside the checkout."""

import shutil
import sys

from .processes import ROOT, run


def copy_source(folder):
    for name in ("trl_shaping", "configs"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, folder):
    """Installs the package in `folder/site`, and checks that its recipes came with it."""
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    outside = {"cwd": folder, "env": {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import trl_shaping; print(trl_shaping.__file__)", **outside)
    assert (site / "trl_shaping/py.typed").exists()
    run(site / "bin/trl-shaping", "recipes", "--copy", "configs", **outside)
    run("diff", "-r", folder / "configs", ROOT / "configs")
    return site


def run_quickstart_from_a_wheel(folder):
    # `build` makes the wheel from the sdist, so a file that either one lacks is missed here.
    run(sys.executable, "-m", "build", copy_source(folder / "source"), "--outdir", folder / "dist")
    site = install(*folder.glob("dist/*.whl"), folder)
    offline = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    printed = run(site / "bin/trl-shaping", "quickstart", cwd=folder, env=offline, timeout=1200)
    (folder / "printed").write_text(printed)
