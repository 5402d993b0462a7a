"""`preview`: what it says of a config, and that it leaves nothing behind."""

import pytest
import torch

from tests import tiny
from tests.processes import error_of
from trl_shaping.cli import main
from trl_shaping.experiments import preview
from trl_shaping.rewards import group_reward


def brevity(completions, **kwargs):
    return [1 / (1 + len(text)) for text in completions]


def test_the_figures_are_those_of_the_sampled_rollouts(config_file, tmp_path, monkeypatch):
    scored = []

    def accuracy_reward(completion_ids, **kwargs):
        scored.append(completion_ids)
        return [float(len(ids) == 10) for ids in completion_ids]

    monkeypatch.setattr(torch.Tensor, "backward", lambda *args: pytest.fail("it trained"))
    entries = [accuracy_reward, {"name": brevity, "weight": 0.5}]
    file = config_file(method="ears", ears_alpha=1, beta=0.1, global_batch_size=64, eval_strategy="steps")
    result = preview(file, reward_funcs=entries, num_prompts=6)
    rollouts = [ids for batch in scored[::2] for ids in batch]  # every other call has the cheap replies too
    assert result.rollouts == len(rollouts) == 24
    assert list(result.rewards["weight"]) == [1, 0.5]
    assert result.rewards["mean"]["accuracy_reward"] == pytest.approx(sum(len(ids) == 10 for ids in rollouts) / 24)
    assert 0 < result.cut_off < result.rewards["mean"]["accuracy_reward"] + 1e-6
    assert result.rewards["share_of_signal"].sum() == pytest.approx(1)
    assert result.best.reward > 1 > result.worst.reward
    assert not (tmp_path / "out").exists()


def test_the_cheap_replies_that_win_are_named(config, capsys):
    flags = config(
        row={"prompt": "Pick.\nA. one\nB. two\nC. three", "answer": "A, B, C"},
        reward_funcs=["exact_set_reward", "think_answer_format_reward"],
        max_completion_length=30,
    )
    main(["preview", *flags, "--num_prompts", "2"])
    printed = capsys.readouterr().out
    assert "100% of the groups have equal rewards" in printed
    assert "beat the policy's mean: only the tags, every option." in printed


def test_a_group_reward_sees_the_cheap_replies_beside_the_policys(config_file):
    @group_reward
    def shortest(prompt, completions):
        return [float(len(text) == min(map(len, completions))) for text in completions]

    result = preview(config_file(), reward_funcs=[shortest], num_prompts=4)
    assert "empty" in result.winning_replies
    assert "one phrase repeated" not in result.winning_replies
    assert "every option" not in result.cheap_replies.index


def test_it_samples_through_vllm(config_file, model, vllm):
    result = preview(config_file(), **vllm(model, "colocate"), reward_funcs=[tiny.token_reward, brevity], num_prompts=2)
    assert result.cheap_replies["rewards/brevity"]["empty"] == 1


def test_a_mistake_is_named(config, capsys):
    assert "num_prompts must be" in error_of(["preview", *config(num_prompts=0)], capsys)
    assert "nothing to preview" in error_of(["preview", *config(reward_funcs=None, method="majority_vote")], capsys)
