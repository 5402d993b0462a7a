import re

import pytest

from tests.files import cases
from trl_shaping.answers.free_choices import extract_free_choices
from trl_shaping.rewards import set_correctness_reward
from trl_shaping.tasks.files import read_file
from trl_shaping.tasks.prompts import PromptStyle
from trl_shaping.tasks.published import choice_items

TEN = "ABCDEFGHIJ"
OPTIONS = ["AB", "III only", "E. coli", "Both A and B.\nC. is not", "I"]
PROMPTS = [
    PromptStyle().ask("Which?\nI. one\nII. two", OPTIONS),
    PromptStyle(chat=False, template="{question}\n{options}\nGive the letter.").ask("Which?", OPTIONS),
    "Which? " + " ".join(f"({letter}) {option}" for letter, option in zip(TEN, OPTIONS, strict=False)),
]


@pytest.mark.parametrize(
    ("answer", "chosen"),
    [
        ("A. AB", "A"),
        ("B. III only", "B"),
        ("C. E. coli", "C"),
        ("(C) **e. coli**.", "C"),
        ("E. I", "E"),
        ("B. III only\nC. E. coli", "BC"),
        ("B. III only, C. E. coli", "BC"),
        ("C. E. coli and B", "BC"),
        ("C. E. coli, and not vitamin D", "C"),
        ("C. E.", "CE"),
    ],
)
@pytest.mark.parametrize("prompt", PROMPTS, ids=["ours", "a template", "in one line"])
def test_letters_in_a_copied_option_are_not_read(prompt, answer, chosen):
    assert set_correctness_reward([prompt], [f"<answer>{answer}</answer>"], answer=[chosen]) == [1]


@pytest.mark.parametrize("prompt", PROMPTS[1:])
def test_copying_all_the_options_chooses_them_all(prompt):
    listed = prompt[re.search(r"\(?A[.)] ", prompt).start() :]
    assert set_correctness_reward([prompt] * 2, [f"<answer>{listed}</answer>"] * 2, answer=["A", "ABCDE"]) == [-1, 1]


@pytest.mark.parametrize("case", cases("choice_free_text.jsonl"))
def test_free_text_cases(case):
    assert extract_free_choices(case["completion"], TEN) == set(case["expected"])


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [
        ("(b).", "B"),
        ("**B**", "B"),
        ("C. E. coli", "C"),
        (r"\boxed{\text{C. E. coli}}", "C"),
        (r"\boxed{\textbf{(B)}\ 12}", "B"),
        ("The answer is C. E. coli. D is too broad.", "C"),
        ("The answer is B. A is wrong.", "B"),
        ("The answer is (B) vitamin C.", "B"),
        ("The answer is I because J is too small.", "I"),
        ("The answer is B, not C.", "B"),
        ("The correct option is **D**.", "D"),
        (r"So \boxed{12}. The answer is (B).", "B"),
        ("Answer: B<|im_end|>", "B"),
        ("B or C", "BC"),
        ("The answer is either (B) or (C).", "BC"),
        ("The answer is B, or maybe C.", "BC"),
        ("The answer is B. Or C.", "BC"),
        ("The answer is B (or C).", "BC"),
        ("Answer: B/C", "BC"),
        (r"\boxed{B} or \boxed{C}", "BC"),
        (r"\boxed{B \text{ or } C}", "BC"),
        ("The answer is not B.", ""),
        ("A cell divides, and I wonder why.", ""),
        ("A. This one is too small.\nB. This one", ""),
    ],
)
def test_other_free_replies(reply, chosen):
    assert extract_free_choices(reply, TEN, PROMPTS[0]) == set(chosen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "rows"), [("multi_answer/mmlu_multi_answers.csv", 3000), ("eval/mmlu_pro_*.zip", 12_032)]
)
def test_copying_the_right_lines_is_right_on_every_real_row(data, pattern, rows):
    items = choice_items([read_file(next(data.glob(pattern)))], "test")
    prompts = [PromptStyle().ask(item.question, item.options) for item in items]
    lines = [
        "\n".join(f"{letter}. {item.options[TEN.index(letter)]}" for letter in item.answer.split(", "))
        for item in items
    ]
    scores = set_correctness_reward(
        prompts, [f"<answer>{line}</answer>" for line in lines], answer=[i.answer for i in items]
    )
    print(len(items), "rows")
    assert len(items) >= rows
    assert [line for line, score in zip(lines, scores, strict=True) if score != 1] == []
    single = [row for row in zip(items, prompts, lines, strict=True) if len(row[0].answer) == 1]
    for form in ("{}", "The answer is {}"):
        assert [
            line
            for item, prompt, line in single
            if extract_free_choices(form.format(line), TEN, prompt) != {item.answer}
        ] == []
