"""The built-in multi-answer task: which of four numbers have a property. It is generated, so it needs no download."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from .._utils.errors import InputError
from .rows import Item, choice_item, require_split

NUMBERS = range(1, 21)
PROPERTIES: dict[str, Callable[[int], bool]] = {
    "even": lambda n: n % 2 == 0,
    "odd": lambda n: n % 2 == 1,
    "prime": lambda n: n > 1 and all(n % divisor for divisor in range(2, n)),
    "above ten": lambda n: n > 10,
    "below nine": lambda n: n < 9,
    "multiples of three": lambda n: n % 3 == 0,
}
HARD_NUMBERS = range(1, 100)
HARD_PROPERTIES: dict[str, Callable[[int], bool]] = {
    **{f"multiples of {k}": partial(lambda k, n: n % k == 0, k) for k in range(3, 20)},
    **{f"above {x}": partial(lambda x, n: n > x, x) for x in range(10, 91, 5)},
    **{f"within fifteen of {x}": partial(lambda x, n: abs(n - x) <= 15, x) for x in range(10, 91, 5)},
}
_TEST_SIZE = 500
_TRAIN_SIZE = 8000

# A puzzle is a property and four numbers.
Puzzle = tuple[str, tuple[int, ...]]


def load_number_sets(split: str, path: Path | None, *, seed: int = 0, is_hard: bool = False) -> list[Item]:
    if path is not None:
        raise InputError("number_sets is generated, so it takes no path.")
    return [number_item(question, verdicts(question)) for question in questions(split, seed, is_hard)]


def questions(split: str, seed: int = 0, is_hard: bool = False) -> list[Puzzle]:
    """The split's puzzles. No two have the same property and numbers, within a split or across them."""
    require_split("number_sets", split, ("train", "test"))
    rng = random.Random(seed)
    properties = list(HARD_PROPERTIES if is_hard else PROPERTIES)
    pool = HARD_NUMBERS if is_hard else NUMBERS
    distinct: dict[tuple[str, frozenset[int]], Puzzle] = {}
    while len(distinct) < _TEST_SIZE + _TRAIN_SIZE:
        name = rng.choice(properties)
        numbers = tuple(rng.sample(pool, 4))
        if any(verdicts((name, numbers))):
            distinct.setdefault((name, frozenset(numbers)), (name, numbers))
    drawn = list(distinct.values())
    return drawn[:_TEST_SIZE] if split == "test" else drawn[_TEST_SIZE:]


def verdicts(question: Puzzle) -> list[bool]:
    name, numbers = question
    return [(PROPERTIES.get(name) or HARD_PROPERTIES[name])(number) for number in numbers]


def number_item(question: Puzzle, judged: Sequence[bool]) -> Item:
    """The question, with the trace and the answer of someone who judges its numbers so."""
    name, numbers = question
    steps = [f"{number} {'yes' if verdict else 'no'}" for number, verdict in zip(numbers, judged, strict=True)]
    return choice_item(f"Which numbers are {name}?", list(map(str, numbers)), judged, ", ".join(steps))
