"""Grades the golds of the reasoning-gym package against themselves, and against seeded changes of one digit.

It needs `pip install reasoning-gym`, which is no dependency of ours.
"""

import argparse
import random
import re

from reasoning_gym.factory import DATASETS, create_dataset  # type: ignore[import-not-found]
from tqdm.auto import tqdm

from trl_shaping.rewards import math_correctness_reward

# The first of these tasks only mixes the others, and the second takes minutes to generate.
LEFT_OUT = ("composite", "futoshiki")


def paid(answers: list[str], golds: list[str]) -> list[bool]:
    completions = [f"<answer>{answer}</answer>" for answer in answers]
    return [score == 1 for score in math_correctness_reward(None, completions, answer=golds)]


def with_one_digit_changed(gold: str, rng: random.Random) -> str:
    digit = rng.choice(list(re.finditer(r"\d", gold)))
    return gold[: digit.start()] + rng.choice("0123456789".replace(digit[0], "")) + gold[digit.end() :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=30, help="golds of each task")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tasks = total = refused = changed = wrongly_paid = 0
    for name in tqdm(sorted(set(DATASETS) - set(LEFT_OUT)), unit="task"):
        rows = create_dataset(name, size=options.size, seed=options.seed)
        golds = [row["answer"] for row in rows if str(row["answer"] or "").strip()]
        rng = random.Random(options.seed)
        with_digits = [gold for gold in golds if re.search(r"\d", gold)] * 3
        wrong = [with_one_digit_changed(gold, rng) for gold in with_digits]
        lost = [gold for gold, is_paid in zip(golds, paid(golds, golds), strict=True) if not is_paid]
        won = [(a, g) for a, g, is_paid in zip(wrong, with_digits, paid(wrong, with_digits), strict=True) if is_paid]
        if lost or won:
            tqdm.write(f"{name}: {len(lost)} refused {lost[:1]!s:.200}, {len(won)} paid {won[:2]!s:.400}")
        tasks = tasks + bool(golds)
        total = total + len(golds)
        refused = refused + len(lost)
        changed = changed + len(wrong)
        wrongly_paid = wrongly_paid + len(won)
    print(f"{tasks} tasks. {refused} of {total} golds are refused, and {wrongly_paid} of {changed} changes are paid.")


if __name__ == "__main__":
    main()
