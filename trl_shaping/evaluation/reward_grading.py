"""Any reward function as an evaluation's grader."""

import inspect
from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from .._utils.background import in_background
from .._utils.errors import InputError, require_known
from .._utils.names import named_parameters, split_entry
from ..rewards.attributes import attribute_of
from ..rewards.from_config import built_in_rewards, check_data, plain_entry
from ..rewards.inputs import GROUP_SIZE
from ..rewards.results import checked_scores, totals
from .grading import GRADERS, Graded
from .samples import Question

_QUESTIONS_A_CALL = 32


class RewardGrader:
    """Calls the function as TRL does, with the data's columns. A reward of at least `threshold` is correct."""

    def __init__(self, entry: object, threshold: float) -> None:
        if isinstance(name := split_entry("grader", entry)[0], str) and "." not in name:
            require_known("grader", name, [*GRADERS, *built_in_rewards()])
        reward = plain_entry(entry, "A grader")
        self.name = reward.label or reward.name
        self._entry = reward
        self._function = reward.function
        self._threshold = threshold

    def check(self, rows: Dataset) -> None:
        needed = named_parameters(self._function).get("completion_ids")
        if needed is not None and needed.default is needed.empty:
            raise InputError(f"The grader '{self.name}' needs completion_ids, but an evaluation has only the texts.")
        check_data(self._entry, rows)

    def grade(self, questions: Sequence[Question], texts: Sequence[Sequence[str]], task: str) -> list[list[Graded]]:
        graded: list[list[Graded]] = []
        for start in tqdm(range(0, len(questions), _QUESTIONS_A_CALL), f"Grading {task}", unit="batch", delay=2):
            part = slice(start, start + _QUESTIONS_A_CALL)
            pairs = zip(questions[part], texts[part], strict=True)
            rows, flat = zip(
                *((q.rows[i % len(q.rows)], t) for q, samples in pairs for i, t in enumerate(samples)), strict=True
            )
            verdicts = (Graded(None, None if r is None else r >= self._threshold, r) for r in self._rewards(rows, flat))
            graded += [[next(verdicts) for _ in samples] for samples in texts[part]]
        if all(one.reward is None for row in graded for one in row):
            raise InputError(f"The grader '{self.name}' returned None for every completion of {task}.")
        return graded

    def _rewards(self, rows: Sequence[Any], texts: Sequence[str]) -> list[float | None]:
        arguments: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0] if name != "completion"}
        arguments["prompts"] = prompts = arguments.pop("prompt")
        arguments["completions"] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        arguments |= {"trainer_state": None, "log_metric": _ignore, "log_extra": _ignore}
        if attribute_of(self._function, "reference_column"):  # a score must not depend on the other samples
            arguments[GROUP_SIZE] = 1
        if not any(p.kind is p.VAR_KEYWORD for p in inspect.signature(self._function).parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in named_parameters(self._function)}
        result = self._function(**arguments)
        if inspect.iscoroutine(result):
            result = in_background(result).result()
        return totals(checked_scores(self.name, result, len(texts)))


def _ignore(name: str, value: object) -> None:
    """An evaluation has no training log."""
