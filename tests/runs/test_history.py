"""Reading a trainer's metrics, in the forms that users have them."""

import json
import shutil
import subprocess
import sys

import pytest
from trl import GRPOTrainer, RLOOConfig, RLOOTrainer

from tests import tiny
from tests.analysis.histories import write_state
from tests.processes import error_of
from trl_shaping.analysis import curves, diagnose
from trl_shaping.cli import main
from trl_shaping.runs.history import History
from trl_shaping.runs.history_files import read_history


def test_older_names_and_the_async_trainers_become_todays():
    history = History()
    old = {"completion_length": 9, "rewards/a": 1, "clip_ratio": 0.1, "rewards/org/rm/mean": 2, "epoch": 1}
    history.add(1, old | {"frac_zero_std_groups": 0.5, "rewards/a/group_std": 3, "rewards/a/unscored_groups": 0})
    history.add(1, {"completions/mean_length": 9})
    names = [
        "completions/mean_length",
        "rewards/a/mean",
        "clip_ratio/region_mean",
        "frac_reward_zero_std",
        "rewards/a/std",
    ]
    assert [history[name].values.tolist() for name in names] == [[9], [1], [0.1], [0.5], [3]]
    assert history.reward_names == ["a", "org/rm"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_state_under_any_name_in_any_encoding(tmp_path, encoding, capsys):
    file = write_state(tmp_path / "run", reward=lambda at: 0.4)
    (copy := tmp_path / "trainer_state (1).json").write_text(file.read_text(), encoding=encoding)
    main(["diagnose", str(copy), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed == diagnose(file).to_dict() == diagnose(file.parent).to_dict()
    assert (printed["format_version"], printed["troubles"]) == (1, ["no_progress"])


@pytest.mark.parametrize("size", [0, 100])
def test_a_state_that_is_being_written_gives_way_to_the_checkpoint_before(tmp_path, size, capsys):
    write_state(tmp_path / "checkpoint-200", count=20)
    half = write_state(tmp_path / "checkpoint-400")
    half.write_bytes(half.read_bytes()[:size])
    assert len(curves(tmp_path)) == 20
    assert "checkpoint-400" in diagnose(tmp_path).warnings[0]
    assert "is not whole JSON" in error_of(["diagnose", str(half)], capsys)


def test_another_kind_of_run_is_named(tmp_path, capsys):
    assert "not those of GRPO" in error_of(["diagnose", str(write_state(tmp_path, reward=None))], capsys)
    assert "save_state" in error_of(["diagnose", str(tmp_path.parent)], capsys)


@pytest.mark.parametrize(("trainer_class", "config"), [(GRPOTrainer, {}), (RLOOTrainer, {"config_class": RLOOConfig})])
def test_tensorboards_events_give_what_the_state_does(build, tmp_path, trainer_class, config):
    settings = {"max_steps": 6, "report_to": "tensorboard", "eval_strategy": "steps", "eval_steps": 3}
    trainer = build(trainer_class, settings=settings, eval_dataset=tiny.prompts(2), **config)
    trainer.train()
    (events,) = tmp_path.glob("runs/*/events.out.tfevents.*")
    trainer.state.save_to_json(tmp_path / "elsewhere.json")
    expected = curves(tmp_path / "elsewhere.json")
    for source in (tmp_path, tmp_path / "runs", events.parent, events):
        read = curves(source)
        assert list(read) == list(expected)
        assert read.to_numpy() == pytest.approx(expected.to_numpy(), nan_ok=True, rel=1e-5)
    assert read_history(events, print).settings["max_completion_length"] == 10

    shutil.copy(events, events.with_name(events.name + "0"))  # the run was started again
    assert "starts from the beginning" in diagnose(tmp_path).warnings[0]
    events.with_name(events.name + "0").write_bytes(events.read_bytes()[:-9000])
    assert 0 < len(curves(tmp_path)["reward"].dropna()) < 6


def test_the_command_loads_no_heavy_library_and_shows_no_progress_of_one(build, tmp_path):
    settings = {"log_completions": True, "report_to": "tensorboard"}
    build(GRPOTrainer, settings=settings).train()
    state = write_state(tmp_path / "other", completion_length=lambda at: 100 + 80 * at)  # whose advice needs the study
    program = (
        "import sys; from trl_shaping.cli import main\n"
        "for run in sys.argv[1:]: main(['diagnose', run])\n"
        "print({'torch', 'transformers', 'datasets', 'matplotlib', 'scipy.stats'} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, state, tmp_path], capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines()[-1] == "set()"
    assert "Generating" not in result.stderr
