"""A short training run for each check. Every rank runs them, and the first rank's errors count."""

import statistics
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
_GROUPS = 4  # of a timed step, on each rank


class Error(NamedTuple):
    """A measured error, and the most that rounding explains."""

    name: str
    size: float
    limit: float
    remark: str = ""


class _Timing(NamedTuple):
    seconds: float
    memory: float
    norms: Tensor
    route: str | None


class _Probe(ShapingMethod):
    needs = ("uncertainty", "texts")

    def shape_rewards(self, groups: Groups) -> Tensor:
        self.groups = groups
        return groups.rewards


class _WatchedTrainer(ShapedGRPOTrainer):
    """Notes each rollout's advantage as it enters the loss."""

    entered: list[tuple[Any, float]]

    def compute_loss(self, model: PreTrainedModel, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        for row, advantage in enumerate(inputs["advantages"].tolist()):
            parts = (inputs[f"{p}_ids"][row][inputs[f"{p}_mask"][row].bool()] for p in ("prompt", "completion"))
            self.entered.append(([part.tolist() for part in parts], advantage))
        return super().compute_loss(model, inputs, *args, **kwargs)


@dataclass
class Trials:
    """`model` is the tiny model in float32 on the CPU, and `folder` holds its files."""

    model: PreTrainedModel
    folder: Path
    settings: dict[str, Any]
    is_half_precision: bool

    def config(self, kernel: str = "sdpa", **overrides: Any) -> Any:
        settings: dict[str, Any] = {
            "model_init_kwargs": {"attn_implementation": kernel, "dtype": "float32"},
            "num_generations": check_model.GROUP_SIZE,
            "per_device_train_batch_size": _MICRO_BATCH,
            "gradient_accumulation_steps": _ACCUMULATION,
            "max_completion_length": 24,
            "temperature": _TEMPERATURE,
            "max_steps": 1,
            "optim": "sgd",  # Adam would turn rounding in a gradient near 0 into a full step
            "learning_rate": 1.0,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        args = ShapedGRPOConfig(str(self.folder / "run"), **settings | self.settings | overrides)
        require_attributes(args, CONFIG_ATTRIBUTES)
        args._n_gpu = min(args.n_gpu, 1)  # TRL refuses one process on several GPUs
        return args

    def advantages(self, **settings: Any) -> list[Error]:
        """VANE and EARS on sampled rollouts, against the equations in plain Python and a plain pass of the model."""
        probe = _Probe()
        sampled = list[Any]()

        def reward(prompts: Any, completion_ids: Any, **kwargs: Any) -> list[float]:
            sampled.extend(zip(prompts, completion_ids, strict=True))
            return check_model.token_sum_reward(prompts, completion_ids)

        methods = [probe, VANE(embedding_model=check_model.letter_counts), EARS()]
        trainer = self._built(
            _WatchedTrainer, reward, self.config(**settings), methods=methods, answer_extractor=check_model.answer_of
        )
        trainer.entered = []
        trainer.train()
        prompts, completions = zip(*gather(sampled), strict=True)
        rollouts = [[trainer.processing_class.encode(p), list(c)] for p, c in zip(prompts, completions, strict=True)]
        plain = [reference.plain_pass(self.model, p, c, _TEMPERATURE)["uncertainty"] for p, c in rollouts]
        uncertainty = probe.groups.require("uncertainty")

        # From the trainer's uncertainty, since rounding may swap the ranks of two rollouts that nearly tie.
        expected = []
        rewards = iter(check_model.token_sum_reward(prompts, completions))
        for texts, uncertainties in zip(probe.groups.texts or (), uncertainty.tolist(), strict=True):
            answers = list(map(check_model.answer_of, texts))
            vectors = check_model.letter_counts(texts)
            expected += reference.ears(
                reference.vane([next(rewards) for _ in texts], answers, vectors), uncertainties, EARS.alpha
            )
        pairs = zip(sorted(gather(trainer.entered)), sorted(zip(rollouts, expected, strict=True)), strict=True)
        is_coarse = self.is_half_precision or trainer.use_vllm  # vLLM chooses half precision itself
        errors = [
            Error("advantage", max(abs(a[1] - b[1]) if a[0] == b[0] else torch.inf for a, b in pairs), 2e-3),
            Error(
                "entropy", (uncertainty.flatten() - torch.tensor(plain)).abs().max().item(), 0.05 if is_coarse else 1e-3
            ),
        ]
        if trainer.use_vllm:
            gap = trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"]
            errors.append(Error("vLLM's log-prob", gap, 0.1))
        return errors

    def update(self, kernel: str) -> list[Error]:
        """The step with packing and skipping, against stock TRL's on the same rollouts."""
        stock, ours = (self._step(kind, kernel) for kind in (GRPOTrainer, ShapedGRPOTrainer))
        error = ((ours - stock).norm() / stock.norm()).item()
        return [Error("relative", error, 0.05 if self.is_half_precision else 1e-3)]

    def speed(self, config: PreTrainedConfig, steps: int, longest: int) -> list[Error]:
        """Updates of a real architecture on rollouts with new lengths at each step, against stock TRL's."""
        lengths: Any = {"prompt": max(longest // 8, 2), "median": max(longest * 3 // 10, 1), "cap": longest}
        rollouts = FixedRollouts(log_normal(0, groups=_GROUPS * world_size() * steps, **lengths))
        ours, stock = (self._timed(kind, config, rollouts, steps) for kind in (ShapedGRPOTrainer, GRPOTrainer))
        remark = (
            f"{stock.seconds / ours.seconds:.2f} times as fast as stock ({ours.seconds:.2f} s a step against "
            f"{stock.seconds:.2f}), peak memory {ours.memory / 1e9:.1f} GB against {stock.memory / 1e9:.1f}, "
            f"{f'packed with {ours.route}' if ours.route else 'not packed'}"
        )
        error = ((ours.norms - stock.norms).norm() / stock.norms.norm()).item()
        return [Error("gradient norm", error, 0.05 if self.is_half_precision else 1e-3, remark)]

    def _timed(self, kind: Any, config: PreTrainedConfig, rollouts: FixedRollouts, steps: int) -> _Timing:
        sizes: Any = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": _GROUPS * GROUP_SIZE // 4}
        settings: Any = {
            "num_generations": GROUP_SIZE,
            "max_steps": steps,
            "learning_rate": 0.0,
            "model_init_kwargs": None,
        }
        args = self.config(**sizes, **settings, shuffle_dataset=False, disable_dropout=True)
        costs = StepCosts(kind.__name__, steps)
        inputs = {"processing_class": AutoTokenizer.from_pretrained(self.folder), "rollout_func": rollouts}
        trainer = kind(random_model(config, args), fixed_reward, args, rollouts.dataset(), callbacks=[costs], **inputs)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.accelerator.free_memory()
        return _Timing(
            seconds=statistics.fmean(costs.seconds[1:]),  # the first step loads kernels and checks the packing
            memory=max(gather(costs.memory[1:])),
            norms=torch.tensor([log["grad_norm"] for log in trainer.state.log_history[:steps]]),
            route=trainer._speedups.route if kind is ShapedGRPOTrainer else None,
        )

    def _step(self, kind: Any, kernel: str) -> Tensor:
        # Without clipping, which would hide a gradient of the wrong size.
        args = self.config(kernel, max_grad_norm=0)
        trainer = self._built(kind, check_model.token_sum_reward, args, rollout_func=check_model.fixed_rollouts)
        trainer.train()
        if kind is ShapedGRPOTrainer and not trainer._speedups.route:
            raise RuntimeError("Packing failed its own check, so training would fall back to TRL's slower batches.")
        after = _whole_weights(trainer)
        if rank() != 0:
            return torch.ones(1)
        return torch.cat([(after[name].cpu().float() - w).flatten() for name, w in self.model.state_dict().items()])

    def _built(self, kind: Any, reward: Any, args: GRPOConfig, **more: Any) -> Any:
        count = _MICRO_BATCH * _ACCUMULATION * world_size() // check_model.GROUP_SIZE
        trainer = kind(str(self.folder), reward, args, check_model.prompts(count), **more)
        trainer.remove_callback(PrinterCallback)
        return trainer


def _whole_weights(trainer: GRPOTrainer) -> Any:
    """On the first rank, and in float32 also where DeepSpeed computes in half precision."""
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_fp32_param

        return {name: safe_get_full_fp32_param(weight) for name, weight in trainer.model.named_parameters()}
    with saving_whole(trainer):
        return trainer.accelerator.get_state_dict(trainer.model)
