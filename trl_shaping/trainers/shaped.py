"""`ShapedGRPOTrainer`. Its overrides stand in the order in which a rollout meets them: see docs/architecture.md."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel
from transformers.trainer_utils import has_length
from trl import GRPOConfig, GRPOTrainer

from .._utils.devices import on_host
from .._utils.errors import errors_without_secrets
from .._utils.patching import patched
from .._utils.ranks import WarnOnce
from ..answers.identity import AnswerExtractor
from ..answers.transcript import Text
from ..methods import Groups, ShapingMethod
from ..methods.engine.consensus import broadcast_shaped
from ..methods.engine.entries import MethodEntry
from ..methods.engine.hooks import run_hook
from ..methods.engine.pipeline import shape
from ..methods.engine.stack import adjusted_settings
from ..methods.registry import MethodChoice
from ..rewards.calling import log_group_rewards
from ..rewards.entries import RewardEntry, logged_names
from ..rewards.stock_trainer import group_size_of
from ..rewards.turn_rewards import counting_turns
from ..rollouts.gather import gather_groups
from ..rollouts.record import Rollouts, Sampled
from ..rollouts.scoring import Scoring
from ..runs.resumable import ResumableTrainer
from .checkpoints.reference_model import load_reference, save_reference
from .checkpoints.resuming import ResumePoint, save_shaping_state, save_unlogged
from .checks.pairing import require_own_config
from .checks.scoring import checked_scoring, judges_by_correctness
from .checks.settings import check_model_settings, check_parallelism, check_settings, check_sources, listed_sources
from .checks.source_watch import SourceWatch
from .configs import shaping_setting
from .contract import (
    ATTRIBUTES,
    LOOP_ATTRIBUTES,
    UnsupportedTRLError,
    is_customised,
    require_attributes,
    require_methods,
)
from .dynamic_sampling.prompt_feed import PromptFeed, Rows
from .dynamic_sampling.sampler import DynamicSampler
from .logs.batch_metrics import TokenMetrics, add_batch_metrics, correct_trl_metrics
from .logs.extra_columns import ExtraColumns
from .logs.live_diagnosis import own_diagnosis
from .logs.rollout_logging import RolloutLogger
from .loss_inputs import (
    TEACHER_LOGPS,
    LossInputs,
    loss_mask,
    loss_scale,
    trim_like_trl,
    with_rollout_values,
    with_shaping,
)
from .plan import log_weights, plan_shaping, weights_of
from .reward_calls import TRLRewards
from .signals.collector import Generation, SignalCollector, generation_obstacle
from .signals.policy_pass import PolicyPass, opened_policy
from .signals.vllm_entropy import VLLMEntropy, samples_from_policy
from .speedups.conditions import LossSetup
from .speedups.flat_row import PaddedBatch, TRLScores
from .speedups.rebalancing import MicroBatch
from .speedups.speedups import Speedups
from .streams import one_stream
from .teachers.scoring import Teacher, load_teacher, teacher_logps

logger = logging.getLogger(__name__)


class ShapedGRPOTrainer(ResumableTrainer, GRPOTrainer):
    """TRL's `GRPOTrainer`, with methods that shape the rewards and the advantages of whole groups.

    With no method and no overridden hook, it makes `GRPOTrainer`'s update.

    Args:
        model: The policy, or its name, as for `GRPOTrainer`.
        reward_funcs: One or more reward functions, as for `GRPOTrainer`, or mappings as in a config.
        args: A `ShapedGRPOConfig`, or a plain `GRPOConfig`.
        *trl_args: The other arguments of `GRPOTrainer`, from `train_dataset` on.
        methods: `ShapingMethod` objects, or anything else that `build_method` takes. They shape the rewards in order,
            one may then compute the advantages, and any may then shape those.
        answer_extractor: A function from a completion's text to its answer, or to None. It overrides the config's.
        **trl_kwargs: The other arguments of `GRPOTrainer`, by name.

    Examples:
        >>> ShapedGRPOTrainer(model, reward_funcs, args, train_dataset, methods=["maxrl", "repeat_penalty"]).train()
    """

    _tag_names: ClassVar[list[str]] = [*GRPOTrainer._tag_names, "trl-shaping"]
    _preset_methods: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: object = None,
        args: GRPOConfig | None = None,
        *trl_args: object,
        methods: Sequence[MethodChoice] | None = None,
        answer_extractor: str | AnswerExtractor | None = None,
        **trl_kwargs: object,
    ) -> None:
        require_methods()
        require_own_config(self, args)
        self._plan = plan_shaping(args, methods, reward_funcs, answer_extractor, self._preset_methods)
        self._stack = self._plan.stack
        args = adjusted_settings(self._plan.methods, args)
        self._samples_dynamically = bool(shaping_setting(args, "dynamic_sampling"))
        # The settings are checked before a model loads, unless TRL has yet to make the config.
        if args is not None:
            check_settings(args, self._plan, self._shapes)
        teacher = self._stack.teacher
        # A policy that teaches itself does so with the weights that it has at the start.
        if teacher is model:
            teacher = copy.deepcopy(model)

        with errors_without_secrets(getattr(args, "vllm_server_base_url", None)):
            super().__init__(model, self._plan.functions or None, args, *trl_args, **trl_kwargs)

        require_attributes(self, ATTRIBUTES)
        if args is None:
            check_settings(self.args, self._plan, self._shapes)
        check_sources(self.args, self._plan.methods, self._plan.rewards, self.train_dataset)
        if self._shapes:
            check_parallelism(self.accelerator)
        self.reward_func_names: list[str] = logged_names(self._plan.rewards, self.reward_func_names)
        for place, weight in enumerate(self._plan.weights or ()):
            self.reward_weights[place] = weight
        self._checked_scoring = checked_scoring(self.args, self._stack, self._rewards)
        if self._stack.token_method and not self._stack.token_method.method.clips_ratio:
            self.epsilon_low = self.epsilon_high = math.inf
        # These are the methods' states at the first call of `train`, to which each later call returns.
        self._first_method_states: dict[str, Any] | None = None
        self._extra_columns = ExtraColumns()
        # This is set only while TRL generates and scores.
        self._batch: Rollouts | None = None
        # This is set only while TRL computes a loss.
        self._loss: LossInputs | None = None
        self._token_metrics = TokenMetrics()
        self._resume_point = ResumePoint()
        # With dynamic sampling, this is set when training starts.
        self._dynamic_sampler: DynamicSampler | None = None
        self._build_collaborators(teacher)
        check_model_settings(self.args, self._stack, self._causal_lm.config, self.aux_loss_enabled)

    def _build_collaborators(self, teacher: str | PreTrainedModel | None) -> None:
        self._warn = WarnOnce(logger)
        self._watch_sources = SourceWatch(self._stack, self._rewards, self._warn)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        # A PeftModel generates through its base model, so a hook on the PeftModel would never fire.
        self._causal_lm = model.get_base_model() if is_peft_model(model) else model
        self._teacher: Teacher | None = None
        if teacher is not None:
            self._teacher = load_teacher(
                teacher,
                self._stack.teacher_model,
                policy=self._causal_lm,
                tokenizer=self._tokenizer,
                end_ids=self.eos_token_ids,
                args=self.args,
                accelerator=self.accelerator,
            )
        is_logged = shaping_setting(self.args, "log_rollouts") and shaping_setting(self.args, "log_uncertainty")
        top_k = self._stack.top_k or (shaping_setting(self.args, "ears_top_k") if is_logged else None)
        kwargs = self.args.generation_kwargs or {}
        self._signals = SignalCollector(
            causal_lm=self._causal_lm,
            tokenizer=self._tokenizer,
            device=self.accelerator.device,
            top_k=top_k,
            embedder=self._stack.load_embedder(self.accelerator.device),
            vllm_entropy=VLLMEntropy(self.vllm_generation, kwargs, top_k) if self.use_vllm and top_k else None,
            warn=self._warn,
        )
        self._speedups = Speedups(
            args=self.args,
            accelerator=self.accelerator,
            causal_lm=self._causal_lm,
            models=lambda: [
                m for m in (self.model, self.ref_model, self._teacher and self._teacher.model) if m is not None
            ],
            teacher_lm=self._teacher and self._teacher.causal_lm,
            trl_forward=lambda *args, **kwargs: self._trl_forward(*args, **kwargs),
            setup=lambda: LossSetup.of(self, has_token_method=self._stack.token_method is not None),
            pad_token_id=self._tokenizer.pad_token_id,
            is_sharded=self.is_deepspeed_enabled or self.is_fsdp_enabled,
            warn=self._warn,
        )
        self._rollout_log = RolloutLogger(self.args, self._stack, top_k)
        self.add_callback(self._rollout_log)
        for callback in own_diagnosis(self.args, self._checked_scoring, self.callback_handler.callbacks):
            self.add_callback(callback)

    @property
    def methods(self) -> tuple[ShapingMethod, ...]:
        return self._stack.methods

    def shape_rewards(self, groups: Groups) -> Tensor:
        """The rewards that take the place of `groups.rewards`, from running the methods in order."""
        return self._stack.shape_rewards(groups)

    def compute_advantages(self, groups: Groups) -> Tensor:
        """The advantages of the shaped rewards, from the method that computes them, or else GRPO's."""
        return self._stack.compute_advantages(groups)

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        """The advantages that are trained on, from running the methods in order."""
        return self._stack.shape_advantages(groups, advantages)

    # Starting or resuming

    def _start_from(self, checkpoint: Path | None) -> None:
        self._watch_sources.require_signal(listed_sources(self.args, self.train_dataset) or ())
        self._forget_last_run()
        if checkpoint and self.args.sync_ref_model:
            load_reference(self.ref_model, checkpoint)
        start = ResumePoint.read(checkpoint) if checkpoint else ResumePoint()
        start.restore(self._stack)
        # The prompt feed's sampler must count from the first epoch, so the resume point is set afterwards.
        self._resume_point = ResumePoint()
        self._dynamic_sampler = self._build_dynamic_sampler(start) if self._samples_dynamically else None
        self._resume_point = start
        self._rollout_log.resumed_from = checkpoint
        self._record.details = self._plan.details(self._rewards, self._checked_scoring.correctness)
        if self.tools:
            self._record.details["tools"] = [tool.__name__ for tool in self.tools]

    def _forget_last_run(self) -> None:
        """`train` may be called again, also after Ctrl-C within a step. No batch or method's state carries over."""
        self._buffered_inputs: list[MicroBatch] | None = None
        self._step = 0
        for pending in (self._metrics["train"], self._pending_metrics, self._pending_extra_logs):
            pending.clear()
        self._token_metrics = TokenMetrics()
        self._speedups.forget_step()
        if self._first_method_states is None:
            self._first_method_states = copy.deepcopy(self._stack.state_dict())
        else:
            self._stack.load_state_dict(copy.deepcopy(self._first_method_states))

    def _build_dynamic_sampler(self, start: ResumePoint) -> DynamicSampler:
        if is_customised(self, "get_train_dataloader") or is_customised(self, "_generate_and_score_completions"):
            self._warn("dynamic_sampling draws from train_dataset itself, so a subclass cannot change its prompts.")
        return DynamicSampler(
            feed=PromptFeed(self.train_dataset, self._get_train_sampler, self.args, start.feed_position(self.args)),
            max_rounds=shaping_setting(self.args, "dynamic_sampling_rounds"),
            stack=self._stack,
            by_correctness=judges_by_correctness(self.args, self._scoring),
            pad_token_id=self._tokenizer.pad_token_id,
            warn=self._warn,
        )

    def _get_train_sampler(self, dataset: Dataset | None = None) -> Sampler[int]:
        sampler = super()._get_train_sampler(dataset)
        # TRL's sampler draws each epoch's order from one generator, so a resumed run would repeat the first epoch's.
        for _ in range(int(self._resume_point.epochs)):
            next(iter(sampler), None)
        return sampler

    def _get_dataloader(self, dataset: Dataset | IterableDataset, *args: object, **kwargs: object) -> DataLoader[Any]:
        return super()._get_dataloader(one_stream(dataset, self.accelerator.num_processes), *args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        require_attributes(self, LOOP_ATTRIBUTES)
        if not (has_length(kwargs["train_dataloader"]) or self.args.ignore_data_skip):
            kwargs |= self._resume_point.place_in_stream(self.args.gradient_accumulation_steps)
            if kwargs["epoch"] < kwargs["epochs_trained"]:
                return
        unlogged = self._resume_point.unlogged
        self._resume_point.unlogged = None
        # The next log averages over every step since the last log, including those before the checkpoint.
        if unlogged:
            self._tr_loss += unlogged["loss"]
            self._globalstep_last_logged = unlogged["last_logged"]
            self._metrics["train"].clear()
            self._metrics["train"].update(unlogged["metrics"])
        super()._run_epoch(*args, **kwargs)

    # Generating, scoring and shaping a batch

    def _generate_and_score_completions(self, inputs: Rows) -> dict[str, Any]:
        args = self.args
        steps_a_batch = math.ceil(args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps)
        is_logged = self.model.training and self._rollout_log.is_due(self.state.global_step, steps_a_batch)
        sample = partial(self._sample_round, is_logged=is_logged)
        if self._dynamic_sampler and self.model.training:
            sampled = self._dynamic_sampler.fill(sample)
        else:
            sampled = Sampled.of(sample(inputs))
        output = sampled.output
        groups = sampled.groups

        if self._shapes:
            # A subclass's hooks are held to the same rules as a method's.
            call = partial(run_hook, MethodEntry(cast(ShapingMethod, self))) if self._overrides_hook else None
            shaped = shape(self._stack, groups, call)
            shaped = broadcast_shaped(self._stack, groups, shaped)
            output = with_shaping(output, shaped)
        else:
            advantages = self.accelerator.gather(output["advantages"]).cpu().view_as(groups.rewards)
            shaped = shape(self._stack, groups, unshaped=advantages)

        metrics = self._metrics["train" if self.model.training else "eval"]
        add_batch_metrics(metrics, groups)
        if self._shapes:
            correct_trl_metrics(metrics, self._logs["advantages"], sampled, shaped)
        if is_logged:
            self._rollout_log.add(
                sampled, shaped, self._scoring, is_replayable=not self._overrides_hook, is_async=False
            )
            self._rollout_log.flush()
        return self._for_token_method(output, groups) if self._shapes_tokens else output

    def _for_token_method(self, output: dict[str, Any], groups: Groups) -> dict[str, Any]:
        if self._teacher:
            output[TEACHER_LOGPS] = teacher_logps(self._teacher, output, self._score, self.model, self.eos_token_ids)
        assert self._stack.token_method is not None
        return with_rollout_values(output, groups, self._stack.token_method)

    def _score(self, model: Module, rows: PaddedBatch) -> Tensor:
        return self._speedups.forward(model, rows, self.args.per_device_train_batch_size)[0]

    def _sample_round(self, inputs: Rows, is_logged: bool) -> Rollouts:
        logs_signals = is_logged and shaping_setting(self.args, "log_uncertainty")
        has_turns = bool(self.tools or self.rollout_func or self.environment_factories)
        column = shaping_setting(self.args, "source_column")
        needs = self._signals_needed({"uncertainty": logs_signals, "turns": is_logged and has_turns, "lengths": column})
        batch = Rollouts(
            group_size=group_size_of(self),
            needs=needs,
            # The rows may be sent to other ranks.
            rows=[on_host(dict(row)) for row in inputs],
            source_column=column,
            logs_signals=logs_signals,
        )
        self._batch = batch
        # TRL calls `_generate` and then `_calculate_rewards`, which fill in the batch.
        try:
            batch.output = super()._generate_and_score_completions(inputs)
        finally:
            self._batch = None
        self._speedups.annotate(batch.output, batch)
        self._gather_groups(batch)
        return batch

    def _generate(self, prompts: list[Text]) -> Any:
        generate = partial(super()._generate, prompts)
        batch = self._batch
        # This is the user's own call, perhaps from a reward function, and no part of the batch.
        if batch is None or batch.texts:
            return generate()
        is_plain = not (self.use_vllm or self.use_transformers_continuous_batching or self.rollout_func)
        recorded = partial(self._signals.during, generate, batch, self._generation)
        # A rollout_func may call vLLM itself, and expect TRL's whole result.
        vllm = self.vllm_generation if self.use_vllm and not self.rollout_func else None
        return self._speedups.around_generation(recorded, batch, is_plain, vllm)

    def _tool_call_loop(self, *args: object, **kwargs: object) -> Any:
        with counting_turns(self._generate_single_turn) as counted, patched(self, _generate_single_turn=counted):
            return super()._tool_call_loop(*args, **kwargs)

    def _calculate_rewards(
        self, inputs: Rows, prompts: list[Text], completions: list[Text], completion_ids_list: list[list[int]]
    ) -> Tensor:
        batch = self._batch
        if batch is None or not batch.tokens:
            raise UnsupportedTRLError("it scored a batch without calling _generate")
        # An environment's `reset` may have added to the prompts. Otherwise the rows' own have no images inside.
        rows = inputs
        if self.environment_factories:
            rows = [row | {"prompt": prompt} for row, prompt in zip(inputs, prompts, strict=True)]
        batch.decode(rows, completions, self._tokenizer, self.eos_token_ids, self.max_completion_length or math.inf)
        for place, entry in enumerate(self._plan.rewards):
            if entry.schedule:
                self.reward_weights[place] = entry.schedule.at(self.state.global_step, self._total_steps)
        rewards = TRLRewards(
            batch, self._rewards, self._plan.gates, self.reward_processing_classes, self.is_deepspeed_enabled
        )
        with patched(self, **rewards.attributes(getattr(self, "async_loop", None))):
            scores = rewards.in_given_order(
                super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
            )
        self._extra_columns.log(rewards.calls.extra_columns, len(inputs), self._logs, self._log_completion_extra)
        batch.scores = scores.cpu()
        return scores

    def _gather_groups(self, batch: Rollouts) -> None:
        if batch.scores is None:
            raise UnsupportedTRLError("it made a batch without calling _calculate_rewards")
        args = self.args
        is_training = self.model.training
        batch.loss_lengths = loss_mask(batch.output).sum(1).tolist()
        policy = PolicyPass(
            open_model=partial(opened_policy, self.model_wrapped, self.accelerator, self._dist, args),
            model=self.model,
            token_logps=partial(self._trl_forward, self.model),
            has_images="num_images" in batch.output,
            device=self.accelerator.device,
            batch_size=args.per_device_train_batch_size if is_training else args.per_device_eval_batch_size,
            pad_token_id=self._tokenizer.pad_token_id,
        )
        self._signals.complete(batch, self._generation, policy)
        # A subclass's hook cannot say which groups and answers it needs.
        wants_all = self._overrides_hook
        groups = gather_groups(
            batch,
            self._scoring,
            read_answer=self._plan.read_answer,
            groups_to_shape=lambda scored: self._stack.groups_to_shape(scored) | wants_all,
            embed=partial(self._signals.embed, batch, policy),
            compares_values=wants_all,
            step=self.state.global_step,
            total_steps=self._total_steps,
            is_training=is_training,
        )
        log_group_rewards(self._rewards, batch, groups)
        if self._plan.weights or any(entry.schedule for entry in self._plan.rewards):
            log_weights(self._rewards, groups)
        self._watch_sources(groups)

    # Updating the policy, one micro-batch at a time

    def _prepare_inputs(self, generation_batch: Rows) -> dict[str, Tensor]:
        inputs = super()._prepare_inputs(generation_batch)
        buffered = self._buffered_inputs or []
        if self._stack.turn_methods or self._teacher:
            for batch in (inputs, *buffered):
                trim_like_trl(batch)
        for position, batch in enumerate(buffered):
            if batch is inputs:
                return self._speedups.arrange(buffered, position)
        return inputs

    def _compute_loss(self, model: Module, inputs: dict[str, Any]) -> Tensor:
        # The tokens' advantages go into a copy, because TRL uses a micro-batch again in each iteration.
        if self._shapes_tokens:
            inputs = dict(inputs)
        loss = LossInputs(inputs) if self.model.training else None
        self._loss = loss
        try:
            with self._speedups.correct_metrics(self._metrics["train"], loss):
                value = super()._compute_loss(model, inputs)
        finally:
            self._loss = None
        if loss and self._shapes_tokens and loss.entropies is None:
            raise UnsupportedTRLError("its loss did not call _get_per_token_logps_and_entropies")
        scale = loss_scale(inputs, self.loss_type)
        return value if scale is None else value * scale

    def _get_per_token_logps_and_entropies(
        self,
        model: Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        **extras: Any,
    ) -> TRLScores:
        rows = PaddedBatch(input_ids, attention_mask, logits_to_keep, extras.pop("sampling_mask", None))
        loss = self._loss
        result = self._speedups.forward(model, rows, batch_size, compute_entropy, extras, loss)
        if loss is None or not compute_entropy:
            return result
        logps, entropies, _ = result
        assert entropies is not None
        loss.logps = logps.detach()
        loss.entropies = entropies.detach()
        if self._stack.token_method:
            micro_batch = self._step % self.args.gradient_accumulation_steps
            place = (self.args.seed, self.state.global_step, micro_batch, self.accelerator.process_index)
            tokens = loss.tokens((self.epsilon_low, self.epsilon_high), place)
            loss.inputs["advantages"] = self._stack.token_advantages(tokens)
            self._token_metrics.add(tokens, loss.inputs["advantages"])
            if self.accelerator.sync_gradients:
                self._token_metrics.end_step(self._metrics["train"])
        return result

    def _trl_forward(self, *args: object, **kwargs: object) -> TRLScores:
        return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    # Saving

    def _save_own_state(self, checkpoint: Path) -> None:
        save_shaping_state(
            checkpoint, self._stack, self._dynamic_sampler.feed.batches_drawn if self._dynamic_sampler else None
        )

    def _save_rng_state(self, output_dir: str) -> None:
        loss = self.accelerator.gather(self._tr_loss).mean().item()
        if self.args.should_save:
            save_unlogged(Path(output_dir), self._globalstep_last_logged, loss, self._metrics["train"])
        if self.args.sync_ref_model:
            save_reference(self.ref_model, Path(output_dir), self.args.should_save)
        super()._save_rng_state(output_dir)

    # What the collaborators are told about this trainer

    @property
    def _overrides_hook(self) -> bool:
        return any(is_customised(self, hook) for hook in ("shape_rewards", "compute_advantages", "shape_advantages"))

    @property
    def _shapes(self) -> bool:
        """Whether our advantages take the place of TRL's."""
        return bool(self.methods) or self._overrides_hook or self._samples_dynamically

    @property
    def _shapes_tokens(self) -> bool:
        return self._stack.token_method is not None and self.model.training

    @property
    def _scoring(self) -> Scoring:
        """With the weights and the scaling as they are now, since a callback may change them."""
        return replace(self._checked_scoring, weights=weights_of(self._rewards), scale_rewards=self.scale_rewards)

    @property
    def _rewards(self) -> list[RewardEntry]:
        return self._plan.rewards_in(self.reward_funcs, self.reward_func_names, self.reward_weights.tolist())

    @property
    def _total_steps(self) -> int:
        # The state has 0 steps until training starts.
        return int(max(self.state.max_steps, self.args.max_steps, 1))

    @property
    def _generation(self) -> Generation:
        kwargs = self.args.generation_kwargs or {}
        return Generation(
            temperature=float(kwargs.get("temperature") or self.temperature),
            generation_kwargs=kwargs,
            end_ids=self.eos_token_ids,
            uses_vllm=self.use_vllm,
            is_plain_vllm=self.use_vllm and not self.rollout_func and samples_from_policy(self.vllm_generation, kwargs),
            obstacle=generation_obstacle(
                has_rollout_func=bool(self.rollout_func),
                has_tools=bool(self.tools),
                is_continuous=self.use_transformers_continuous_batching and not self.use_vllm,
            ),
        )

    def _signals_needed(self, is_logged: dict[str, object]) -> frozenset[str]:
        for_log = {signal for signal in is_logged if is_logged[signal]}
        # A subclass may read a signal at any step.
        if self._overrides_hook:
            return self._stack.needs | for_log
        return self._stack.needs_at(self.state.global_step, self._total_steps) | for_log
