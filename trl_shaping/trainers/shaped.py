"""The plumbing between `GRPOTrainer` and shaping methods."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from .._names import InputError
from ..answers.golds import GOLD_COLUMNS
from ..answers.identity import AnswerExtractor, answer_reader
from ..answers.transcript import decode_completions
from ..functional import has_signal
from ..methods import Groups, ShapingMethod
from ..methods.gathering import LocalRollouts, gather_groups, own_rows, weighted_rewards
from ..methods.stack import MethodStack, log_answer_spread, log_reward_shaping, run_hook
from ..rewards.inputs import EXACT_TEXT, ExactText, find_golds
from ..rewards.verifiable import answer_kind
from .checks import check_parallelism, check_shaping_settings, check_token_settings, warn_of_unused_settings
from .contract import ATTRIBUTES, UnsupportedTRLError, require_attributes, require_methods
from .resuming import ResumesExactly
from .rollout_logging import LogsRollouts
from .rollouts import Batch
from .sharing import SharesPrompts
from .signals import ReadsSignals
from .skipping import SkipsZeroAdvantage
from .streams import ReadsOneStream
from .token_hook import ShapesTokens


class ShapedGRPOTrainer(
    ReadsSignals, ShapesTokens, SkipsZeroAdvantage, SharesPrompts, ReadsOneStream, LogsRollouts, ResumesExactly
):
    """`GRPOTrainer` with hooks that shape the rewards and compute the advantages of whole groups.

    With no method and no overridden hook, it makes `GRPOTrainer`'s update.

    Args:
        methods: `ShapingMethod` objects. They shape the rewards in order, and one may then compute the advantages.
        answer_extractor: A function from a completion's text to its answer, or to None. It overrides the config's.

    The other arguments are `GRPOTrainer`'s, and `args` may be a plain `GRPOConfig`.
    """

    _tag_names: ClassVar[list[str]] = [*GRPOTrainer._tag_names, "trl-shaping"]

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        *trl_args: Any,
        methods: Sequence[ShapingMethod] | None = None,
        answer_extractor: str | AnswerExtractor | None = None,
        **trl_kwargs: Any,
    ) -> None:
        require_methods()
        if not isinstance(methods, Sequence | None) or isinstance(methods, str):
            raise InputError(f"methods must be a list of ShapingMethod objects, but got {methods!r}.")
        self._stack = MethodStack([*self._own_methods(args), *(methods or ())])
        functions = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]
        extractor = answer_extractor or getattr(args, "answer_extractor", "auto")
        self._read_answer = answer_reader(answer_kind(functions) if extractor == "auto" else extractor)
        if args is not None:  # before a model loads; TRL's defaults suit every method
            self._check_settings(args, functions)

        super().__init__(model, reward_funcs, args, *trl_args, **trl_kwargs)

        require_attributes(self, ATTRIBUTES)
        if args is None:
            self._check_settings(self.args, functions)
        if self.methods or self._has_own_hook:
            check_parallelism(self.accelerator)
        self._prepare_signals()
        self._prepare_skipping()
        self._prepare_sharing()

    @property
    def methods(self) -> tuple[ShapingMethod, ...]:
        return tuple(self._stack.methods)

    def shape_rewards(self, groups: Groups) -> Tensor:
        """The rewards that take the place of `groups.rewards`, from running the methods in order."""
        return self._stack.shape_rewards(groups)

    def compute_advantages(self, groups: Groups) -> Tensor:
        """The advantages of the shaped rewards, from the method that computes them, or else GRPO's."""
        return self._stack.compute_advantages(groups)

    def _own_methods(self, args: GRPOConfig | None) -> list[ShapingMethod]:
        return []

    def _overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(ShapedGRPOTrainer, hook)

    @property
    def _has_own_hook(self) -> bool:
        return self._overrides("shape_rewards") or self._overrides("compute_advantages")

    def _needs(self) -> frozenset[str]:
        logged = {"uncertainty"} if self._logs_this_batch and self._setting("log_uncertainty") else set()
        if self._has_own_hook:  # which may read a signal at any step
            return self._stack.needs | logged
        return self._stack.needs_at(self.state.global_step, self._total_steps) | logged

    def _check_settings(self, args: GRPOConfig, reward_funcs: Sequence[Any]) -> None:
        warn_of_unused_settings(args, self.methods)
        if self.methods or self._has_own_hook:
            check_shaping_settings(args, self.methods, reward_funcs)
        if self._stack.token_method is not None:
            check_token_settings(args, self._stack.token_method)

    # From inside this, TRL calls `_generate` and then `_calculate_rewards`.

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        mode = "train" if self.model.training else "eval"
        output: dict[str, Any] = super()._generate_and_score_completions(inputs)
        batch, self._batch = self._batch, None
        if batch is None or batch.rewards is None:
            raise UnsupportedTRLError("it made a batch without calling _generate and _calculate_rewards")
        groups = unshaped = self._gather(batch, mode, has_images="num_images" in output)

        if self.methods or self._has_own_hook:
            shaped = run_hook(self, "shape_rewards", groups)
            if self._stack.reward_shapers or self._overrides("shape_rewards"):
                log_reward_shaping(groups, shaped)
            groups = replace(groups, rewards=shaped)
            advantages = run_hook(self, "compute_advantages", groups)
            output["advantages"] = own_rows(advantages, len(batch.rollouts)).to(output["advantages"])
            self._correct_trl_logs(groups, advantages, mode)
        else:
            advantages = self.accelerator.gather(output["advantages"]).cpu().view_as(groups.rewards)

        log_answer_spread(groups, advantages)
        for name, value in groups.metrics.items():
            self._metrics[mode][name].append(value)
        largest = self._metrics[mode]["shaping/max_advantage"]
        largest[:] = [max([*largest, advantages.abs().max().item()])]  # one entry, since TRL logs the list's mean
        if self._logs_this_batch:
            is_ours = not self._has_own_hook and self.multi_objective_aggregation == "sum_then_normalize"
            self._log_rollouts(batch, unshaped, groups.rewards, advantages, is_replayable=is_ours)
        self._finish_old_policy_pass(output)
        self._keep_for_regrouping(output)
        return output

    def _calculate_rewards(
        self, inputs: list[dict[str, Any]], prompts: list[Any], completions: list[Any], completion_ids_list: list[Any]
    ) -> Tensor:
        batch = self._batch
        if batch is None:
            raise UnsupportedTRLError("it scored a batch without calling _generate")
        batch.prompts = [row.get("prompt") for row in inputs]
        batch.texts = decode_completions(
            self._tokenizer,
            [rollout.prompt for rollout in batch.rollouts],
            [rollout.generated_ids for rollout in batch.rollouts],
            end_ids=self.eos_token_ids,
        )
        batch.golds = find_golds({name: [row.get(name) for row in inputs] for name in GOLD_COLUMNS}, len(inputs))
        inputs = [
            {**row, EXACT_TEXT: ExactText(text, completion)}
            for row, text, completion in zip(inputs, batch.texts, completions, strict=True)
        ]
        per_function: Tensor = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        batch.per_function = per_function.cpu()
        batch.rewards = weighted_rewards(batch.per_function, self.reward_weights.cpu(), self.reward_func_names)
        return per_function

    def _gather(self, batch: Batch, mode: str, has_images: bool) -> Groups:
        assert batch.rewards is not None
        rewards = batch.rewards.view(-1, self.num_generations if mode == "train" else self.num_generations_eval)
        batch.wanted = self._stack.groups_to_shape(rewards) | self._has_own_hook
        policy = self._policy_pass(has_images)
        local = LocalRollouts(
            prompts=batch.prompts,
            texts=batch.texts,
            golds=batch.golds,
            embed=partial(self._embed, batch, policy),
            lengths=[sum(rollout.generated) for rollout in batch.rollouts],
            uncertainty=self._uncertainty(batch, policy),
            fingerprints=[hash(rollout) for rollout in batch.rollouts],
        )
        return gather_groups(
            rewards,
            local,
            needs=batch.needs,
            wanted=batch.wanted,
            read_answer=self._read_answer,
            step=self.state.global_step,
            total_steps=self._total_steps,
            scale_rewards=self.scale_rewards,
        )

    def _correct_trl_logs(self, groups: Groups, advantages: Tensor, mode: str) -> None:
        """TRL has already logged the advantages that it would have trained on."""
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), advantages.numel())):
            logged.pop()
        logged.extend(advantages.flatten().tolist())
        pools = groups.rewards.reshape(1, -1) if self.scale_rewards == "batch" else groups.rewards
        self._metrics[mode]["frac_reward_zero_std"][-1] = (~has_signal(pools)).to(torch.float32).mean().item()
