"""The one owner of the speed-ups. It asks what is exact at the moment of use."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel
from trl import GRPOConfig
from trl.generation.vllm_generation import VLLMGeneration

from ..._utils.ranks import gather
from ...rollouts.record import Rollouts
from ...sampling.finished_rows import dropping_finished_rows
from ..configs import shaping_setting
from ..logs.batch_metrics import Metrics
from ..loss_inputs import PROMPT_WIDTH, LossInputs
from .conditions import LossSetup, against_all, against_packing, against_skipping, kernel_of
from .flat_row import PaddedBatch, Scores, TRLForward, TRLScores
from .loss_metrics import ROLLOUT_ENTROPY, StepMetrics
from .packing import Packing
from .prefill import shared_prefill
from .randomness import RandomnessProbe
from .rebalancing import MicroBatch, rebalanced
from .skipping import Skipping
from .vllm_outputs import can_read_cheaply, reading_cheaply

Generated = TypeVar("Generated")


@dataclass
class _Step:
    """Micro-batches of one optimiser step. `moved` has those that take the place of TRL's, by their position."""

    setup: LossSetup
    metrics: StepMetrics
    moved: dict[int, MicroBatch] = field(default_factory=dict)


class Speedups:
    """Every rank must make the same calls. The ranks may differ in what is exact, and still stay in step.

    Args:
        models: Gives the policy as TRL holds it now, and then any reference model and teacher.
        teacher_lm: The teacher without its wrappers, if there is one. It may have another architecture.
        trl_forward: TRL's log-prob pass, which takes a model first.
        setup: Gives what TRL's loss would read now.
    """

    def __init__(
        self,
        *,
        args: GRPOConfig,
        accelerator: Accelerator,
        causal_lm: PreTrainedModel,
        models: Callable[[], Sequence[PreTrainedModel]],
        teacher_lm: PreTrainedModel | None,
        trl_forward: TRLForward,
        setup: Callable[[], LossSetup],
        pad_token_id: int,
        is_sharded: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._args = args
        self._accelerator = accelerator
        self._causal_lm = causal_lm
        self._models = models
        self._trl_forward = trl_forward
        self._setup = setup
        self._pad_token_id = pad_token_id
        self._warn = warn
        self._packing = Packing(accelerator=accelerator, warn=warn)
        self._skipping = Skipping(accelerator=accelerator, is_sharded=is_sharded)
        self._probe = RandomnessProbe(accelerator.device)
        self._teacher_lm = teacher_lm
        self._step: _Step | None = None
        self._changes_within_steps = False

    @property
    def route(self) -> str | None:
        """The route of attention, or None while batches are not packed."""
        return self._packing.route if self._packs(self._setup()) else None

    def forget_step(self) -> None:
        """For a run that starts again after it was interrupted within a step."""
        self._step = None

    def around_generation(
        self, generate: Callable[[], Generated], batch: Rollouts, is_plain: bool, vllm: VLLMGeneration | None
    ) -> Generated:
        """The result of `generate`, which fills in `batch`.

        Args:
            is_plain: It is transformers' `generate`.
            vllm: TRL's `VLLMGeneration`, if that generates.
        """
        if not self._is_asked_for:
            return generate()
        setup = self._current_setup()
        if self._models()[0].training and self._skips(setup):
            batch.entropy_temperature = setup.temperature
        with ExitStack() as hooks:
            if is_plain and self._may_pack(setup):
                hooks.enter_context(shared_prefill(self._causal_lm))
                hooks.enter_context(dropping_finished_rows(self._causal_lm))
            if vllm is not None and can_read_cheaply(vllm):
                hooks.enter_context(reading_cheaply(vllm))
            result = generate()
        kernel = kernel_of(self._causal_lm)
        if kernel != self._packing.checked_kernel and any(gather([self._may_pack(setup)])):
            self._packing.check(self._trl_forward, self._models(), kernel, batch.tokens)
        return result

    def annotate(self, output: dict[str, Any], batch: Rollouts) -> None:
        """Adds each rollout's entropy to TRL's batch, for the metrics of a step that skips it."""
        if self._models()[0].training and shaping_setting(self._args, "skip_zero_advantage"):
            output[ROLLOUT_ENTROPY] = output["advantages"].new_tensor(batch.entropies or [math.nan] * len(batch.rows))

    def arrange(self, micro_batches: Sequence[MicroBatch], position: int) -> MicroBatch:
        """What to train on in place of TRL's micro-batch at this position. TRL's list stays as it is, for reuse."""
        # This many micro-batches in a row always belong to one optimiser step.
        count = math.gcd(self._args.steps_per_generation, self._args.gradient_accumulation_steps)
        if position % count == 0:
            self._step = self._start_step(micro_batches, position, count) if self._is_asked_for else None
        elif self._step and self._step.moved and self._step.setup != self._setup():
            self._changes_within_steps = True
            self._warn(
                "The loss's settings changed within an optimiser step, whose rollouts were in other micro-batches than "
                "TRL's. From the next step on, they keep TRL's."
            )
        if self._step and position in self._step.moved:
            return self._step.moved.pop(position)
        return micro_batches[position]

    def forward(
        self,
        model: PreTrainedModel,
        batch: PaddedBatch,
        batch_size: int | None,
        compute_entropy: bool = False,
        extras: dict[str, Any] | None = None,
        loss: LossInputs | None = None,
    ) -> TRLScores:
        """TRL's result, in as many passes as TRL makes, so that sharded ranks stay in step."""
        extras = extras or {}
        trl_forward = partial(self._trl_forward, model)
        setup = self._setup()
        skips = loss is not None and self._skips(setup)
        packs = self._packs(setup)
        if any(value is not None and value is not False for value in extras.values()):
            if skips or packs:
                self._warn("skip_zero_advantage and share_prompts are not used for batches with images.")
            skips = packs = False
        if loss and not skips and shaping_setting(self._args, "skip_zero_advantage"):
            self._skipping.announce_pass()
        if not (skips or packs):
            return trl_forward(*batch[:3], batch_size, compute_entropy, **extras, **batch.support)

        def one_pass(batch: PaddedBatch, compute_entropy: bool = False) -> Scores:
            if packs:
                return self._packing.forward(trl_forward, model, setup.pad_to_multiple_of, batch, compute_entropy)
            return batch.through(trl_forward, compute_entropy)

        if loss and setup.has_trl_loss:
            batch = batch._replace(prompt_widths=loss.inputs.get(PROMPT_WIDTH))
        if loss and skips:
            bounds_shapes = setup.pad_to_multiple_of > 1 and not packs
            return (*self._skipping.forward(one_pass, model, loss, batch, bounds_shapes), None)
        size = batch_size or len(batch.input_ids)
        logps = []
        entropies = []
        for start in range(0, len(batch.input_ids), size):
            part_logps, part_entropies = one_pass(batch.rows(slice(start, start + size)), compute_entropy)
            logps.append(part_logps)
            if part_entropies is not None:
                entropies.append(part_entropies)
        return torch.cat(logps), torch.cat(entropies) if compute_entropy else None, None

    @contextmanager
    def correct_metrics(self, metrics: Metrics, loss: LossInputs | None) -> Iterator[None]:
        """Corrects what TRL's loss adds to `metrics` within the block."""
        before = {name: len(values) for name, values in metrics.items()}
        yield
        if loss and self._is_asked_for:
            logged = [name for name, values in metrics.items() if len(values) > before.get(name, 0)]
            step = self._step.metrics if self._step else StepMetrics([], self._accelerator, is_rebalanced=False)
            step.correct(metrics, logged, loss, self._setup().importance_sampling_level, self._args)

    def _start_step(self, micro_batches: Sequence[MicroBatch], position: int, count: int) -> _Step:
        setup = self._current_setup()
        given = micro_batches[position : position + count]
        moved = rebalanced(
            given,
            size=self._args.per_device_train_batch_size,
            is_exact=self._packs(setup) and setup.ignores_micro_batches and not self._changes_within_steps,
            skips=self._skips(setup),
            pad_token_id=self._pad_token_id,
            multiple=setup.pad_to_multiple_of,
        )
        metrics = StepMetrics(given, self._accelerator, is_rebalanced=moved is not None)
        return _Step(setup, metrics, dict(enumerate(moved or (), position)))

    def _current_setup(self) -> LossSetup:
        """The setup, once it is known whether the policy draws random numbers."""
        setup = self._setup()
        policy = self._models()[0]
        is_needed = against_all(setup, is_random=False) is None
        self._probe.update(policy, partial(self._trl_forward, policy), is_needed)
        return setup

    @property
    def _is_asked_for(self) -> bool:
        return bool(shaping_setting(self._args, "skip_zero_advantage")) or self._is_packing_asked_for

    @property
    def _is_packing_asked_for(self) -> bool:
        # A plain GRPOConfig gives None here, which means that packing is on.
        return shaping_setting(self._args, "share_prompts") is not False

    def _skips(self, setup: LossSetup) -> bool:
        is_asked_for = shaping_setting(self._args, "skip_zero_advantage")
        return is_asked_for and self._allows("skip_zero_advantage", against_skipping(setup), setup)

    def _may_pack(self, setup: LossSetup) -> bool:
        """Whether nothing is known against packing, though its check may be yet to come."""
        if not self._is_packing_asked_for:
            return False
        fault = self._packing.fault if self._packing.checked_kernel == kernel_of(self._causal_lm) else None
        if self._teacher_lm is not None and (reason := against_packing(self._teacher_lm, self._teacher_lm)):
            fault = f"in the teacher, {reason}"
        return self._allows("share_prompts", against_packing(self._models()[0], self._causal_lm) or fault, setup)

    def _packs(self, setup: LossSetup) -> bool:
        return self._may_pack(setup) and self._packing.checked_kernel == kernel_of(self._causal_lm)

    def _allows(self, name: str, reason: str | None, setup: LossSetup) -> bool:
        reason = reason or against_all(setup, self._probe.is_random)
        if reason:
            self._warn(f"{name} is not used, because {reason}.")
        return reason is None
