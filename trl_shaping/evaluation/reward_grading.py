"""Any reward function as an evaluation's grader."""

import inspect
from collections.abc import Collection, Sequence
from itertools import cycle, islice
from typing import Any

from datasets import Dataset
from tqdm.auto import tqdm

from .._utils.background import in_background
from .._utils.errors import InputError, require_known
from .._utils.names import named_parameters, split_entry
from .._utils.plain import as_plain
from .._utils.yaml_text import inline_yaml
from ..answers.transcript import Text
from ..rewards.attributes import attribute_of
from ..rewards.entries import no_reward
from ..rewards.from_config import built_in_rewards, check_data, plain_entry
from ..rewards.inputs import GROUP_SIZE
from ..rewards.results import checked_scores, totals
from .grading import GRADERS, Graded
from .samples import Question

# This names the grader that is an environment's own `get_reward`.
ENVIRONMENT = "environment"
_QUESTIONS_A_CALL = 32

# Each question has a list of its samples' rewards.
Rewards = list[list[float | None]]


class RewardGrader:
    """Calls the function as TRL does, with the data's columns. A reward of at least `threshold` is correct."""

    def __init__(self, entry: object, threshold: float) -> None:
        # TRL calls `get_reward` itself, so we need no function.
        if entry == ENVIRONMENT:
            entry = {"name": no_reward, "label": ENVIRONMENT}
        elif isinstance(name := split_entry("grader", entry)[0], str) and "." not in name:
            require_known("grader", name, [*GRADERS, ENVIRONMENT, *built_in_rewards()])
        reward = plain_entry(entry, "A grader")
        self.name = reward.label or reward.name
        self.settings = as_plain(inline_yaml(entry))
        self._entry = reward
        self._function = reward.function
        self._threshold = threshold

    def check(self, rows: Dataset, unavailable: Collection[str]) -> None:
        """`unavailable` names the arguments of a reward function that this evaluation cannot give."""
        for name, parameter in named_parameters(self._function).items():
            if name in unavailable and parameter.default is parameter.empty:
                raise InputError(f"The grader '{self.name}' needs {name}, which this evaluation does not have.")
        check_data(self._entry, rows)

    def rewards(self, questions: Sequence[Question], texts: Sequence[Sequence[str]], task: str) -> Rewards:
        rewards: Rewards = []
        for start in tqdm(range(0, len(questions), _QUESTIONS_A_CALL), f"Grading {task}", unit="batch", delay=2):
            part = slice(start, start + _QUESTIONS_A_CALL)
            scores = iter(self.score(_as_trl_gives(questions[part], texts[part])))
            rewards += [list(islice(scores, len(samples))) for samples in texts[part]]
        return rewards

    def verdicts(self, rewards: Rewards, task: str) -> list[list[Graded]]:
        if all(reward is None for of_question in rewards for reward in of_question):
            raise InputError(f"The grader '{self.name}' returned None for every completion of {task}.")
        return [list(map(self._verdict, of_question)) for of_question in rewards]

    def score(self, arguments: dict[str, Any]) -> list[float | None]:
        """The rewards, from the arguments that TRL gives a reward function."""
        count = len(arguments["prompts"])
        # With a reference, a judge scores each sample alone, so that the score does not depend on the others.
        if attribute_of(self._function, "reference_column"):
            arguments = arguments | {GROUP_SIZE: 1}
        if not any(p.kind is p.VAR_KEYWORD for p in inspect.signature(self._function).parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in named_parameters(self._function)}
        result = self._function(**arguments)
        if inspect.iscoroutine(result):
            result = in_background(result).result()
        return totals(checked_scores(self.name, result, count))

    def _verdict(self, reward: float | None) -> Graded:
        return Graded(None, None if reward is None else reward >= self._threshold, reward)


def _as_trl_gives(questions: Sequence[Question], texts: Sequence[Sequence[str]]) -> dict[str, Any]:
    rows = []
    completions: list[Text] = []
    for question, samples in zip(questions, texts, strict=True):
        for row, text in zip(cycle(question.rows), samples):
            rows.append(row)
            completions.append(text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}])
    arguments: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0] if name != "completion"}
    arguments["prompts"] = arguments.pop("prompt")
    return arguments | {"completions": completions, "trainer_state": None, "log_metric": _ignore, "log_extra": _ignore}


def _ignore(name: str, value: object) -> None:
    """An evaluation has no training log."""
