"""Advantages for each turn and from a teacher, against stock TRL that is handed them."""

import json
import sys
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests import episodes, stand_in_vllm, tiny
from tests.processes import on_ranks
from tests.same_update import SETTINGS, assert_same_update, trained
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts, replay
from trl_shaping.answers.identity import answer_reader
from trl_shaping.methods import Distill, GiGPO, Groups, ShapingMethod, Turn, apply_methods

PLAYED = {"rollout_func": episodes.rollout, "train_dataset": episodes.data()}


class Probe(ShapingMethod):
    needs = ("turns",)

    def shape_rewards(self, groups):
        self.groups = groups
        return groups.rewards


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_policy(tmp_path_factory.mktemp("teacher"), "qwen2", hidden_size=48)


def both_runs(model, teacher, folder, name, **settings):
    sizes = {"per_device_train_batch_size": 6 // PartialState(cpu=True).num_processes, "temperature": 0.8}
    args = ShapedGRPOConfig(**tiny.settings(folder, **SETTINGS | sizes | settings))
    by_hand = episodes.distill_tokens(AutoModelForCausalLM.from_pretrained(teacher), 0.5)
    method, by_hand = (
        (GiGPO(), episodes.gigpo_tokens) if name == "gigpo" else (Distill(teacher=teacher, weight=0.5), by_hand)
    )
    stock = trained(episodes.stock_with(by_hand), model, episodes.total_reward, args, **PLAYED)
    args.log_rollouts = True
    return trained(ShapedGRPOTrainer, model, episodes.turn_reward, args, methods=[method], **PLAYED), stock


def assert_as_stock_and_sped_up(name, ours, stock):
    assert_same_update(ours, stock)
    assert ours["packed"] > 2
    if name == "gigpo":
        assert (sum(log["shaping/skipped_rollouts"] for log in ours["logs"]) > 0, ours["rebalanced"]) == (True, 2)
    else:
        assert ours["logs"][0]["distill/gap"] == pytest.approx(0.0435, abs=1e-4)  # as in a single micro-batch


@pytest.mark.parametrize("settings", [{}, {"loss_type": "grpo", "num_iterations": 2, "pad_to_multiple_of": 4}], ids=str)
@pytest.mark.parametrize("name", ["gigpo", "distill"])
def test_the_update_is_that_of_stock_trl_with_the_same_advantages(model, teacher, tmp_path, name, settings):
    assert_as_stock_and_sped_up(name, *both_runs(model, teacher, tmp_path, name, **settings))
    assert replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-5


@pytest.mark.slow
def test_so_is_that_on_two_ranks(model, teacher, tmp_path):
    on_ranks(2, "-m", __name__, model, teacher, tmp_path)
    for name in ("gigpo", "distill"):
        assert_as_stock_and_sped_up(name, *json.loads((tmp_path / f"{name}-1.json").read_text()))
    log = read_rollouts(tmp_path / "gigpo")
    for prompt, group in log.groupby("prompt"):
        for logged, expected in zip(group["turn_advantages"], episodes.gigpo_by_hand(prompt), strict=True):
            assert list(logged) == pytest.approx(expected, abs=1e-4)


def test_gigpo_favours_the_quicker_way_in_a_group_of_equal_rewards():
    slow, quick = [Turn("start", "a", 1), Turn("start", "b", 1)], [Turn("start", "b", 1)]
    mask = torch.tensor([[[True, True], [True, False]]])
    groups = {"rewards": torch.ones(1, 2), "turns": [[slow, quick]], "turn_mask": mask}
    groups["turn_rewards"] = torch.tensor([[[0.0, 1], [1, 0]]])
    unscaled = apply_methods(GiGPO(gamma=0.7), Groups(**groups, scale_rewards="none"))
    assert unscaled.flatten().tolist() == pytest.approx([-0.2, 0.1, 0.1, 0])
    assert not apply_methods(GiGPO(gamma=1), Groups(**groups)).any()


class TestRewardsForTurns:
    def test_lists_and_numbers_are_weighted_and_add_up(self, build):
        rewards = [lambda prompts, **_: [[1]] * len(prompts), lambda prompts, **_: [2] * len(prompts)]
        settings = {"max_steps": 1, "reward_weights": [0.5, 3]}
        build(ShapedGRPOTrainer, rewards=rewards, settings=settings, methods=[probe := Probe()], **PLAYED).train()
        groups = probe.groups
        torch.testing.assert_close(groups.turn_rewards.sum(2), groups.rewards)
        for number, turns in enumerate(groups.turns[0]):
            expected = episodes.episode(turns[0].observation, number)
            assert turns == [(seen, text, len(text)) for seen, text, _ in expected]
            paid = [0.5 * (turn == 0) + 6 * (turn == len(turns) - 1) for turn in range(len(turns))]
            assert groups.turn_rewards[0, number][groups.turn_mask[0, number]].tolist() == paid

    def test_a_list_that_is_too_long_is_an_error(self, build):
        with pytest.raises(ValueError, match=r"returned 2 rewards for a rollout of 1 turn"):
            build(ShapedGRPOTrainer, rewards=lambda prompts, **_: [[1, 1]] * len(prompts)).train()

    def test_dynamic_sampling_keeps_a_group_in_which_only_turns_have_advantages(self, build, tmp_path):
        def equal_totals(scores, **kwargs):
            return [1.0 * any(map(any, scores[i // 4 * 4 :][:4])) for i in range(len(scores))]

        settings = {"dynamic_sampling": True, "log_rollouts": True, "max_steps": 4}
        build(ShapedGRPOTrainer, ShapedGRPOConfig, equal_totals, settings, methods=["gigpo"], **PLAYED).train()
        log = read_rollouts(tmp_path)
        assert (log["round"].max() > 0, set(log[log["trained"]]["reward"]), set(log["advantage"])) == (True, {1}, {0})
        assert replay(tmp_path, {"own": "own"}).summary["max_change"]["own"] < 1e-5

    @pytest.mark.parametrize(
        "settings",
        [
            {"loss_type": "vespo"},
            {"importance_sampling_level": "sequence"},
            {"multi_objective_aggregation": "normalize_then_sum"},
        ],
    )
    def test_a_loss_that_cannot_take_them_is_refused(self, build, settings):
        with pytest.raises(ValueError, match="has no meaning with GiGPO"):
            build(ShapedGRPOTrainer, settings=settings, methods=["gigpo"])


class Counter:
    def reset(self, **row):
        self.paid = []

    def count(self, number: int) -> int:
        """Gives the next number.

        Args:
            number: The last one.
        """
        self.paid.append(number / 10)
        return number + 1

    def get_reward(self):
        return self.paid


def test_an_environments_tools_make_turns_and_its_reward_may_pay_each(model, tmp_path):
    def call(number, spaced=" "):
        return f'<tool_call>\n{{"name":{spaced}"count", "arguments": {{"number": {number}}}}}\n</tool_call>'

    policy, tokenizer = tiny.tool_user(model)
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "max_completion_length": 400, "log_rollouts": True}
    trainer = ShapedGRPOTrainer(
        policy,
        args=ShapedGRPOConfig(**tiny.settings(tmp_path, **settings, answer_extractor="actions")),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "Count."}]}]),
        processing_class=tokenizer,
        environment_factory=Counter,
        methods=["gigpo"],
    )
    tiny.script_turns(trainer, iter([[call(1), call(1, ""), call(5), "No."], ["Done.", "So.", call(6)], ["Done."]]))
    trainer.train()
    log = read_rollouts(tmp_path)
    assert [row.tolist() for row in log["turn_rewards"]] == list(
        map(pytest.approx, [[0.1, 0], [0.1, 0], [0.5, 0.6, 0], [0]])
    )
    assert [turn["text"] for turn in log["transcript"][2]] == [call(5), call(6), "Done."]
    assert "<tool_response>\n7\n</tool_response>" in log["transcript"][2][2]["observation"]
    assert list(log["answer_id"]) == [0, 0, 1, 2]


def test_actions_go_by_the_calls_in_order():
    first, second = '<tool_call>{"a": 1, "b": 2}</tool_call>', '<tool_call>{"c": 3}</tool_call>'
    texts = [first + second, f'So <tool_call>{{"b":2,"a":1}}</tool_call>{second} done', second + first, "No call."]
    one, same, other, none = (answer_reader("actions")(text, None, None).answer for text in texts)
    assert (one == same, one == other, none) == (True, False, None)


class TestTheLog:
    def test_replay_recomputes_the_turns_of_a_run_without_a_method(self, build, tmp_path):
        settings = {"max_steps": 1, "log_rollouts": True}
        build(ShapedGRPOTrainer, ShapedGRPOConfig, episodes.turn_reward, settings, **PLAYED).train()
        for prompt, group in replay(tmp_path, {"turns": "gigpo"}).rollouts.groupby("prompt"):
            for found, expected in zip(group["turn_advantages/turns"], episodes.gigpo_by_hand(prompt), strict=True):
                assert list(found) == pytest.approx(expected, abs=1e-4)

    def test_plain_completions_store_no_turns(self, build, tmp_path):
        settings = {"max_steps": 1, "log_rollouts": True}
        build(ShapedGRPOTrainer, ShapedGRPOConfig, settings=settings, rollout_func=tiny.scripted(["a", "bc"])).train()
        assert not [name for name in read_rollouts(tmp_path) if "turn" in name or "transcript" in name]
        assert list(replay(tmp_path, {"turns": "gigpo"}).rollouts["turn_advantages/turns"].map(len)) == [1] * 8


class TestTeachers:
    @pytest.mark.parametrize("settings", [{"temperature": 0.6}, {"temperature": 1.7, "num_iterations": 2}], ids=str)
    def test_a_teacher_that_equals_the_policy_adds_nothing(self, build, model, settings):
        class Largest(Distill):
            def token_advantages(self, tokens):
                tokens.log("largest", super().token_advantages(tokens)[tokens.mask].abs().max())
                return tokens.advantages

        trainer = build(
            ShapedGRPOTrainer, rewards=None, settings=settings | {"max_steps": 1}, methods=[Largest(teacher=model)]
        )
        trainer.train()
        assert trainer.state.log_history[0]["largest"] < 1e-4

    def test_it_is_scored_once_for_each_generated_batch(self, build, teacher):
        passes, loaded = [], AutoModelForCausalLM.from_pretrained(teacher)
        loaded.model.register_forward_hook(lambda *_: passes.append(1))
        build(
            ShapedGRPOTrainer, settings={"max_steps": 4, "num_iterations": 2}, methods=[Distill(teacher=loaded)]
        ).train()
        assert len(passes) == 2 + 2  # and two check the packing

    def test_the_gap_is_the_mean_over_a_steps_tokens_in_any_micro_batches(self, build, teacher):
        def gaps(size):
            settings = SETTINGS | {"per_device_train_batch_size": size, "gradient_accumulation_steps": 12 // size}
            trainer = build(ShapedGRPOTrainer, settings=settings, methods=[Distill(teacher=teacher)], **PLAYED)
            trainer.train()
            return [log["distill/gap"] for log in trainer.state.log_history[:2]]

        assert gaps(3) == pytest.approx(whole := gaps(12), abs=1e-4)
        assert max(map(abs, whole)) > 0.1

    def test_a_server_agrees_with_the_local_model(self, build, teacher, vllm):
        url = vllm(teacher, "server")["vllm_server_base_url"]
        runs = [build(ShapedGRPOTrainer, methods=[Distill(teacher=source)], **PLAYED) for source in (teacher, url)]
        gaps = [trainer.train() and trainer.state.log_history[0]["distill/gap"] for trainer in runs]
        assert gaps[0] == pytest.approx(gaps[1], abs=1e-4)
        with pytest.raises(ValueError, match="at temperature 1 only"):
            build(ShapedGRPOTrainer, settings={"temperature": 0.7}, methods=[Distill(teacher=url)])

    @pytest.mark.parametrize("given_as", ["name", "model", "server"])
    def test_another_vocabulary_is_refused_before_training(self, build, tmp_path, monkeypatch, given_as):
        folder = Path(tiny.save_policy(tmp_path / "other"))
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        stand_in_vllm.install(monkeypatch, served := stand_in_vllm.LLM(folder))
        with stand_in_vllm.serving(served) as url, pytest.raises(ValueError, match="another vocabulary"):
            build(
                ShapedGRPOTrainer,
                methods=[Distill(teacher={"name": folder, "model": served.model, "server": url}[given_as])],
            )

    def test_a_per_token_method_sees_ids_and_turns(self, build):
        seen = []

        class Watching(ShapingMethod):
            def token_advantages(self, tokens):
                seen.extend(zip(tokens.ids, tokens.turns, tokens.mask, strict=True))
                return tokens.advantages

        build(ShapedGRPOTrainer, settings={"max_steps": 1}, methods=[Watching()], **PLAYED).train()
        for ids, turns, mask in seen:
            text = tiny.tokenizer().decode(ids)
            assert turns[mask].tolist() == [text[:i].count("[") for i, mark in enumerate(text) if mark == "y"]
        assert max(turns.max() for _, turns, _ in seen) > 1


if __name__ == "__main__":
    for name in ("gigpo", "distill"):
        runs = both_runs(*sys.argv[1:3], Path(sys.argv[3], name), name)
        Path(sys.argv[3], f"{name}-{PartialState().process_index}.json").write_text(json.dumps(runs))
