"""Collecting a config's mistakes, so that one start shows them all."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from .errors import InputError

# Keys of other tools and of older releases, with the key that does the job here.
_OTHER_NAMES = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",
    "lr": "learning_rate",
    "model": "model_name_or_path",
    "model_name": "model_name_or_path",
    "dataset": "dataset_name",
    "rewards": "reward_funcs",
}
_TASK_OPTIONS = ("system_prompt", "chat", "template", "columns", "answer_format", "decimal", "encoding", "split_by")
_LAUNCHER_KEYS = ("num_processes", "num_machines", "accelerate_config", "config_file", "mixed_precision")
# A typing slip is at least this similar to its key. Keys that only share a word or a prefix are less so.
_LEAST_LIKENESS = 0.85


class Mistakes:
    """The messages of the errors that were noted, in order."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Records an `InputError` from the block, and carries on after the block."""
        try:
            yield
        except InputError as error:
            self.messages.append(str(error))

    def raise_any(self) -> None:
        messages = list(dict.fromkeys(self.messages))
        if len(messages) == 1:
            raise InputError(messages[0])
        if messages:
            listed = "".join(f"\n- {message}" for message in messages)
            raise InputError(f"There are {len(messages)} mistakes:{listed}")


def hint_for_key(key: object, known: Collection[str], prefix: str = "") -> str:
    """A sentence on what an unknown key may have meant, or nothing. `prefix` is "--" for a flag."""
    name = str(key).lower().replace("-", "_")
    if _OTHER_NAMES.get(name) in known:
        return f"Here it is '{prefix}{_OTHER_NAMES[name]}'."
    if name in _TASK_OPTIONS and "dataset_options" in known:
        return f"It belongs in dataset_options, as in dataset_options: {{{name}: ...}}."
    if name in _LAUNCHER_KEYS:
        return "It is a setting of the launcher, so give it to `accelerate launch`."
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=_LEAST_LIKENESS)
    return f"Did you mean '{prefix}{nearest[0]}'?" if nearest else ""
