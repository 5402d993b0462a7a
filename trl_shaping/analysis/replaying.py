"""The advantages that stored rollouts would get under other methods and settings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._utils.errors import InputError, require_known
from .._utils.names import as_list
from ..answers.identity import AnswerExtractor
from ..embeddings import Embedder
from ..functional import has_signal, inverted_groups
from ..methods import EARS, VANE, Groups
from ..methods.engine.metrics import SIGN_FLIPS, answer_spread, changes_in
from ..methods.engine.pipeline import shape
from ..methods.engine.stack import MethodStack
from ..methods.registry import MethodChoice, describe, method_entry, rebuild
from ..rollouts.groups import Shaped
from ..rollouts.log import LogHeader, StoredBatch
from ..rollouts.opening import open_run
from ..rollouts.run import PathLike, Run
from ..rollouts.turns import as_lists
from .replay_result import TURN_VALUES, Replay, ReplayedRollouts
from .stored_groups import MissingSignalError, SignalSettings, StoredSignals

AS_LOGGED = "own"
Methods = MethodChoice | Sequence[MethodChoice]
# A log is small if it takes at most this many bytes on disk.
_SMALL_LOG = 32_000_000
# The methods of a log with an older version had other defaults, so its own advantages are read and not recomputed.
_METHODS_AS_TODAY = 4


def replay(
    source: PathLike,
    methods: Mapping[str, Methods] | None = None,
    *,
    embedding_model: str | Embedder | None = None,
    columns: Mapping[str, Any] | None = None,
    answer_extractor: str | AnswerExtractor = "auto",
    correctness_reward: str | Sequence[str] | None = None,
    correct_threshold: float | None = None,
    decimal: str | None = None,
) -> Replay:
    """Recompute the advantages of a rollout log, of TRL's, verl's or ms-swift's log, or of a file of rollouts.

    It loads no policy, and holds one batch of the log at a time.

    Args:
        source: A run's `output_dir`, another trainer's log, or a file.
        methods: By label, anything that `build_method` takes, a list of such, or "own" for the run's own methods. By
            default GRPO, the run's own, EARS and VANE, each if the source has what it needs.
        embedding_model: Embed the completions with this, in place of any embeddings in the log.
        columns: For a file: its names for "completion", "reward", "prompt", "gold", "group", "step", "uncertainty",
            "logprob", "length" or "source", where they are unusual. "reward" may be a list of columns to add, or a
            mapping of them to weights.
        answer_extractor: For a file: how to tell answers apart, as in the trainers.
        correctness_reward: The name of the reward that says which rollouts are correct, if not the run's own. In a
            file, a reward's name is that of its column.
        correct_threshold: The least value of that reward that is correct, if not the run's own.
        decimal: For a file: "," if its numbers have a decimal comma.

    Examples:
        >>> print(replay("runs/grpo", {"gentle": EARS(alpha=0.25), "both": [VANE(), EARS()]}))
    """
    run = open_run(
        source,
        needs_rollouts=True,
        columns=columns,
        answer_extractor=answer_extractor,
        decimal=decimal,
        correctness_reward=correctness_reward,
        correct_threshold=correct_threshold,
    )
    run.hold_if_under(_SMALL_LOG)
    logged: dict[str, Methods] = {AS_LOGGED: AS_LOGGED} if "advantage" in run.batch(0).names else {}
    choices = methods or {"grpo": [], **logged, "ears": EARS(), "vane": VANE()}
    rows = [_Row(label, choice, run.batch(0)) for label, choice in choices.items()]
    entries = [entry for row in rows for entry in row.stack.entries]
    for entry in entries:
        for name in sorted(entry.sources or ()):
            require_known("source", name, run.sources)
    # One way to tell answers apart serves all rows, so that their K_eff can be compared.
    settings = SignalSettings(run.path, embedding_model, by_value=any("answers" in entry.needs for entry in entries))
    for together in _without_shared_state(rows):
        groups, rollouts = _one_pass(run, together, settings, may_leave_out=not methods)
    summaries = {}
    advantages = {}
    by_turn = {}
    left_out = {}
    for row in rows:
        if row.lack:
            left_out[row.label] = row.lack
            continue
        summaries[row.label] = row.summary()
        advantages[f"advantage/{row.label}"] = row.advantages
        if row.turn_advantages:
            by_turn[f"turn_advantages/{row.label}"] = row.turn_advantages
    summary = pd.DataFrame(summaries).T
    summary.attrs = {"groups": groups, "rollouts": rollouts}
    return Replay(summary, ReplayedRollouts(run, advantages, by_turn), left_out)


class _Row:
    """One row of the summary: a label's methods, and what they have given the batches so far.

    Attributes:
        lack: Why the label cannot be replayed, once that is known.
    """

    def __init__(self, label: str, choice: Methods, first: StoredBatch) -> None:
        self.label = label
        self.lack = ""
        self.stack = MethodStack([] if choice == AS_LOGGED else list(map(method_entry, as_list(choice))))
        self.advantages: list[NDArray[np.float32]] = []
        # The key is the batch's number.
        self.turn_advantages: dict[int, pa.Array] = {}
        self._is_as_logged = choice == AS_LOGGED
        self._logged_methods: Sequence[Mapping[str, Any]] | None = []
        self._first_step = first.step
        self._first_methods = first.header.methods or ()
        self._sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        self._largest: dict[str, float] = defaultdict(float)

    def add(self, batch: StoredBatch, signals: StoredSignals) -> None:
        groups, shaped = self._shaped(batch, signals)
        advantages = shaped.advantages
        by_turn = shaped.turn_advantages
        # A group that dynamic sampling dropped stays at 0.
        every = np.zeros((batch.group_count, batch.group_size), np.float32)
        every[: len(advantages)] = advantages.detach().float().numpy()
        self.advantages.append(every.ravel())
        self._count(groups, advantages, advantages if by_turn is None else by_turn)
        changes = {"max_change": batch.grouped("advantage") - every} if "advantage" in batch.names else {}
        sizes = every
        if by_turn is not None:
            lists = as_lists(by_turn, groups.require("turn_mask"))
            self.turn_advantages[len(self.advantages) - 1] = pa.array(
                lists + [None] * (every.size - len(lists)), TURN_VALUES
            )
            sizes = np.concatenate(lists)
        if changes and "turn_advantages" in batch.names:
            stored = batch.column("turn_advantages").to_pylist()[: advantages.numel()]
            now: Any = every.ravel() if by_turn is None else lists
            changes["max_change"] = np.concatenate(
                [np.subtract(a, b) for a, b in zip(stored, now, strict=False) if a] or [[0]]
            )
        for name, values in {"max_advantage": sizes, **changes}.items():
            self._largest[name] = max(self._largest[name], float(np.nanmax(np.abs(values), initial=0)))

    def summary(self) -> dict[str, float]:
        return {name: (total / count).item() for name, (total, count) in self._sums.items()} | self._largest

    def _shaped(self, batch: StoredBatch, signals: StoredSignals) -> tuple[Groups, Shaped]:
        if self._is_as_logged and batch.header.format_version < _METHODS_AS_TODAY:
            return signals.as_trained()
        # A resumed run may have changed its methods.
        if self._is_as_logged and batch.header.methods != self._logged_methods:
            self._take_methods(batch.header)
        per_token = None if self._is_as_logged else self.stack.token_method
        if per_token and describe(per_token.method, per_token.sources) not in self._first_methods:
            raise MissingSignalError("needs each token's logprob during the update, which no log has.")
        groups = signals.groups(self.stack)
        return groups, shape(self.stack, groups)

    def _count(self, groups: Groups, advantages: Tensor, trained: Tensor) -> None:
        parts = {
            "sign_flips": changes_in(groups, trained)[SIGN_FLIPS],
            "inverted_groups": inverted_groups(groups.rewards, advantages)[has_signal(groups.rewards)],
            "k_eff": answer_spread(groups, advantages),
        }
        for name, values in parts.items():
            self._sums[name] += torch.stack([values.double().nansum(), (~values.double().isnan()).sum()])

    def _take_methods(self, header: LogHeader) -> None:
        methods = None if header.methods is None else rebuild(header.methods)
        if methods is None:
            raise MissingSignalError("needs the run's methods, which are not the built-in ones. Name them yourself.")
        # The log has the advantages from before any per-token hook, so that hook is not run.
        stack = MethodStack(methods)
        if stack.stateful and header.shaped_one_at_a_time:
            raise MissingSignalError(
                f"needs the order in which an async run's groups met {next(iter(stack.stateful))}."
            )
        if stack.stateful and (header.logged_every > 1 or self._first_step > 0):
            raise MissingSignalError(
                f"needs every step for the state of {next(iter(stack.stateful))}, but the log has gaps."
            )
        stack.load_state_dict(self.stack.state_dict())
        self.stack = stack
        self._logged_methods = header.methods


def _without_shared_state(rows: Sequence[_Row]) -> Iterator[list[_Row]]:
    """Rows share a pass through the log, unless they hold the same stateful object, which would count twice."""
    together: list[_Row] = []
    for row in rows:
        in_use = {id(method) for other in together for method in other.stack.stateful.values()}
        if in_use.intersection(map(id, row.stack.stateful.values())):
            yield together
            together = []
        together.append(row)
    yield together


def _one_pass(run: Run, rows: Sequence[_Row], settings: SignalSettings, may_leave_out: bool) -> tuple[int, int]:
    """Gives every batch of the log to each row, and returns the numbers of groups and of rollouts."""
    groups = 0
    rollouts = 0
    with ExitStack() as restoring:
        for row in rows:
            restoring.enter_context(row.stack.state_restored())
        for batch in run.batches("Replaying"):
            signals = StoredSignals(batch, settings)
            for row in rows:
                if row.lack:
                    continue
                try:
                    row.add(batch, signals)
                except MissingSignalError as error:
                    if not may_leave_out:
                        raise InputError(f"{row.label} {error}") from None
                    row.lack = str(error)
            groups += batch.group_count
            rollouts += batch.group_count * batch.group_size
    return groups, rollouts
