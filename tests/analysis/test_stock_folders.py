"""Real folders of stock TRL: what is read of them is what was trained on."""

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from tests import tiny
from trl_shaping.analysis import curves, diagnose, read_rollouts, write_report

pytestmark = pytest.mark.slow


@pytest.fixture(params=[True, False], ids=["with its state", "before any checkpoint"])
def stock(request, build, monkeypatch):
    """Trains, and says whether TRL's metrics were saved."""
    monkeypatch.setattr(grpo_trainer, "is_rich_available", bool)  # it would print every completion

    def stock(rewards, **more):
        settings = {"log_completions": True, "max_steps": 6} | more.pop("settings", {})
        trainer = build(GRPOTrainer, rewards=rewards, settings=settings, **more)
        trainer.train()
        if request.param:
            trainer.save_state()
        return request.param

    return stock


def accuracy(completion_ids, **kwargs):
    return [float(sum(ids) % 2) for ids in completion_ids]


def length(completion_ids, **kwargs):
    return [len(ids) / 10 for ids in completion_ids]


@pytest.mark.parametrize("rows", [1, 4])  # a small evaluation fills only a part of TRL's table
def test_an_evaluations_batches_are_not_read_as_training(stock, tmp_path, rows):
    settings = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 4}
    if rows == 1:  # without the state, only two evaluations with the same last two prompts can be known
        settings |= {"per_device_train_batch_size": 12}
    held_out = Dataset.from_dict({"prompt": [f"held out {row}" for row in range(rows + 1)]})
    stock(accuracy, settings=settings, eval_dataset=held_out)
    log = read_rollouts(tmp_path)
    assert (sorted(set(log["step"])), log["prompt"].str.contains("held out").any()) == ([1, 2, 4, 5], False)


def test_a_batch_of_several_iterations_counts_once(stock, tmp_path):
    stock(accuracy, settings={"num_iterations": 3})
    assert read_rollouts(tmp_path).groupby("step").size().to_dict() == {1: 8, 4: 8}


def test_groups_with_one_prompt_text_stay_apart(stock, tmp_path, caplog):
    stock(length, train_dataset=Dataset.from_dict({"prompt": ["What is in the picture?"] * 12}))
    assert list(read_rollouts(tmp_path).groupby("group").size()) == [4] * 12
    assert "not GRPO's" not in caplog.text


def test_the_weights_are_recovered_and_extra_columns_are_no_rewards(stock, tmp_path):
    def score(completion_ids, log_extra, **kwargs):
        log_extra("a_copy", accuracy(completion_ids))
        log_extra("difficulty", [7.0] * len(completion_ids))
        log_extra("tokens", list(map(len, completion_ids)))
        return [float(ids[0] % 3) for ids in completion_ids]

    has_state = stock([accuracy, score, length], settings={"reward_weights": [2, 0.5, -0.25]})
    scale = 1 if has_state else 0.5
    table = diagnose(tmp_path).rewards
    assert list(table["weight"][:3]) == [2 * scale, 0.5 * scale, -0.25 * scale]
    assert len(table) == 3 or not has_state
    log = read_rollouts(tmp_path)
    parts = log[["rewards/accuracy", "rewards/score", "rewards/length"]] * [2, 0.5, -0.25]
    assert list(log["reward"]) == pytest.approx(list(scale * parts.sum(axis=1)))

    centred = parts - parts.groupby(log["group"]).transform("mean")
    total = centred.sum(axis=1)
    assert list(table["share_of_signal"][:3]) == pytest.approx(
        list(centred.mul(total, axis=0).sum() / (total**2).sum())
    )
    assert list(table["correlation"][:2]) == pytest.approx([1, centred.corr().iloc[0, 1]])


def test_with_nones_the_advantages_give_the_weights(stock, tmp_path):
    stock([tiny.token_reward, length], settings={"reward_weights": [1, 0.3], "per_device_train_batch_size": 16})
    diagnosis = diagnose(tmp_path)
    assert list(diagnosis.rewards["weight"]) == [1, 0.3]
    assert "relative to the largest" in diagnosis.warnings[0]


def test_a_lone_graded_reward_is_no_accuracy(stock, tmp_path):
    stock(lambda completion_ids, **kwargs: [len(ids) / 20 for ids in completion_ids], settings={"max_steps": 20})
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.correctness, "accuracy" in curves(tmp_path)) == (None, False)
    assert not {"rare_success", "confident_wrong"} & set(diagnosis.troubles)
    assert diagnose(tmp_path, correct_threshold=0.4).correctness.threshold == 0.4
    assert "does not say which rollouts are right" in write_report(tmp_path, tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize("size", [0, 500])
def test_a_file_that_is_being_written_is_left_out(stock, tmp_path, size):
    stock(accuracy)
    last = tmp_path / "completions/completions_00006.parquet"
    last.write_bytes(last.read_bytes()[:size])
    assert read_rollouts(tmp_path)["step"].max() == 5
    assert last.name in diagnose(tmp_path).warnings[0]


def test_an_agents_calls_and_their_results_are_read(model, tmp_path):
    write_agent_run(model, tmp_path)
    first = read_rollouts(tmp_path)["completion"][0]
    assert first.split("\n") == [
        '<tool_call>{"arguments": {"a": 2}, "name": "double"}</tool_call>',
        "<tool_response>4</tool_response>",
        "It is 4.",
    ]


def write_agent_run(model, folder):
    def double(a: int) -> int:
        """Doubles a number.

        Args:
            a: The number.
        """
        return 2 * a

    policy, tokenizer = tiny.tool_user(model)
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "max_completion_length": 200, "log_completions": True}
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": "Double 2."}]}])
    args = GRPOConfig(**tiny.settings(folder, **settings))
    trainer = GRPOTrainer(policy, length, args, data, processing_class=tokenizer, tools=[double])
    call = '<tool_call>\n{"name": "double", "arguments": {"a": 2}}\n</tool_call>'
    tiny.script_turns(trainer, iter([[call, call, "No.", "5"], ["It is 4.", "Four"]]))
    trainer.train()
