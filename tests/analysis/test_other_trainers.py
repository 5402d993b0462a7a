"""`diagnose` and `report` on runs that we did not train, and the troubles that show during training."""

import json
import shutil

import pandas as pd
import pytest
from trl import GRPOTrainer

from tests import planted, tiny
from tests.files import write_jsonl
from tests.processes import ROOT, error_of
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import curves, diagnose, read_rollouts, replay, write_report
from trl_shaping.cli import main
from trl_shaping.trainers.logs import live_diagnosis


def verdicts(diagnosis):
    return {finding.name: finding.is_found for finding in diagnosis.findings}


def never(completions, **kwargs):
    return [0.0] * len(completions)


def test_a_stock_run_is_read_from_its_folder_its_completions_or_its_checkpoint_alone(build, tmp_path, capsys):
    settings = {"log_completions": True, "per_device_train_batch_size": 64, "max_completion_length": 3}
    build(GRPOTrainer, rewards=never, settings=settings | {"save_strategy": "steps"}).train()
    for source in (tmp_path, tmp_path / "completions"):
        assert diagnose(source).troubles == ["dead_reward", "cut_off", "rare_success"]
        assert {"reward", "accuracy", "length", "entropy"} <= set(curves(source))
    assert '"total":48' in write_report(tmp_path, tmp_path / "report.html").read_text(encoding="utf-8")
    shutil.rmtree(tmp_path / "completions")
    capsys.readouterr()
    main(["diagnose", str(tmp_path)])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(text in printed for text in ("Cut-off answers. ", "log_completions", "Not measured:"))
    assert "no rollouts" in write_report(tmp_path, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "has no rollout log" in error_of(["replay", str(tmp_path)], capsys)


@pytest.mark.parametrize("name", ["verl_rollout_dump", "batch_per_line_log", "gym_rollouts"])
@pytest.mark.filterwarnings("ignore:The reward is taken")
def test_what_replay_reads_gets_a_diagnosis_and_a_report(name, tmp_path):
    file = ROOT / f"tests/cases/files/{name}.jsonl"
    assert "trainer_state.json" in str(diagnose(file))
    groups = replay(file, {"grpo": []}).summary.attrs["groups"]
    assert f'"total":{groups}' in write_report(file, tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_users_file_with_its_columns_and_sources(tmp_path, capsys):
    rows = [{"prompt": f"q{i}", "set": "ab"[i % 2], "texts": list("wxyz"), "ok": [i % 2, 0, 0, 0]} for i in range(80)]
    write_jsonl(file := tmp_path / "rows.jsonl", rows)
    main(["diagnose", str(file), "--columns", "{completion: texts, reward: ok, source: set}"])
    printed = capsys.readouterr().out
    assert "\nSuccesses are rare. 50% of groups" in printed
    assert "In the source a: Successes are rare. 100%" in printed
    assert "In the source b, no trouble was found." in printed


def test_a_rollout_that_ends_on_the_limits_last_token_is_not_cut_off(build, tmp_path):
    def rollout(prompts, trainer):  # the first batch has no such rollout, so the log's batches differ in their columns
        letter, end = trainer.processing_class.convert_tokens_to_ids(["a", "<end>"])
        completions = [[letter] * 3, *[[letter] * min(trainer.state.global_step + 1, 2) + [end]] * 7] * 8
        return {"prompt_ids": [[letter]] * 64, "completion_ids": completions, "logprobs": None}

    settings = {"log_rollouts": True, "per_device_train_batch_size": 64, "max_completion_length": 3}
    build(ShapedGRPOTrainer, ShapedGRPOConfig, settings=settings, rollout_func=rollout).train()
    (finding,) = (finding for finding in diagnose(tmp_path).findings if finding.name == "cut_off")
    assert finding.evidence.startswith("12% of rollouts early in the run, and 12% late")
    assert read_rollouts(tmp_path).groupby("step")["cut_off"].count().tolist() == [0, 64, 64]
    main(["replay", str(tmp_path), "--output", str(tmp_path / "replayed.parquet")])
    assert len(pd.read_parquet(tmp_path / "replayed.parquet")) == 192


def history(folder, **series):
    logs = [{"step": step + 1, "reward": 0.5} | {k: v(step) for k, v in series.items()} for step in range(40)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": logs}))
    return diagnose(folder)


@pytest.mark.parametrize(
    ("series", "troubles"),
    [
        ({"completions/clipped_ratio": lambda step: 0.5 * (step < 4)}, ["cut_off"]),
        ({"completions/mean_length": lambda step: 100 + 2 * step}, ["growing_length"]),
        ({"completions/mean_length": lambda step: 100 + 60 * (step % 3 == 2)}, []),
        ({"entropy": lambda step: 0.8**step}, ["entropy_collapse"]),
        ({"entropy": lambda step: 0.8**step, "rewards/ok/mean": lambda step: min(step / 30, 1)}, []),
        ({"sampling/sampling_logp_difference/mean": lambda step: 0.01 * step}, ["sampler_gap"]),
        ({"sampling/sampling_logp_difference/mean": lambda step: 0.02}, []),
        ({"rewards/ok/mean": lambda step: None, "rewards/ok/std": lambda step: None}, ["dead_reward"]),
    ],
)
def test_trls_metrics_alone_show_some_troubles(tmp_path, series, troubles):
    assert history(tmp_path, **series).troubles == troubles


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    return tmp_path_factory.mktemp("starts")


@pytest.mark.slow
@pytest.mark.parametrize("trouble", planted.CASES)
def test_stock_trl_and_ours_get_the_same_verdicts_on_a_planted_trouble(starts, tmp_path, trouble):
    _, task, changes = list(planted.CASES[trouble].values())[-1]
    stock, ours = (
        verdicts(planted.train(kind, starts, tmp_path / kind.__name__, task, 1, **changes))
        for kind in (GRPOTrainer, ShapedGRPOTrainer)
    )
    measured = [name for name in stock if None not in (stock[name], ours[name])]
    assert (stock[trouble], ours[trouble]) == (True, True)
    assert [name for name in measured if stock[name] != ours[name]] == []


@pytest.mark.parametrize(("is_on", "time_share", "lines"), [(True, 1, 1), (False, 1, 0), (True, 0, 0)])
def test_a_trouble_is_logged_once_during_training_if_there_is_time(
    build, monkeypatch, caplog, is_on, time_share, lines
):
    monkeypatch.setattr(live_diagnosis, "TIME_SHARE", time_share)
    settings = {"log_rollouts": True, "diagnose_while_training": is_on, "per_device_train_batch_size": 64}
    build(ShapedGRPOTrainer, ShapedGRPOConfig, [tiny.token_reward, never], settings).train()
    assert caplog.text.count("A reward gives no signal") == caplog.text.count("At step 1: A reward gives") == lines
