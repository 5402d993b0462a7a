import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.files import cases
from trl_shaping.answers import extract_choices, extract_math_answer
from trl_shaping.rewards import set_correctness_reward, think_answer_format_reward


def chat(content, role="assistant", **fields):
    return [{"role": role, "content": content, **fields}]


def reward(answer, gold, **kwargs):
    return set_correctness_reward(prompts=["q"], completions=[f"<answer>{answer}</answer>"], answer=[gold], **kwargs)[0]


@pytest.mark.parametrize("case", cases("choice.jsonl"))
def test_cases(case):
    text = case["completion"]
    assert extract_choices(text, case["letters"]) == frozenset(case["expected"])
    for prompt, completion in (("q", text), (chat("q", "user"), chat(text))):
        assert think_answer_format_reward([prompt], [completion]) == [1 if case["format_ok"] else -1]
        correctness = set_correctness_reward([prompt], [completion], answer=[case["expected"] or "A"])
        assert correctness == [1 if case["expected"] else -1]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("A. 5 minutes B. 10 minutes", "AB"),
        ("(A) a day, (C) a week", "AC"),
        ("a) a day\nc) a week", "AC"),
        ("A.\nC.", "AC"),
        ("B (vitamin D)", "B"),
        ("B - vitamin D", "B"),
        ("A & C", "AC"),
        ("A/C", "AC"),
        ("A、C", "AC"),
        (r"$\text{A}, \textbf{D}$", "AD"),
        ("the answer is c", "C"),
        ("I would say ABD", "ABD"),
        ("I think A and C.", "AC"),
        ("A and C, B is wrong", "AC"),
        ("A, but not B or D", "A"),
        ("C; B and D are incorrect", "C"),
        ("D rather than A", "D"),
        ("Neither A nor B", ""),
        ("B or C", ""),
        ("b or c", ""),
        ("either B or C", ""),
        ("B (or maybe C)", ""),
        ("B (possibly also C)", ""),
        ("A and B, or perhaps AC", ""),
        ("B and/or C", ""),
        ("B. a day\nOr C. a week", ""),
        ("B or C, depending on the reading", ""),
        ("B或C", ""),
        ("Probably B and C", "BC"),
        ("B. a day or a week", "B"),
        ("B. vitamin C or D deficiency", "B"),
        ("N/A", ""),
        ("bad", ""),
        ("a few minutes", ""),
        ("None of the above", ""),
    ],
)
@pytest.mark.parametrize("letters", ["ABCD", "ABCDEFGHIJ"])
def test_other_spellings(answer, expected, letters):
    assert extract_choices(f"<answer>{answer}</answer>", letters) == frozenset(expected)


@given(
    st.lists(st.sampled_from("ABCDEFGHIJ"), min_size=1, max_size=5, unique=True),
    st.sampled_from([", ", ",", " ", "\n", " and ", "; ", "，"]),
    st.sampled_from(["{}", "({})", "**{}**", "{}.", "'{}'", "{}. some text"]),
)
def test_any_list_reads_back(letters, separator, form):
    answer = separator.join(form.format(letter) for letter in letters)
    assert extract_choices(f"<think>B or D</think><answer>{answer}</answer>", "ABCDEFGHIJ") == set(letters)


@pytest.mark.parametrize(
    "unit",
    ["<answer>", "<think>", "(", "A, ", "A ", "not A, ", " ", "\\boxed{", "\\boxed{1} or ", "answer:", "\\[", "1,"],
)
def test_long_repetitive_text_is_read(unit):
    text = f"<answer>{unit * (100_000 // len(unit))}x</answer>"
    assert extract_choices(text) <= {"A"}
    assert think_answer_format_reward(["q"], [text]) == [-1]
    assert isinstance(extract_math_answer(text), str | None)


@pytest.mark.parametrize(("answer", "score"), [("C, A", 1), ("A", -0.5), ("A, B", -1), ("A, B, C", -1), ("", -1)])
@pytest.mark.parametrize("gold", ["A, C", "AC", "a, c", "ac", ["A", "C"], '["A","C"]', {"C", "A"}])
def test_set_scores(answer, score, gold):
    assert reward(answer, gold) == score


def test_options_past_d_count():
    assert (reward("A, F", "A"), reward("F", "F"), reward("L", "L")) == (-1, 1, 1)
    assert reward("A, F", "A", letters="ABCD") == reward("A, F", "A", letters=["ABCD"]) == 1


def test_the_gold_may_be_in_solution_or_absent_from_a_row():
    completions = ["<answer>A</answer>"] * 3
    scores = set_correctness_reward(["q"] * 3, completions, answer=["A", None, None], solution=["B", "A", None])
    assert scores == [1, 1, None]


@pytest.mark.parametrize("gold", ["", "42", 1, [], [0, 2], "Paris"])
def test_a_gold_that_is_no_option_set_is_an_error(gold):
    with pytest.raises(ValueError, match="not a set of option letters"):
        reward("A", gold)


def test_a_missing_gold_column_is_named():
    with pytest.raises(ValueError, match="Is 'answers' meant to be 'answer'"):
        set_correctness_reward(["q"], ["A"], answers=["A"])


def test_a_think_tag_that_ends_the_prompt_opens_the_reasoning():
    texts = ["so</think><answer>A</answer>", "<think>so</think><answer>A</answer>", "perhaps <answer>A</answer> or"]
    assert think_answer_format_reward(["q<think>\n"] * 3, texts) == [1, -1, -1]
    assert set_correctness_reward(["q<think>\n"] * 3, texts, answer=["A"] * 3) == [1, 1, -1]
    assert think_answer_format_reward([chat("q", "user") + chat("<think>")], [chat(texts[0])]) == [1]
    assert think_answer_format_reward([chat("Start with <think>", "user")], [chat(texts[0])]) == [-1]


def test_parsed_reasoning_and_content_blocks_are_put_back_together():
    parsed = chat([{"type": "text", "text": "<answer>A</answer>"}], reasoning_content="so")
    assert think_answer_format_reward([chat("q", "user")], [parsed]) == [1]


def test_a_tool_cannot_answer_for_the_model():
    completion = chat("Let me look.") + chat("<answer>A</answer>", "tool")
    assert set_correctness_reward([chat("q", "user")], [completion], answer=["A"]) == [-1]


def test_rewards_pickle():
    assert pickle.loads(pickle.dumps(set_correctness_reward)) is set_correctness_reward
