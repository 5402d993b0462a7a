"""The one table of signals. Gathering, the log, replay and per-token methods all read it."""

from dataclasses import dataclass
from enum import Enum, auto

# A method may need this signal too, but it reaches `Tokens` and not `Groups`.
TEACHER = "teacher"


class Gathering(Enum):
    """How a signal gets from each rank's record to whole groups."""

    # Each rollout has an integer, which is taken as it is.
    COUNT = auto()
    # Each rollout has a float from a model. It is averaged over identical rollouts, so that they tie.
    MEASUREMENT = auto()
    # The signal has its own code in gather.py, log_table.py and analysis/stored_groups.py.
    OWN = auto()


@dataclass(frozen=True)
class Signal:
    """Something that a method can ask to be told about each rollout.

    Attributes:
        name: What a method lists in `needs`.
        field: Its field of `Groups`. A number for each rollout has a field of the same name in `Rollouts`.
        column: Its column in the rollout log. A number has this name in `Tokens.rollout` too.
        is_optional: `Groups` may lack it, even if a method needs the signal.
    """

    name: str
    field: str
    column: str
    gathering: Gathering
    is_optional: bool = False


SIGNALS = (
    Signal("lengths", "lengths", "length", Gathering.COUNT),
    Signal("lengths", "loss_lengths", "loss_length", Gathering.COUNT, is_optional=True),
    Signal("uncertainty", "uncertainty", "uncertainty", Gathering.MEASUREMENT),
    Signal("logprobs", "logprobs", "logprob", Gathering.MEASUREMENT),
    Signal("correct", "correct", "correct", Gathering.OWN),
    Signal("answers", "answer_ids", "answer_id", Gathering.OWN),
    Signal("embeddings", "embeddings", "embedding_products", Gathering.OWN),
    Signal("texts", "texts", "completion", Gathering.OWN),
    Signal("prompts", "prompt_keys", "prompt_key", Gathering.OWN),
    Signal("turns", "turn_mask", "transcript", Gathering.OWN),
)
NUMBERS = tuple(signal for signal in SIGNALS if signal.gathering is not Gathering.OWN)
SIGNAL_NAMES = (*dict.fromkeys(signal.name for signal in SIGNALS), TEACHER)
