"""`diagnose` and `report` on runs that we did not train, and the troubles that show during training."""

import shutil

import pandas as pd
import pytest
from trl import GRPOTrainer

from tests import planted
from tests.files import write_jsonl
from tests.processes import ROOT, error_of
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import curves, diagnose, read_rollouts, replay, write_report
from trl_shaping.cli import main


def never(completions, **kwargs):
    return [0.0] * len(completions)


def test_a_stock_run_is_read_from_its_folder_its_completions_or_its_checkpoint_alone(build, tmp_path, capsys):
    settings = {"log_completions": True, "per_device_train_batch_size": 64, "max_completion_length": 3}
    build(GRPOTrainer, rewards=never, settings=settings | {"save_strategy": "steps"}).train()
    for source in (tmp_path, tmp_path / "completions"):
        assert diagnose(source).troubles == ["dead_reward", "cut_off", "rare_success", "level_groups"]
        assert {"reward", "accuracy", "length", "entropy"} <= set(curves(source))
    assert '"total":48' in write_report(tmp_path, tmp_path / "report.html").read_text(encoding="utf-8")
    shutil.rmtree(tmp_path / "completions")
    capsys.readouterr()
    main(["diagnose", str(tmp_path)])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(text in printed for text in ("Cut-off answers (cut_off). ", "log_completions", "Not measured:"))
    assert "no rollouts" in write_report(tmp_path, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "has no rollout log" in error_of(["replay", str(tmp_path)], capsys)


@pytest.mark.parametrize("name", ["verl_rollout_dump", "batch_per_line_log", "gym_rollouts"])
def test_what_replay_reads_gets_a_diagnosis_and_a_report(name, tmp_path):
    file = ROOT / f"tests/cases/files/{name}.jsonl"
    assert diagnose(file).headline.startswith("Too little")
    groups = replay(file, {"grpo": []}).summary.attrs["groups"]
    assert f'"total":{groups}' in write_report(file, tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_users_file_with_its_columns_and_sources(tmp_path, capsys):
    rows = [{"prompt": f"q{i}", "set": "ab"[i % 2], "texts": list("wxyz"), "ok": [i % 2, 0, 0, 0]} for i in range(80)]
    write_jsonl(file := tmp_path / "rows.jsonl", rows)
    main(["diagnose", str(file), "--columns", "{completion: texts, reward: ok, source: set}"])
    printed = capsys.readouterr().out
    assert "\nSuccesses are rare (rare_success). 50% of groups" in printed
    assert "In the source a: Successes are rare (rare_success). 100%" in printed
    assert "In the source b: Too little could be measured" in printed


def test_a_rollout_that_ends_on_the_limits_last_token_is_not_cut_off(build, tmp_path):
    def rollout(prompts, trainer):  # the first batch has no such rollout, so the log's batches differ in their columns
        letter, end = trainer.processing_class.convert_tokens_to_ids(["a", "<end>"])
        completions = [[letter] * 3, *[[letter] * min(trainer.state.global_step + 1, 2) + [end]] * 7] * 8
        return {"prompt_ids": [[letter]] * 64, "completion_ids": completions, "logprobs": None}

    settings = {"log_rollouts": True, "per_device_train_batch_size": 64, "max_completion_length": 3}
    build(ShapedGRPOTrainer, ShapedGRPOConfig, settings=settings, rollout_func=rollout).train()
    (finding,) = (finding for finding in diagnose(tmp_path).findings if finding.name == "cut_off")
    assert finding.evidence.startswith("12% of rollouts are cut off")
    assert read_rollouts(tmp_path).groupby("step")["cut_off"].count().tolist() == [0, 64, 64]
    main(["replay", str(tmp_path), "--output", str(tmp_path / "replayed.parquet")])
    assert len(pd.read_parquet(tmp_path / "replayed.parquet")) == 192


@pytest.mark.examples
@pytest.mark.parametrize(("failure", "gain"), [(list(planted.PLANTED)[2], 20), (list(planted.PLANTED)[7], 5)])
def test_a_planted_failure_is_named_and_the_advice_cures_it(tmp_path_factory, tmp_path, failure, gain):
    """`python -m tests.planted` runs all ten. In that study, the second failure costs only about ten points."""
    causes, run = planted.PLANTED[failure]
    starts = tmp_path_factory.getbasetemp()
    diagnosis, live, accuracy = planted.train(starts, tmp_path / "failing", 1, **run)
    assert diagnosis.troubles[0] in causes
    assert diagnosis.troubles[0] in live
    assert planted.train(starts, tmp_path / "cured", 1, **planted.following(diagnosis, run))[2] > accuracy + gain
