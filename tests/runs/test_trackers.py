"""Real trackers, which write to a folder."""

import pytest

from tests import tiny
from trl_shaping import ShapedGRPOTrainer
from trl_shaping.experiments import sweep


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return pytest.importorskip("mlflow").MlflowClient()


def events(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = (run / "runs").iterdir()
    return EventAccumulator(str(folder)).Reload()


def test_a_trainer_gives_its_methods_and_leaves_its_config(build, tmp_path):
    methods = [{"name": "ears", "alpha": 0.25}, "repeat_penalty"]
    settings = {"report_to": "tensorboard", "max_steps": 1, "seed": 7}
    trainer = build(ShapedGRPOTrainer, settings=settings, methods=methods, answer_extractor=tiny.parity_answer)
    trainer.train()
    stored = events(tmp_path).Tensors("args/text_summary")[0].tensor_proto.string_val[0].decode()
    assert all(text in stored for text in ('"ears_alpha": 0.25', '"run_name": "ears+repeat_penalty-seed-7"'))
    assert (trainer.args.run_name, "method" in trainer.args.to_dict()) == (None, False)


@pytest.mark.slow
def test_a_sweeps_held_out_scores_reach_the_run_that_trained(config_file, tmp_path, mlflow):
    training = str(config_file(report_to=["mlflow", "tensorboard"]))
    evaluation = {"tasks": [str(tmp_path / "data.jsonl")], "max_new_tokens": 4, "num_samples": 2}
    grid = {"train": training, "eval": evaluation, "grid": {"method": ["grpo", "ears"]}}
    sweep(grid, output_dir=tmp_path / "sweep", seeds=[3])
    runs = {run.info.run_name: run.data for run in mlflow.search_runs(["0"])}
    assert sorted(runs) == ["ears-seed-3", "grpo-seed-3"]
    assert (runs["ears-seed-3"].params["method"], runs["ears-seed-3"].params["ears_alpha"]) == ("ears", "0.5")
    for method, run in zip(("ears", "grpo"), sorted((tmp_path / "sweep").glob("*/seed-3")), strict=True):
        (name,) = (name for name in runs[f"{method}-seed-3"].metrics if name.endswith("/f1"))
        assert name.startswith("held_out/")
        assert "reward" in runs[f"{method}-seed-3"].metrics
        assert [event.step for event in events(run).Scalars(name)] == [2]
