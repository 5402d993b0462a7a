"""The diagnostic suite's tasks, with no model."""

import random

import pytest

from trl_shaping.tasks.toy_tasks import SUITE


@pytest.mark.parametrize("kind", SUITE.values(), ids=SUITE)
def test_a_seed_is_an_instance_whose_test_prompts_are_new_combinations_of_known_words(kind):
    task = kind(1)
    assert (task.habits, task.test) == (kind(1).habits, kind(1).test)
    assert task.test != kind(2).test
    assert not set(task.test) & set(task.train)
    assert set(" ".join(task.test).split()) <= set(" ".join(task.train).split())
    rng = random.Random(0)
    replies = [(prompt, task.first_reply(prompt, rng)) for prompt in task.train * 4]
    assert {word for _, reply in replies for word in reply.split()} <= {*task.vocabulary, "<end>"}
    assert max(len(reply.split()) for _, reply in replies) + 1 < task.max_tokens  # with its end token
    assert 0.03 < sum(task.reward(*pair) == 1 for pair in replies) / len(replies) < 0.8


@pytest.mark.parametrize(
    ("name", "right", "rewards"),
    [
        ("many_right", {"a0": "12", "b0": "3"}, {"1 3": 1, "2 3": 1, "3 1": 0, "1": 0, "1 3 3": 0, "": 0}),
        ("needless_length", {"a0": "1", "b0": "3"}, {"1 3": 1, "hmm hmm 1 3": 1, "1 3 hmm": 0}),
        ("missed_options", {"a0": "A", "b0": "", "c0": "C"}, {"C A": 1, "A": -0.5, "A B C": -1, "": -1}),
        ("unsound_reasoning", {"a0": ["a=1"], "b0": ["b=2"]}, {"a=3 b=0 odd": 1, "a=1 b=2 even": 0, "": 0}),
    ],
)
def test_rewards_by_hand(name, right, rewards):
    task = SUITE[name](0)
    task.right = right
    assert {text: task.reward(" ".join([*right, "="]), text) for text in rewards} == rewards


def test_only_the_true_digits_are_sound():
    task = SUITE["unsound_reasoning"](0)
    task.right = {"a0": ["a=1"], "b0": ["b=2"]}
    assert [task.is_sound("a0 b0 =", text) for text in ("a=1 b=2 odd", "a=3 b=2 odd", "odd")] == [True, False, False]
