"""A sweep notices an edit to the code that its dotted paths name."""

import json
from pathlib import Path

import pytest

from trl_shaping._utils.plain import as_plain
from trl_shaping.experiments.sweeps.job_records import is_job_done, write_job_record
from trl_shaping.experiments.sweeps.user_code import module_checksums
from trl_shaping.runs.sweep_plan import Job

FILES = {
    "mine/__init__.py": "from .rewards import pay",
    "mine/rewards.py": "import math, torch\nfrom helpers.scale import SCALE\ndef pay(): return SCALE",
    "mine/unused.py": "X = 1",
    "helpers/scale.py": "SCALE = 1\nraise SystemExit('a sweep must not import it')",
    "data.py": "X = 1",
}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def finished(**config):
    job = Job("train", {"output_dir": "out", "dataset_name": "data.jsonl", **config})
    job.folder.mkdir()
    write_job_record(job, module_checksums(as_plain(job.config)), is_done=True)
    return job


@pytest.mark.parametrize(
    "config",
    [
        {"reward_funcs": ["set_correctness_reward", "mine.pay"]},
        {"reward_funcs": ["{name: mine.rewards.pay, weight: 2}"]},
        {"reward_funcs": [{"name": "GatedProcessReward", "gate": "mine.pay"}]},
        {"method": {"name": "mine.pay"}},
        {"answer_extractor": "mine.pay"},
        {"tasks": [{"name": "data.jsonl", "grader": "mine.pay"}]},
    ],
    ids=str,
)
@pytest.mark.parametrize("module", ["mine.rewards", "helpers.scale"])
def test_an_edit_to_a_named_or_an_imported_module_is_noticed(config, module):
    job, file = finished(**config), Path(module.replace(".", "/") + ".py")
    assert list(module_checksums(job.config)) == ["helpers.scale", "mine", "mine.rewards"]
    file.write_text(f"# A comment\n\n{file.read_text()}")
    assert is_job_done(job)
    file.write_text(file.read_text().replace("SCALE", "FACTOR"))
    with pytest.raises(ValueError, match=f"another version of the module .*{module}"):
        is_job_done(job)


def test_a_record_without_checksums_is_still_finished():
    job = finished(method="mine.pay")
    record = json.loads(Path("out/sweep_job.json").read_text())
    del record["modules"]
    Path("out/sweep_job.json").write_text(json.dumps(record))
    assert is_job_done(job)


def test_an_object_from_a_module_counts_and_installed_packages_do_not():
    from tests.tiny import token_reward

    entries = [token_reward, "trl.rewards.accuracy_reward", "json.loads", "no.such.module"]
    assert list(module_checksums(as_plain({"reward_funcs": entries}))) == ["tests", "tests.tiny"]
