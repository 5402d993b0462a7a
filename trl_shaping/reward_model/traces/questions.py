"""A data set's questions, and what a teacher is asked about each."""

from typing import NamedTuple

from datasets import Dataset

from ..._utils.errors import InputError
from ..._utils.templates import check_template, fill
from ...answers.golds import GOLD_COLUMNS, gold_as_text
from ...answers.transcript import Text
from ...tasks.prompts import question_of

# The rules are those of the EARS paper's Table 4.
DEFAULT_TEACHER_PROMPT = """\
Below is a question, with its answer key. Write a short, logical piece of reasoning that works the question out.

1. Take the options one at a time and test each against the question and any passage that comes with it. Say in a few \
words why it holds or why it fails. If there are no options, go step by step.
2. Reason forwards from what the question gives you, as if you had not seen the key. Do not argue back from the key.
3. Put all of the reasoning between <think> and </think>. Do not state the answer there, as in "so the answer is B".
4. Write in the language of the question.

{question}

Answer key: {answer}"""


class TraceQuestion(NamedTuple):
    text: str
    # This is the prompt as the policy is given it.
    prompt: Text
    gold: object

    def teacher_prompt(self, template: str) -> Text:
        if self.gold in (None, "", []) and "{answer}" in template:
            raise InputError(f"The teacher prompt has {{answer}}, but this question has no gold: {self.text!r:.200}")
        return [{"role": "user", "content": fill(template, question=self.text, answer=gold_as_text(self.gold))}]


def check_teacher_prompt(template: str) -> None:
    check_template("teacher_prompt", template, required=("question",), optional=("answer",))


def distinct_questions(rows: Dataset) -> list[TraceQuestion]:
    """A question that is repeated keeps its first prompt and gold."""
    questions: dict[str, TraceQuestion] = {}
    for row in rows:
        text = question_of(row["prompt"])
        gold = next((row[name] for name in GOLD_COLUMNS if row.get(name) is not None), None)
        questions.setdefault(text, TraceQuestion(text, row["prompt"], gold))
    return list(questions.values())
