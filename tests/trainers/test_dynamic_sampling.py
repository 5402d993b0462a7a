import pytest
import torch
import trl
from datasets import Dataset

from tests import method_worker, tiny
from tests.same_update import SETTINGS, assert_same_update
from tests.trainers.test_method_interface import update_of
from tests.trainers.test_resume import SAVING, logs
from tests.watching import assert_trained_on, watch
from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import curves, read_rollouts
from trl_shaping.methods import CountBonus

ON = {"dynamic_sampling": True, "log_rollouts": True}


def live_if_odd(prompts, **kwargs):
    """Prompt 2's rollouts are all right, and those of the other even prompts all wrong."""
    numbers = [int(prompt.strip("qx?")) for prompt in prompts]
    return [float(i % 2 if number % 2 else number == 2) for i, number in enumerate(numbers)]


def by_prompt(prompts, trainer):
    return tiny.scripted([prompt[::-1] + "y" * (i % 4) for i, prompt in enumerate(prompts)])(prompts, trainer)


@pytest.mark.parametrize("changes", [{}, {"beta": 0.1}, {"num_iterations": 2, "max_steps": 2}, {"loss_type": "grpo"}])
def test_the_update_is_stocks_on_data_without_the_dead_prompts(build, changes):
    settings = SETTINGS | {"max_steps": 1, "per_device_train_batch_size": 4, "shuffle_dataset": False} | changes
    shared = {"rewards": live_if_odd, "rollout_func": by_prompt}
    stock = build(trl.GRPOTrainer, settings=settings, train_dataset=tiny.prompts().select([1, 3]), **shared)
    ours = build(ShapedGRPOTrainer, ShapedGRPOConfig, settings=settings | ON, **shared)
    assert_same_update(update_of(ours), update_of(stock))


def test_the_log_and_the_metrics_cover_all_that_was_sampled(build, tmp_path):
    settings = ON | {"max_steps": 2, "shuffle_dataset": False}
    (trainer := build(ShapedGRPOTrainer, ShapedGRPOConfig, live_if_odd, settings)).train()
    rows = read_rollouts(tmp_path)
    firsts = rows[::4].assign(number=lambda table: table["prompt"].str.strip("qx?").astype(int))
    expected = [[0, 3, 1, True], [0, 1, 0, True], [0, 0, 0, False], [0, 2, 1, False]]
    assert firsts[["step", "number", "round", "trained"]][:4].to_numpy().tolist() == expected
    assert sorted(firsts["number"][4:]) == [4, 5, 6, 7]
    assert (rows["advantage"] != 0).equals(rows["trained"])
    names = ["reward", "dynamic_sampling/rounds", "dynamic_sampling/dropped", "dynamic_sampling/live_groups"]
    values = [[log[name] for name in names] for log in trainer.state.log_history[:2]]
    assert values == [[0.5, 2, 0.5, 1], [0.25, 2, 0.5, 1]]
    assert curves(tmp_path)["accuracy"].tolist() == [0.5, 0.25]


def test_at_the_cap_dropped_groups_fill_up_and_live_ones_stay(build, tmp_path, caplog):
    settings = ON | {"max_steps": 1, "shuffle_dataset": False, "dynamic_sampling_rounds": 2}
    data = tiny.prompts().select([0, 2, 4, 5, 7, 9])
    (trainer := build(ShapedGRPOTrainer, ShapedGRPOConfig, live_if_odd, settings, train_dataset=data)).train()
    assert read_rollouts(tmp_path).query("trained")["prompt"].unique().tolist() == ["q5?", "qxx2?"]
    assert trainer.state.log_history[0]["dynamic_sampling/live_groups"] == 0.5
    assert "dynamic_sampling_rounds=2 did not give a full batch" in caplog.text


@pytest.mark.parametrize(("method", "kept"), [("grpo", set()), ("repeat_penalty", {"0", "3"}), ("zvp", set("036"))])
def test_correctness_decides_unless_a_method_acts_on_level_groups(model, tmp_path, method, kept):
    method_worker.build(model, tmp_path, [method], dynamic_sampling=True, dynamic_sampling_rounds=9).train()
    rows = read_rollouts(tmp_path)
    assert set(rows["prompt"].str[-1]) >= set("03")
    assert set(rows.query("trained")["prompt"].str[-1]) & set("036") == kept


@pytest.mark.parametrize("route", ["transformers", "colocate", "server"])
def test_each_refilled_rollout_reaches_the_loss_with_its_own_advantage(build, model, vllm, route):
    settings = ON | {"num_generations": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {} if route == "transformers" else vllm(model, route)
    trainer = build(EARSTrainer, EARSConfig, settings=settings, train_dataset=tiny.prompts(48))
    records = watch(trainer)
    trainer.train()
    assert_trained_on(records, 2, total_steps=3)
    history = logs(trainer.state.log_history)
    assert max(log["dynamic_sampling/rounds"] for log in history) > 1
    assert max(log.get("sampling/sampling_logp_difference/max", 0) for log in history) < 1e-4


@pytest.mark.parametrize(
    ("data", "changes"),
    [
        (tiny.prompts(7), {}),
        (tiny.prompts(7).to_iterable_dataset(), {}),
        (tiny.prompts(9), {"gradient_accumulation_steps": 2, "num_iterations": 2}),
    ],
    ids=["epochs", "stream", "reused rollouts"],
)
def test_a_resume_gives_the_weights_of_an_uninterrupted_run(build, tmp_path, data, changes):
    def trainer():
        settings = ON | SAVING | {"max_steps": 7} | changes
        extra = {"train_dataset": data, "methods": [CountBonus()], "answer_extractor": bool}
        return build(ShapedGRPOTrainer, ShapedGRPOConfig, live_if_odd, settings, **extra)

    (whole := trainer()).train()
    rows = read_rollouts(tmp_path)
    assert not rows["trained"].all()
    (resumed := trainer()).train(tmp_path / "checkpoint-4")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert logs(resumed.state.log_history) == logs(whole.state.log_history)
    assert read_rollouts(tmp_path).equals(rows)


def test_with_every_group_live_the_prompts_are_stock_trls(build):
    def prompts_of(*kinds, **settings):
        seen = []

        def reward(prompts, **kwargs):
            seen.append(prompts)
            return [float(i % 2) for i in range(len(prompts))]

        build(*kinds, rewards=reward, settings={"max_steps": 5} | settings, train_dataset=tiny.prompts(5)).train()
        return seen

    assert prompts_of(ShapedGRPOTrainer, ShapedGRPOConfig, **ON) == prompts_of(trl.GRPOTrainer)


def test_evaluation_is_not_refilled(build):
    data = Dataset.from_dict({"prompt": ["q0", "q2"]})
    metrics = build(ShapedGRPOTrainer, ShapedGRPOConfig, live_if_odd, ON, eval_dataset=data).evaluate()
    assert (metrics["eval_reward"], "eval_dynamic_sampling/rounds" in metrics) == (0.5, False)
