"""`label`, `clip`, `only_if` and scheduled weights, in our trainer and through `compose` in TRL's."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import PartialState
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from tests import episodes, tiny
from tests.processes import on_ranks
from tests.same_update import flat_weights
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import diagnose, read_rollouts, replay
from trl_shaping.experiments.self_check import reference
from trl_shaping.rewards import completion_texts, compose, group_reward

TEXTS = ["a", "bb", "aaaa", "b", "b", "bb", "bbb", "b", "bb", "b", "b", "aa"]  # three groups
CALLS = []


def accuracy_reward(completions, **kwargs):
    return [float("a" in text) for text in completion_texts(None, completions)]


async def length(completions, **kwargs):
    CALLS.extend(completions)
    return list(map(len, completions))


@group_reward
def rank(prompt, completions):
    CALLS.append("+".join(completions))
    return [0.1 * place for place in range(len(completions))]


def is_short(completions, **kwargs):
    return [float(len(text) < 3) for text in completion_texts(None, completions)]


ENTRIES = [
    {"name": rank, "only_if": {"reward": "size", "at_least": 2, "otherwise": -1}},
    {"name": length, "label": "size", "only_if": "accuracy", "clip": [None, 3], "weight": 0.5},
    {"name": accuracy_reward, "label": "accuracy"},
    {"name": is_short, "weight": {"start": 1, "end": 0, "until": 0.5}},
]
BY_HAND = {
    "accuracy": [1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1],
    "size": [1, 0, 3, 0, 0, 0, 0, 0, 0, 0, 0, 2],
    "rank": [-1, -1, 0.2, -1, -1, -1, -1, -1, -1, -1, -1, 0.3],
    "is_short": [1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1],
}
FADING = [1, 0.5, 0, 0]  # by step


def totals_by_hand(step):
    return [a + 0.5 * s + r + FADING[step] * short for a, s, r, short in zip(*BY_HAND.values(), strict=True)]


def trainer_of(model, folder, rewards=ENTRIES, kind=ShapedGRPOTrainer, config=ShapedGRPOConfig, **settings):
    sizes = {"per_device_train_batch_size": 12 // PartialState(cpu=True).num_processes, "max_steps": 4}
    sizes |= {"optim": "sgd", "learning_rate": 0.05, "save_strategy": "steps", "save_steps": 1}
    args = config(**tiny.settings(folder, **sizes | settings))
    return kind(model, rewards, args, tiny.prompts(), rollout_func=tiny.scripted(TEXTS))


def assert_as_by_hand(folder):
    log = read_rollouts(folder)
    for step, rows in log.groupby("step"):
        for name, values in BY_HAND.items():
            assert list(rows[f"rewards/{name}"]) == pytest.approx(values)
        totals = totals_by_hand(step)
        assert list(rows["reward"]) == pytest.approx(totals, abs=1e-6)
        advantages = [value for start in (0, 4, 8) for value in reference.grpo(totals[start : start + 4])]
        assert list(rows["advantage"]) == pytest.approx(advantages, abs=1e-3)
    assert (len(log), list(log["correct"][:12])) == (48, BY_HAND["accuracy"])
    assert replay(folder, {"own": "own"}).summary["max_change"]["own"] < 1e-3


def test_the_rewards_are_the_hand_worked_ones_also_after_a_resume(model, tmp_path):
    CALLS.clear()
    (trainer := trainer_of(model, tmp_path, log_rollouts=True)).train()
    assert_as_by_hand(tmp_path)
    assert CALLS == ["a", "aaaa", "aa", "a+bb+aaaa+b", "bb+b+b+aa"] * 4  # and none behind a closed gate
    assert [log["rewards/is_short/weight"] for log in trainer.state.log_history[:-1]] == FADING
    assert [log["reward"] for log in trainer.state.log_history[:-1]] == pytest.approx(
        [sum(totals_by_hand(step)) / 12 for step in range(4)], abs=1e-6
    )
    trainer_of(model, tmp_path, log_rollouts=True).train(str(tmp_path / "checkpoint-1"))
    assert_as_by_hand(tmp_path)


def test_a_fading_weight_is_no_collapse(model, tmp_path):
    entries = [accuracy_reward, {"name": is_short, "weight": {"start": 5, "end": 0, "until": 0.5}}]
    (trainer := trainer_of(model, tmp_path, entries, max_steps=12, save_strategy="no")).train()
    trainer.save_state()
    diagnosis = diagnose(tmp_path)
    assert (diagnosis.troubles, list(diagnosis.rewards["weight"])) == (["no_progress"], [1, 0])


@pytest.mark.slow
def test_two_ranks_give_them_too_where_a_group_spans_both(model, tmp_path):
    on_ranks(2, "-m", __name__, model, tmp_path)
    assert_as_by_hand(tmp_path / "ours")
    calls = [call for rank in range(2) for call in json.loads((tmp_path / f"{rank}.json").read_text())]
    assert sorted(calls) == sorted(["a", "aaaa", "aa", "a+bb+aaaa+b", "bb+b+b+aa"] * (4 + 3 + 4))
    stock = json.loads((tmp_path / "stock/checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert [log["reward"] for log in stock] == pytest.approx([sum(totals_by_hand(s)) / 12 for s in range(4)], abs=1e-6)


def test_compose_in_stock_trl_makes_the_same_update_and_logs_each_part(model, tmp_path):
    ours = trainer_of(model, tmp_path / "ours")
    stock = trainer_of(model, tmp_path / "stock", compose(ENTRIES), GRPOTrainer, GRPOConfig, log_completions=True)
    start = flat_weights(ours)
    ours.train()
    stock.train()
    assert (flat_weights(ours) - start).abs().max() > 1e-3
    torch.testing.assert_close(flat_weights(stock), flat_weights(ours), atol=1e-5, rtol=0)
    for our_log, stock_log in zip(ours.state.log_history[:-1], stock.state.log_history, strict=False):
        keys = [f"rewards/{name}/{statistic}" for name in BY_HAND for statistic in ("mean", "std", "weight")]
        assert [stock_log[key] for key in keys] == pytest.approx([our_log[key] for key in keys], abs=1e-6)
    diagnosis = diagnose(tmp_path / "stock")
    assert diagnosis.rewards["weight"].to_dict() == {"accuracy": 1, "is_short": 0, "rank": 1, "size": 0.5}
    assert not diagnosis.warnings


def test_compose_in_rloo_with_sources(build):
    data = tiny.prompts().map(lambda row, number: {"kind": "ab"[number % 2]}, with_indices=True)
    entries = [{"name": lambda kind, **_: [float(k == "a") for k in kind], "label": "a", "sources": "a"}, is_short]
    trainer = build(RLOOTrainer, RLOOConfig, compose(entries, source_column="kind"), train_dataset=data)
    trainer.train()
    assert {log["rewards/a/mean"] for log in trainer.state.log_history[:-1]} - {None} == {1}


def test_each_turn_is_clipped_and_a_closed_gate_pays_the_last(build, tmp_path):
    def is_first(prompts, **kwargs):
        return [float(row == 0) for row in range(len(prompts))]

    entries = [
        {"name": episodes.turn_reward, "clip": [0.1, 0.6], "only_if": {"reward": "is_first", "otherwise": -2}},
        {"name": is_first, "weight": 0},
    ]
    playing = {"train_dataset": episodes.data(), "rollout_func": episodes.rollout, "methods": ["gigpo"]}
    build(ShapedGRPOTrainer, ShapedGRPOConfig, entries, {"max_steps": 1, "log_rollouts": True}, **playing).train()
    log = read_rollouts(tmp_path)
    first = [min(max(turn[2], 0.1), 0.6) for turn in episodes.episode(log["prompt"][0], 0)]
    assert list(log["turn_rewards"][0]) == pytest.approx(first)
    assert all(list(turns) == [0] * (len(turns) - 1) + [-2] for turns in log["turn_rewards"][1:])


@pytest.fixture(scope="module")
def classifier(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "scorer"
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_model_is_gated_clipped_and_a_gate_with_the_scores_that_trl_gives(build, classifier, is_chat):
    def logged(kind, rewards):
        data = Dataset.from_dict({"prompt": [[{"role": "user", "content": p}] if is_chat else p for p in "pqr"]})
        settings = {"max_steps": 1, "per_device_train_batch_size": 12}
        trainer = build(kind, GRPOConfig, rewards, settings, train_dataset=data, rollout_func=tiny.scripted(TEXTS))
        trainer.train()
        return {name: list(values) for name, values in (trainer._logs["rewards"] | trainer._logs["extra"]).items()}

    plain = logged(GRPOTrainer, [classifier])["scorer"]
    middle = sum(sorted(plain)[5:7]) / 2 + 1e-4
    entries = [
        {"name": is_short, "only_if": {"reward": "scorer", "at_least": middle}},
        {"name": classifier, "label": "paid", "only_if": "accuracy_reward", "clip": [middle, None]},
        {"name": classifier, "label": "scorer"},
        accuracy_reward,
    ]
    for scores in (logged(ShapedGRPOTrainer, entries), logged(GRPOTrainer, compose(entries))):
        paid = [right * max(score, middle) for right, score in zip(BY_HAND["accuracy"], plain, strict=True)]
        assert scores["paid"] == pytest.approx(paid, abs=1e-4)
        assert scores["is_short"] == [
            s * (score >= middle) for s, score in zip(BY_HAND["is_short"], plain, strict=True)
        ]


@pytest.mark.parametrize(
    ("entries", "judge"),
    [
        ([{"name": accuracy_reward, "only_if": "is_short"}, is_short], "accuracy_reward"),
        ([{"name": accuracy_reward, "only_if": "b", "label": "a"}, {"name": accuracy_reward, "label": "b"}], "b"),
        ([{"name": tiny.token_reward, "only_if": "is_short"}, {"name": is_short, "weight": 0}], None),
    ],
)
def test_a_gated_reward_judges_correctness_only_if_no_other_could(build, entries, judge):
    rule = build(ShapedGRPOTrainer, rewards=entries)._scoring.correctness
    assert (rule and rule.reward) == judge


def test_a_function_with_a_parameter_of_a_keys_name_gets_the_key():
    def scaled(completions, clip, label="x", **kwargs):
        return [clip * len(label)] * len(completions)

    assert compose([{"name": scaled, "clip": 7, "label": "ab"}])(prompts=["q"], completions=["a"]) == [14]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"name": is_short, "only_if": "acuracy"}, {"name": length, "label": "accuracy"}], "Did you mean 'accuracy'"),
        ([{"name": is_short, "only_if": "length"}, {"name": length, "only_if": "is_short"}], "in a cycle"),
        ([{"name": is_short, "only_if": "is_short"}], "is_short only if is_short"),
        ([{"name": is_short, "only_if": "length"}, length, length], "Give one a label"),
        ([{"name": is_short, "label": "a"}, {"name": length, "label": "a"}], "Two rewards have the label"),
        ([{"name": is_short, "clip": [1, 0]}], "least and the greatest"),
        ([{"name": is_short, "weight": {"start": 1, "end": 0, "until": 100}}], "share of the run"),
        ([{"name": is_short, "weight": {"start": 1}}], "'end'"),
        ([{"name": is_short, "only_if": {"reward": "length", "atleast": 1}}, length], "Did you mean 'at_least'"),
        ([{"name": is_short, "onlyif": "length"}, length], "Did you mean 'only_if'"),
    ],
)
def test_a_mistake_is_refused_before_a_model_loads(entries, message):
    for make in (compose, lambda rewards: ShapedGRPOTrainer("no/such-model", rewards)):
        with pytest.raises(ValueError, match=message):
            make(entries)


if __name__ == "__main__":
    model, folder = sys.argv[1], Path(sys.argv[2])
    trainer_of(model, folder / "ours", log_rollouts=True).train()
    trainer_of(model, folder / "ours", log_rollouts=True).train(str(folder / "ours/checkpoint-1"))
    trainer_of(model, folder / "stock", compose(ENTRIES), GRPOTrainer, GRPOConfig).train()
    (folder / f"{PartialState().process_index}.json").write_text(json.dumps(CALLS))
