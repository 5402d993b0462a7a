"""The only rule for which rollouts are correct. Training, replay, `diagnose` and the report all follow it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._utils.errors import InputError, require_known
from .._utils.names import as_list

DEFAULT_THRESHOLD = 1.0
# If a method makes the rewards, a function of this name stands in for the reward functions.
NO_REWARD = "no_reward"

CORRECTNESS = "correctness"
PROCESS = "process"
SHAPED = "shaped"
ROLES = (CORRECTNESS, PROCESS, SHAPED, "other")
# It maps a reward's logged name to its role, for the rewards that have one.
Roles = Mapping[str, str]

_KNOWN_NAME = re.compile(r"(set_correctness|exact_set|math_correctness|accuracy|reasoning_accuracy)_reward(_\d+)?")
# This matches names in lower case with underscores. A name that speaks of the format never matches.
_LIKELY_NAME = re.compile(r"(?!vane_|.*format)(.*_)?(correctness|accuracy|correct|acc|exact_match|check_answer)(_.*)?")
# ms-swift names a reward after its class, as in MathAccuracy.
_NEW_WORD = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")


@dataclass(frozen=True)
class Correctness:
    """A rollout is correct if the reward of this name is at least `threshold`. Of several, the first value counts.

    Its methods take each reward's values by its name, with NaN where it gave None.

    Attributes:
        is_exclusive: The user did not name the rewards, so a rollout that several of them score is not judged.
        is_assumed: Nothing says that the reward passes or fails a rollout. It is the only one, or has a likely name.
    """

    reward: str | Sequence[str]
    threshold: float = DEFAULT_THRESHOLD
    is_exclusive: bool = False
    is_assumed: bool = field(default=False, compare=False)

    @property
    def rewards(self) -> list[str]:
        return as_list(self.reward)

    def scores(self, by_function: Mapping[str, ArrayLike]) -> NDArray[np.floating]:
        """The value that judges each rollout, or NaN if there is none."""
        scores = np.asarray(by_function[self.rewards[0]])
        for name in self.rewards[1:]:
            scores = np.where(np.isnan(scores), np.asarray(by_function[name]), scores)
        return np.where(self.is_ambiguous(by_function), np.nan, scores)

    def verdicts(self, by_function: Mapping[str, ArrayLike]) -> NDArray[np.float32]:
        """1 for a correct rollout, 0 for a wrong one, and NaN for one that is not judged."""
        scores = self.scores(by_function)
        return np.where(np.isnan(scores), np.nan, scores >= self.threshold).astype(np.float32)

    def is_ambiguous(self, by_function: Mapping[str, ArrayLike]) -> NDArray[np.bool_]:
        has_value = [~np.isnan(np.asarray(by_function[name])) for name in self.rewards]
        return np.asarray((np.sum(has_value, axis=0) > 1) & self.is_exclusive)


def find_correctness(
    weights: Mapping[str, float],
    roles: Roles,
    named: str | Sequence[str] | None = None,
    threshold: float = DEFAULT_THRESHOLD,
) -> Correctness | None:
    """The named rewards, or else those whose role is correctness, or else the only reward. None if there is none.

    Args:
        weights: Of all the run's rewards, by their logged names.
        roles: What the rewards say of themselves. For a log that does not store that, pass `guessed_roles`.
    """
    if named:
        names = as_list(named)
        for name in names:
            require_known("correctness_reward", name, weights)
        return Correctness(names if len(names) > 1 else names[0], threshold)
    known = correctness_rewards(weights, roles)
    if len(known) > 1:
        return Correctness(known, threshold, is_exclusive=True)
    if known:
        return Correctness(known[0], threshold)
    weighted = [name for name in weights if weights[name]] or list(weights)
    # A threshold says nothing of correctness on a shaped reward, or on a judge's scores within a group.
    if len(weighted) == 1 and weighted[0] != NO_REWARD and roles.get(weighted[0]) in (None, PROCESS):
        return Correctness(weighted[0], threshold, is_assumed=threshold == DEFAULT_THRESHOLD)
    return None


def correctness_rewards(weights: Mapping[str, float], roles: Roles) -> list[str]:
    """The rewards whose role is correctness. One with weight 0 counts only if all have."""
    known = [name for name in weights if roles.get(name) == CORRECTNESS]
    return [name for name in known if weights[name]] or known[:1]


def role_by_name(name: str) -> str | None:
    """In training, only the names of TRL's correctness rewards and of ours say what a reward is."""
    return CORRECTNESS if _KNOWN_NAME.fullmatch(name) else None


def guessed_roles(names: Iterable[str]) -> Roles:
    """Roles by the rewards' names. Another trainer's log, and our oldest, have nothing else to go by."""
    names = list(names)
    roles = {name: PROCESS for name in names if PROCESS in name}
    roles |= {name: SHAPED for name in names if name.startswith("vane_")}
    likely = [*filter(role_by_name, names), *(name for name in names if _LIKELY_NAME.fullmatch(_as_words(name)))]
    if likely:
        roles[likely[0]] = CORRECTNESS
    return roles


def _as_words(name: str) -> str:
    return re.sub(r"\W", "_", _NEW_WORD.sub("_", name)).lower()


def is_pass_or_fail(values: Collection[float], threshold: float) -> bool:
    """Whether a reward with these distinct values can be read as right and wrong. A graded one cannot."""
    return set(values) <= {0, 1} or (len(values) == 2 and min(values) < threshold <= max(values))


def unknown_correctness(needed_by: str, names: Sequence[str]) -> InputError:
    if list(names) == [NO_REWARD]:
        return InputError(f"{needed_by} needs to know which rollouts are correct, but the run has no reward function.")
    return InputError(
        f"{needed_by} needs to know which rollouts are correct, and it is ambiguous which reward says so. Set "
        f"correctness_reward to one of: {', '.join(names)}. It may also be a list."
    )
