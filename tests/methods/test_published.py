"""Each published method on groups that were worked by hand. The tolerance covers the ε that the formulas leave out."""

import math

import pytest
import torch

from trl_shaping.methods import (
    NGRPO,
    PODS,
    ZVP,
    CountBonus,
    Groups,
    LengthPenalty,
    LiveTokens,
    MajorityVote,
    MaxRL,
    PassAtK,
    RepeatPenalty,
    Tokens,
    Unlikeliness,
    WeightedReinforce,
    apply_methods,
)

from .cases import group


def near(values):
    return pytest.approx(values, abs=2e-3)


def advantages(method, groups):
    return apply_methods([method], groups)[0].tolist()


@pytest.mark.parametrize(
    ("method", "rewards", "expected"),
    [
        (MaxRL(), [1, 0, 0, 0], [3, -1, -1, -1]),
        (MaxRL(), [1.5, 0.5, -3, 1], [1, -1, -1, 1]),
        (MaxRL(), [0, 0.5, 0, 0], [0] * 4),
        (MaxRL(), [1, 1, 2, 1], [0] * 4),
        (PassAtK(), [1, 1, 0, 0, 0, 0, 0, 0], [0.5222] * 2 + [-0.1741] * 6),
        (PassAtK(), [1, 1, 1, 1, 1, 0, 0, 0], [0] * 8),
        (PassAtK(), [0] * 8, [0] * 8),
        (PassAtK(k=1), [1, 0, 0, 0], [3**0.5] + [-(3**-0.5)] * 3),  # GRPO with the population's std
        (WeightedReinforce(), [1, 0], [0.1, -1]),
        (WeightedReinforce(), [0, 0], [-1, -1]),
        (WeightedReinforce(positive_weight=0), [1, 0], [0, -1]),
        (NGRPO(), [0, 0, 0, 0], [-0.4472] * 4),
        (NGRPO(), [0.5] * 4, [-0.4472] * 4),
        (NGRPO(), [1] * 4, [0] * 4),
        (NGRPO(), [1, 0, 0], [0.866, -0.866, -0.866]),
        (PODS(keep=3), [0, 0.2, 0.5, 0.9, 1], [-1.1499, 0, 0, 0.4842, 0.6658]),
        (PODS(keep=2), [0.5, 1, 0, 0.2], [0, 0.7071, -0.7071, 0]),
        (PODS(keep=3), [1, math.nan, 0, math.nan], [0.7071, 0, -0.7071, 0]),
    ],
)
def test_advantages_from_the_rewards_alone(method, rewards, expected):
    assert advantages(method, group(rewards)) == near(expected)


def test_pass_at_k_does_not_overflow_in_a_large_group():
    all_miss = math.comb(2046, 1024) / math.comb(2048, 1024)
    assert advantages(PassAtK(k=1024), group([1, 1] + [0] * 2046))[0] == near((all_miss / (1 - all_miss)) ** 0.5)


def test_ngrpo_warns_of_a_reward_above_its_maximum():
    with pytest.warns(UserWarning, match="above NGRPO's max_reward of 1"):
        advantages(NGRPO(), group([2, 0]))


class TestUnlikeliness:
    LOGPROBS = (-0.2, -0.9, -0.5, -0.4)

    def test_the_likelier_right_rollout_loses_more(self):
        groups = group([1, 1, 0, 0], logprobs=[*self.LOGPROBS])
        assert advantages(Unlikeliness(), groups) == near([0.6796, 1.0342, -0.8569, -0.8569])

    @pytest.mark.parametrize("rewards", [[1, 1, 2, 1], [0, 0.5, 0, 0]])
    def test_all_right_and_all_wrong_are_left_alone(self, rewards):
        assert Unlikeliness().shape_rewards(group(rewards, logprobs=[*self.LOGPROBS]))[0].tolist() == rewards

    def test_a_negative_reward_is_lowered_too_and_ties_share_a_rank(self):
        groups = group([-1, -1, -2, -2], correct=[1.0, 1, 0, 0], logprobs=[-0.2, -0.2, -0.5, -0.4])
        assert Unlikeliness().shape_rewards(groups)[0].tolist() == near([-1 - 0.25 * 2.5 / 4] * 2 + [-2, -2])


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [([1, 0, 0, 0], [1.5, -0.525, -0.525, -0.5]), ([0] * 4, [0, -0.025, -0.025, 0]), ([1] * 4, [0] * 4)],
)
def test_repeat_penalty(rewards, expected):
    assert advantages(RepeatPenalty(strength=0.1), group(rewards, answers="abbc")) == near(expected)


class TestCountBonus:
    BONUSES = (-0.3333, -0.1111, -0.1111, 0.5556)

    @pytest.fixture
    def method(self):
        advantages(method := CountBonus(), group([0] * 10, answers="aaaaaaaabb"))
        return method

    def test_counts_of_9_4_4_and_1(self, method):
        assert advantages(method, group([0] * 4, answers="abbc")) == near(self.BONUSES)

    def test_evaluation_another_prompt_and_a_verdict_leave_the_counts_alone(self, method):
        advantages(method, group([0] * 4, answers="cccc", is_training=False))
        advantages(method, group([0] * 4, answers="cccc", prompt="other"))
        assert method.live_groups(group([0] * 4, answers="cccd"), torch.tensor([False])).item()
        assert advantages(method, group([0] * 4, answers="abbc")) == near(self.BONUSES)

    def test_an_all_right_group_is_counted_and_gets_nothing(self):
        assert advantages(method := CountBonus(), group([1] * 10, answers="aaaaaaaabb")) == [0] * 10
        assert advantages(method, group([0] * 4, answers="abbc")) == near(self.BONUSES)


class TestLengthPenalty:
    def test_unscaled_it_equals_the_papers_reward(self):
        groups = group([1, 1, 0, 0], lengths=[100, 200, 150, 300], scale_rewards="none")
        # The paper's rewards are 1.05, 1, 0 and -0.05, since a wrong rollout gains nothing from being short.
        assert advantages(LengthPenalty(), groups) == near([0.55, 0.5, -0.5, -0.55])

    def test_equal_lengths(self):
        assert advantages(LengthPenalty(), group([1, 0], lengths=[7, 7])) == near([0.707, -0.707])

    @pytest.mark.parametrize("scale", ["group", "batch", "none"])
    @pytest.mark.parametrize(("reward", "size"), [(1, 0.25), (0, 0.125)])
    def test_the_weight_sets_the_size_in_a_level_group(self, scale, reward, size):
        groups = group([reward] * 2, lengths=[1, 2], scale_rewards=scale)
        assert advantages(LengthPenalty(weight=0.5), groups) == near([size, -size])


@pytest.mark.parametrize(
    ("rewards", "expected"), [([1, 1], [0.02, 0.1, 0.05]), ([0, 0], [-0.08, 0, -0.05]), ([1, 0], [0.7071] * 3)]
)
def test_zvp(rewards, expected):
    groups, entropies = group(rewards), torch.tensor([[0.2, 1, 0.5, 9]] * 2)
    of_rollouts = apply_methods([ZVP()], groups).T.expand(2, 4)
    tokens = Tokens(
        **dict.fromkeys(["logps", "old_logps", "is_clipped", "generator"]),
        advantages=of_rollouts,
        entropies=entropies,
        mask=entropies < 9,
        rollout={name: values.T for name, values in groups.columns.items()},
    )
    assert ZVP().token_advantages(tokens)[0, :3].tolist() == near(expected)


def test_pods_gives_equal_rewards_an_equal_chance():
    def kept(step):
        return PODS(keep=2).rollouts_to_keep(group([1, 0, 0, 0], texts=(["a", "b", "b", "c"],), step=step))[0]

    shares = torch.stack(list(map(kept, range(600)))).float().mean(0)
    assert shares.tolist() == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3], abs=0.07)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [("abac", [1, 0, 1, 0]), ("abba", [1, 1, 1, 1]), ("---a", [0, 0, 0, 1]), ("----", [0] * 4)],
)
@pytest.mark.filterwarnings("ignore:No completion in a batch has a readable answer")
def test_majority_vote(answers, expected):
    assert MajorityVote().shape_rewards(group([0, 5, 0, 0], answers=answers))[0].tolist() == expected


def test_live_tokens():
    rewards, lengths = torch.tensor([[1.0, 0], [1, 1]]), torch.tensor([[100, 200], [50, 50]])
    groups = Groups(rewards=rewards, lengths=lengths, scale_rewards="none")
    assert apply_methods([LiveTokens()], groups).flatten().tolist() == near([2 / 3, -2 / 3, 0, 0])
    assert groups.metrics == {"live_tokens/factor": pytest.approx(4 / 3)}


def test_a_missing_signal_is_named():
    with pytest.raises(ValueError, match=r"RepeatPenalty needs groups\.answer_ids"):
        apply_methods(["repeat_penalty"], group([1, 0]))
