"""Worked answers to the generated tasks' training questions: careless ones for a warm start, and teachers' ones."""

import random

from . import number_sets, sums
from .rows import Item

GENERATED = ("number_sets", "number_sets_hard", "sums")
# A careless trace overlooks a correct option, or a sum's last term, this often.
MISS_RATE = 0.4
# One of its additions is off by one this often.
SLIP_RATE = 0.1
# With only one trace a question, a model would learn its mistakes by heart.
_TRACES_A_SUM = 16


def careless_items(task: str, rng: random.Random) -> list[Item]:
    if task == "sums":
        return [sums.sum_item(terms, rng, SLIP_RATE, MISS_RATE) for terms in sums.drawn_terms("train") * _TRACES_A_SUM]
    items = []
    for question in number_sets.questions("train", is_hard=task == "number_sets_hard"):
        judged = [verdict and rng.random() >= MISS_RATE for verdict in number_sets.verdicts(question)]
        items.append(number_sets.number_item(question, judged))
    return items


def teacher_items(task: str, rng: random.Random) -> list[Item]:
    """Correct worked answers, with the steps in an order of the teacher's own."""
    if task == "sums":
        return [sums.sum_item(terms, rng) for terms in sums.drawn_terms("train")]
    items = number_sets.load_number_sets("train", None, is_hard=task == "number_sets_hard")
    return [item._replace(reasoning=", ".join(rng.sample(str(item.reasoning).split(", "), 4))) for item in items]
