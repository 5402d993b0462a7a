"""A short training run for each check. Every rank runs them, and the first rank's errors count."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from ..._utils.ranks import gather, rank, world_size
from ...methods import EARS, VANE, Groups, ShapingMethod
from ...runs.checkpoints import saving_whole
from ...trainers import ShapedGRPOConfig, ShapedGRPOTrainer
from ...trainers.contract import CONFIG_ATTRIBUTES, require_attributes
from . import check_model, reference
from .fixed_rollouts import GROUP_SIZE, FixedRollouts, fixed_reward, log_normal
from .speed import StepCosts, random_model

_MICRO_BATCH = 3
_ACCUMULATION = 4
_TEMPERATURE = 0.8
# A timed step has this many groups on each rank.
_GROUPS = 4


class Error(NamedTuple):
    """A measured error, and the most that rounding explains."""

    name: str
    size: float
    limit: float
    remark: str = ""


class _Rollout(NamedTuple):
    prompt_ids: list[int]
    completion_ids: list[int]


class _Timing(NamedTuple):
    seconds: float
    memory: float
    norms: Tensor
    route: str | None


class _Probe(ShapingMethod):
    """Keeps the groups that the trainer gives to its methods, and changes nothing."""

    needs = ("uncertainty", "texts")

    def shape_rewards(self, groups: Groups) -> Tensor:
        self.groups = groups
        return groups.rewards


class _WatchedTrainer(ShapedGRPOTrainer):
    """Notes each rollout's advantage as it enters the loss."""

    entered: list[tuple[_Rollout, float]]

    def compute_loss(
        self, model: PreTrainedModel, inputs: dict[str, Tensor], *args: object, **kwargs: object
    ) -> Tensor:
        for row, advantage in enumerate(inputs["advantages"].tolist()):
            prompt_ids = inputs["prompt_ids"][row][inputs["prompt_mask"][row].bool()]
            completion_ids = inputs["completion_ids"][row][inputs["completion_mask"][row].bool()]
            self.entered.append((_Rollout(prompt_ids.tolist(), completion_ids.tolist()), advantage))
        return super().compute_loss(model, inputs, *args, **kwargs)


@dataclass
class Trials:
    """`model` is the tiny model in float32 on the CPU, and `folder` holds its files."""

    model: PreTrainedModel
    folder: Path
    settings: dict[str, Any]
    is_half_precision: bool

    def config(self, kernel: str = "sdpa", **overrides: Any) -> ShapedGRPOConfig:
        settings: dict[str, Any] = {
            "model_init_kwargs": {"attn_implementation": kernel, "dtype": "float32"},
            "num_generations": check_model.GROUP_SIZE,
            "per_device_train_batch_size": _MICRO_BATCH,
            "gradient_accumulation_steps": _ACCUMULATION,
            "max_completion_length": 24,
            "temperature": _TEMPERATURE,
            "max_steps": 1,
            # Adam would turn rounding in a gradient near 0 into a full step.
            "optim": "sgd",
            "learning_rate": 1.0,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        args = ShapedGRPOConfig(str(self.folder / "run"), **settings | self.settings | overrides)
        require_attributes(args, CONFIG_ATTRIBUTES)
        # TRL refuses one process on several GPUs.
        args._n_gpu = min(args.n_gpu, 1)
        return args

    def advantages(self, **settings: Any) -> list[Error]:
        """VANE and EARS on sampled rollouts, against the equations in plain Python and a plain pass of the model."""
        probe = _Probe()
        sampled: list[tuple[str, list[int]]] = []

        def reward(prompts: list[str], completion_ids: list[list[int]], **kwargs: object) -> list[float]:
            sampled.extend(zip(prompts, completion_ids, strict=True))
            return check_model.token_sum_reward(prompts, completion_ids)

        methods = [probe, VANE(embedding_model=check_model.letter_counts), EARS()]
        trainer = self._build_trainer(
            _WatchedTrainer, reward, self.config(**settings), methods=methods, answer_extractor=check_model.answer_of
        )
        trainer.entered = []
        trainer.train()
        prompts, completions = zip(*gather(sampled), strict=True)
        rollouts = []
        plain_uncertainty = []
        for prompt, completion_ids in zip(prompts, completions, strict=True):
            rollout = _Rollout(trainer.processing_class.encode(prompt), list(completion_ids))
            rollouts.append(rollout)
            plain_uncertainty.append(reference.plain_pass(self.model, *rollout, _TEMPERATURE)["uncertainty"])

        expected = _expected_advantages(probe.groups, check_model.token_sum_reward(prompts, completions))
        advantage_error = _largest_difference(gather(trainer.entered), list(zip(rollouts, expected, strict=True)))
        uncertainty = probe.groups.require("uncertainty").flatten()
        entropy_error = (uncertainty - torch.tensor(plain_uncertainty)).abs().max().item()
        # vLLM chooses half precision itself.
        is_coarse = self.is_half_precision or trainer.use_vllm
        errors = [
            Error("advantage", advantage_error, 2e-3),
            Error("entropy", entropy_error, 0.05 if is_coarse else 1e-3),
        ]
        if trainer.use_vllm:
            gap = trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"]
            errors.append(Error("vLLM's log-prob", gap, 0.1))
        return errors

    def update(self, kernel: str) -> list[Error]:
        """The step with packing and skipping, against stock TRL's on the same rollouts."""
        stock = self._step(GRPOTrainer, kernel)
        ours = self._step(ShapedGRPOTrainer, kernel)
        error = ((ours - stock).norm() / stock.norm()).item()
        return [Error("relative", error, 0.05 if self.is_half_precision else 1e-3)]

    def speed(self, config: PreTrainedConfig, steps: int, longest: int) -> list[Error]:
        """Updates of a real architecture on rollouts with new lengths at each step, against stock TRL's."""
        groups = log_normal(
            0,
            groups=_GROUPS * world_size() * steps,
            prompt=max(longest // 8, 2),
            median=max(longest * 3 // 10, 1),
            cap=longest,
        )
        rollouts = FixedRollouts(groups)
        ours = self._timed(ShapedGRPOTrainer, config, rollouts, steps)
        stock = self._timed(GRPOTrainer, config, rollouts, steps)
        packing = f"packed with {ours.route}" if ours.route else "not packed"
        remark = (
            f"{stock.seconds / ours.seconds:.2f} times as fast as stock ({ours.seconds:.2f} s a step against "
            f"{stock.seconds:.2f}), peak memory {ours.memory / 1e9:.1f} GB against {stock.memory / 1e9:.1f}, {packing}"
        )
        error = ((ours.norms - stock.norms).norm() / stock.norms.norm()).item()
        return [Error("gradient norm", error, 0.05 if self.is_half_precision else 1e-3, remark)]

    def _timed(self, kind: type[GRPOTrainer], config: PreTrainedConfig, rollouts: FixedRollouts, steps: int) -> _Timing:
        args = self.config(
            per_device_train_batch_size=4,
            gradient_accumulation_steps=_GROUPS * GROUP_SIZE // 4,
            num_generations=GROUP_SIZE,
            max_steps=steps,
            # The weights stay as they are, so that the two trainers' gradients can be compared at every step.
            learning_rate=0.0,
            model_init_kwargs=None,
            shuffle_dataset=False,
            disable_dropout=True,
        )
        costs = StepCosts(kind.__name__, steps)
        inputs = {"processing_class": AutoTokenizer.from_pretrained(self.folder), "rollout_func": rollouts}
        trainer = kind(random_model(config, args), fixed_reward, args, rollouts.dataset(), callbacks=[costs], **inputs)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.accelerator.free_memory()
        return _Timing(
            # The first step is left out, because it loads kernels and checks the packing.
            seconds=statistics.fmean(costs.seconds[1:]),
            memory=max(gather(costs.memory[1:])),
            norms=torch.tensor([log["grad_norm"] for log in trainer.state.log_history[:steps]]),
            route=trainer._speedups.route if kind is ShapedGRPOTrainer else None,
        )

    def _step(self, kind: type[GRPOTrainer], kernel: str) -> Tensor:
        """What one update adds to the weights, as one vector. Only the first rank has it."""
        # Clipping is off, because it would hide a gradient of the wrong size.
        args = self.config(kernel, max_grad_norm=0)
        trainer = self._build_trainer(kind, check_model.token_sum_reward, args, rollout_func=check_model.fixed_rollouts)
        trainer.train()
        if kind is ShapedGRPOTrainer and not trainer._speedups.route:
            raise RuntimeError("Packing failed its own check, so training would fall back to TRL's slower batches.")
        after = _whole_weights(trainer)
        if rank() != 0:
            return torch.ones(1)
        changes = []
        for name, before in self.model.state_dict().items():
            changes.append((after[name].cpu().float() - before).flatten())
        return torch.cat(changes)

    def _build_trainer(
        self, kind: type[GRPOTrainer], reward: Callable[..., list[float]], args: GRPOConfig, **more: object
    ) -> GRPOTrainer:
        count = _MICRO_BATCH * _ACCUMULATION * world_size() // check_model.GROUP_SIZE
        trainer = kind(str(self.folder), reward, args, check_model.prompts(count), **more)
        trainer.remove_callback(PrinterCallback)
        return trainer


def _expected_advantages(groups: Groups, rewards: list[float]) -> list[float]:
    """VANE and then EARS, by the equations in plain Python."""
    # The uncertainty is the trainer's own, since rounding may swap the ranks of two rollouts that nearly tie.
    uncertainty = groups.require("uncertainty").tolist()
    expected = []
    for index, texts in enumerate(groups.texts or ()):
        group_rewards = rewards[index * len(texts) : (index + 1) * len(texts)]
        answers = [check_model.answer_of(text) for text in texts]
        shaped = reference.vane(group_rewards, answers, check_model.letter_counts(texts))
        expected.extend(reference.ears(shaped, uncertainty[index], EARS.alpha))
    return expected


def _largest_difference(found: list[tuple[_Rollout, float]], expected: list[tuple[_Rollout, float]]) -> float:
    """The largest error of an advantage. It is infinite if the loss saw a rollout that was not sampled."""
    differences = []
    # TRL shuffles the rollouts before the loss, so both sides are sorted by their tokens.
    for (rollout, advantage), (expected_rollout, wanted) in zip(sorted(found), sorted(expected), strict=True):
        if rollout != expected_rollout:
            return torch.inf
        differences.append(abs(advantage - wanted))
    return max(differences)


def _whole_weights(trainer: GRPOTrainer) -> dict[str, Tensor]:
    """The weights on the first rank. They are in float32 also where DeepSpeed computes in half precision."""
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_fp32_param

        return {name: safe_get_full_fp32_param(weight) for name, weight in trainer.model.named_parameters()}
    with saving_whole(trainer):
        weights: dict[str, Tensor] = trainer.accelerator.get_state_dict(trainer.model)
    return weights
