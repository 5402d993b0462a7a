"""What the suite compares: one or more methods, with any of the trainer's settings."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from ..._utils.errors import InputError, require_known, require_positive
from ..._utils.mistakes import Mistakes
from ..._utils.names import as_list
from ..._utils.secrets import without_secrets
from ..._utils.settings import read_settings
from ..._utils.yaml_text import load_yaml
from ...embeddings import DEFAULT_EMBEDDING_MODEL, POLICY
from ...methods import ShapingMethod
from ...methods.registry import BY_NAME, describe, method_entry
from ...tasks.toy_tasks import SUITE, UnsoundReasoning
from ...trainers import ShapedGRPOConfig
from .starts import QUIET_CPU

# These keys of a row are fields of `Candidate`. Its other keys are the trainer's.
_ROW_KEYS = ("learning_rate_factor", "process_reward", "process_gate")
# The suite sets these itself, so that all methods are compared alike.
_FIXED_KEYS = (
    "output_dir",
    "seed",
    "data_seed",
    "max_steps",
    "num_train_epochs",
    "learning_rate",
    "max_completion_length",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
    "reward_weights",
    "correctness_reward",
    "answer_extractor",
    "use_vllm",
    "log_rollouts",
    "log_uncertainty",
    "dynamic_sampling_rounds",
    "env",
    *QUIET_CPU,
)


@dataclass(frozen=True)
class Candidate:
    """One row of a scorecard.

    Attributes:
        settings: Keys of `ShapedGRPOConfig`.
        tasks: The tasks to run it on.
        process_reward: The weight of the process reward, which only one task has.
        process_gate: Whether only correct rollouts get that reward.
    """

    methods: tuple[ShapingMethod, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    tasks: tuple[str, ...] = tuple(SUITE)
    learning_rate_factor: float = 1.0
    process_reward: float = 0.0
    process_gate: bool = True

    @property
    def label(self) -> str:
        """The methods and whatever is not a default, as in "vane(balance=1) + ears, dynamic_sampling=True"."""
        own_values = {name: getattr(self, name) for name in _ROW_KEYS}
        changed = _changed(self, own_values) | without_secrets(self.settings)
        methods = " + ".join(map(_method_label, self.methods))
        return ", ".join([methods, *_pairs(changed)])

    @property
    def is_built_in(self) -> bool:
        """Whether the label says all there is to it. A user's own code can change under the same name."""
        # A setting that holds an object is labelled as "name=<...>".
        holds_object = "=<" in self.label
        return not holds_object and all(method.__class__ in BY_NAME.values() for method in self.methods)

    def fresh_methods(self) -> list[ShapingMethod]:
        """Copies with no state from another run. The tasks' words mean nothing to the default embedder."""
        methods = list(copy.deepcopy(self.methods))
        for method in methods:
            if method.embedding_model == DEFAULT_EMBEDDING_MODEL:
                # Through `vars`, this also works on a frozen dataclass.
                vars(method)["embedding_model"] = POLICY
        return methods


def build_candidate(entry: object) -> Candidate:
    """From a method as `build_method` takes it, a list of methods, or a mapping of `method` and settings."""
    if isinstance(entry, str):
        entry = load_yaml(entry, f"'{entry}'")
    given: dict[str, Any] = {"method": entry}
    # A mapping with a `name` is one method with its arguments. Any other is a method with the trainer's settings.
    if isinstance(entry, Mapping) and "name" not in entry:
        given = dict(entry)
    entries = list(map(method_entry, as_list(given.pop("method", None) or "grpo")))
    if any(entry.sources for entry in entries):
        raise InputError("The suite's tasks have no sources, so a method cannot be limited to some.")
    of_row = {key: given.pop(key) for key in _ROW_KEYS if key in given}
    possible = [UnsoundReasoning.name] if of_row.get("process_reward") else list(SUITE)
    tasks = as_list(given.pop("tasks", possible))
    for task in tasks:
        require_known("task", task, possible)
    fixed = [key for key in given if key in _FIXED_KEYS]
    if fixed:
        hint = " Give a learning_rate_factor instead." if "learning_rate" in fixed else ""
        raise InputError(f"The suite sets {' and '.join(fixed)} itself, so that all methods are compared alike.{hint}")
    mistakes = Mistakes()
    settings = read_settings([ShapedGRPOConfig], None, given, mistakes)
    mistakes.raise_any()
    candidate = Candidate(tuple(entry.method for entry in entries), settings, tuple(tasks), **of_row)
    require_positive(float, learning_rate_factor=candidate.learning_rate_factor)
    require_positive(float, or_zero=True, process_reward=candidate.process_reward)
    if not isinstance(candidate.process_gate, bool):
        raise InputError(f"process_gate must be true or false, but got {candidate.process_gate!r}.")
    return candidate


def _method_label(method: ShapingMethod) -> str:
    settings = describe(method)
    name = settings.pop("name").rpartition(".")[2]
    changed = _pairs(_changed(method, settings))
    return f"{name}({', '.join(changed)})" if changed else name


def _changed(owner: object, values: dict[str, Any]) -> dict[str, Any]:
    """The values that differ from the defaults of the dataclass `owner`."""
    defaults = {declared.name: declared.default for declared in fields(owner)} if is_dataclass(owner) else {}
    return {name: value for name, value in values.items() if value != defaults.get(name)}


def _pairs(values: Mapping[str, object]) -> list[str]:
    return [f"{name}={str(value).removesuffix('.0')}" for name, value in sorted(values.items())]
