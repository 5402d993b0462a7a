"""What version 1 of each format holds, written out here so that a change to a reader cannot move it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests import tiny
from tests.files import write_jsonl
from trl_shaping import EARSConfig, EARSTrainer
from trl_shaping.analysis import curves, replay
from trl_shaping.evaluation.results import read_results
from trl_shaping.experiments.sweeps.job_records import is_job_done
from trl_shaping.reward_model.checkpoint import Description
from trl_shaping.reward_model.targets import read_targets
from trl_shaping.runs.journal import Journal
from trl_shaping.runs.sweep_plan import Job
from trl_shaping.sampling import Request
from trl_shaping.sampling.replies import Reply
from trl_shaping.tasks.prompts import question_of


def test_a_saved_reply_is_found_by_its_request(tmp_path):
    reply = {"text": "A", "reasoning": "so", "refusal": "", "finish_reason": "stop"}
    lines = [
        {"format_version": 1, "settings": {"model": "m"}},
        {"key": "b963054438a2c1adf5814be3bbabcc54", "question": "é?"} | reply,
    ]
    journal = Journal(write_jsonl(tmp_path / "replies.jsonl", lines), {"model": "m"}, Reply._fields, ["model"])
    assert journal.get(Request("é?", [{"role": "user", "content": "é?"}], 1).key) == reply | {"model": None}


def test_targets(tmp_path):
    rows = [{"question": "q", "reasoning": "so", "scores": [0.5, None], "teachers": ["a", "b"]}]
    pq.write_table(pa.Table.from_pylist(rows, metadata={"trl_shaping_targets_version": "1"}), tmp_path / "t.parquet")
    assert read_targets(tmp_path / "t.parquet").to_list() == rows


def test_a_reward_models_description_and_the_questions_that_it_was_trained_on():
    stored = {"format_version": 1, "teachers": ["a"], "input_template": "{reasoning}", "max_length": 9}
    assert Description.from_dict("model", stored) == Description(["a"], "{reasoning}", 9)
    instructions = [
        "Select every correct option. Reason inside <think> </think>, then give the letters",
        "Select the one correct option. Reason inside <think> </think>, then give its letter",
        "Reason step by step inside <think> </think>, then give the final answer",
    ]
    assert {question_of(f"User: q\n\n{text} inside <answer> </answer>.\nAssistant:") for text in instructions} == {"q"}


def test_a_checkpoints_unlogged_metrics(model, tmp_path):
    def trainer(steps):
        settings = tiny.settings(tmp_path, max_steps=steps, logging_steps=2, save_strategy="steps", save_steps=1)
        return EARSTrainer(model, tiny.token_reward, EARSConfig(**settings), tiny.prompts())

    trainer(1).train()
    stored = {"format_version": 1, "last_logged": 0, "loss": 8.0, "metrics": {"own": [1.0, 2.0]}}
    (tmp_path / "checkpoint-1/unlogged_metrics.json").write_text(json.dumps(stored))
    (resumed := trainer(2)).train(resume_from_checkpoint=True)
    log = next(log for log in resumed.state.log_history if log["step"] == 2)
    assert (log["own"], round(log["loss"])) == (1.5, 4)


def test_a_rollout_log(tmp_path):
    vane = {"name": "vane", "outcome": "sss", "balance": 0.5, "intensity": 2.0, "embedding_model": "policy"}
    notes = {"format_version": 1, "group_size": 3, "total_steps": 4, "scale_rewards": "none", "methods": [vane]}
    notes |= {"top_k": None, "embedding_model": "policy", "answers_are_maths": False, "metrics": {"shaping/k_eff": 2}}
    columns = {"step": [1] * 3, "group": [0] * 3, "reward": [1.0, 0, 0], "answer_id": [0, 1, 1], "length": [2] * 3}
    columns |= {"embedding_products": [[1.0] * 3] * 3, "advantage": [4 / 3, -2 / 3, -2 / 3], "uncertainty": [0.5] * 3}
    (tmp_path / "rollouts").mkdir()
    table = pa.table(columns, metadata={"trl_shaping_rollouts": json.dumps(notes)})
    pq.write_table(table, tmp_path / "rollouts/step-0000001-000.parquet")
    assert replay(tmp_path, {"own": "own", "named": vane}).summary["max_change"].max() < 1e-6
    assert curves(tmp_path)["k_eff"][1] == 2


def test_a_sweeps_record_of_a_job(tmp_path):
    config = {"output_dir": str(tmp_path), "seed": 1}
    stored = {"format_version": 1, "command": "train", "config": config, "finished": True}
    (tmp_path / "sweep_job.json").write_text(json.dumps(stored))
    assert is_job_done(Job("train", config))


def test_evaluation_results(tmp_path):
    stored = {"format_version": 1, "settings": {}, "averages": {}, "tasks": {"t": {"questions": 1}}, "questions": {}}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert read_results(tmp_path) == stored
