"""`AsyncShapedGRPOTrainer`: it checks the methods, and sends them to the rollout process."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
from transformers import PreTrainedModel
from transformers.trainer_utils import TrainOutput

from ..._utils.errors import InputError, errors_without_secrets
from ...answers.identity import AnswerExtractor
from ...embeddings import POLICY
from ...methods import LiveTokens, Setup, ShapingMethod
from ...methods.engine.entries import names_of
from ...methods.registry import MethodChoice
from ...rewards.entries import logged_names, reward_name
from ...rewards.from_config import with_models_as_functions
from ...runs.resumable import ResumableTrainer
from ..async_config import AsyncShapedGRPOConfig
from ..checkpoints.resuming import ResumePoint
from ..checks.pairing import require_own_config
from ..checks.scoring import checked_scoring
from ..checks.settings import check_methods, check_sources
from ..contract import ASYNC_ATTRIBUTES, ASYNC_WORKER_ATTRIBUTES, async_trl, require_attributes
from ..logs.live_diagnosis import own_diagnosis
from ..plan import ShapingPlan, plan_shaping
from .loop import LoopPlan, ShapedRolloutLoop

AsyncGRPOTrainer: Any = async_trl().AsyncGRPOTrainer


class AsyncShapedGRPOTrainer(ResumableTrainer, AsyncGRPOTrainer):
    """TRL's `AsyncGRPOTrainer`, with the advantages that `ShapedGRPOTrainer` gives each group under the same methods.

    A group is trained on if any rollout has an advantage, also if its rewards are equal. With no method, the advantages
    are `AsyncGRPOTrainer`'s.

    Args:
        model: The policy, as for `AsyncGRPOTrainer`.
        reward_funcs: One or more reward functions, or mappings as in a config.
        args: An `AsyncShapedGRPOConfig`, or a plain `AsyncGRPOConfig`.
        *trl_args: The other arguments of `AsyncGRPOTrainer`, from `train_dataset` on.
        methods: As for `ShapedGRPOTrainer`. They run in TRL's rollout process, on the CPU and on one group at a time.
        answer_extractor: A function from a completion's text to its answer, or to None. It overrides the config's.
        **trl_kwargs: The other arguments of `AsyncGRPOTrainer`, by name.
    """

    loop_cls = ShapedRolloutLoop
    _tag_names: ClassVar[list[str]] = [*AsyncGRPOTrainer._tag_names, "trl-shaping"]

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: object = None,
        args: AsyncShapedGRPOConfig | None = None,
        *trl_args: object,
        methods: Sequence[MethodChoice] | None = None,
        answer_extractor: str | AnswerExtractor | None = None,
        **trl_kwargs: object,
    ) -> None:
        if not issubclass(self.loop_cls, ShapedRolloutLoop):
            raise InputError("loop_cls must be a subclass of AsyncShapedGRPOTrainer.loop_cls, or no method would run.")
        args = args or AsyncShapedGRPOConfig()
        require_own_config(self, args)
        plan = plan_shaping(args, methods, reward_funcs, answer_extractor)
        plan = replace(plan, rewards=with_models_as_functions(plan.rewards))
        names = logged_names(plan.rewards, list(map(reward_name, plan.functions)))
        weights = plan.weights or getattr(args, "reward_weights", None) or [1.0] * len(names)
        if len(weights) != len(names):
            raise InputError(f"There are {len(names)} reward_funcs but {len(weights)} reward_weights.")
        rewards = plan.rewards_in(plan.functions, names, list(map(float, weights)))
        _refuse_what_cannot_run(args, plan)
        all_methods = tuple(entry.method for entry in plan.methods)
        check_methods(args, Setup(group_size=args.num_generations, scale_rewards="group", methods=all_methods), plan)
        scoring = checked_scoring(args, plan.stack, rewards)

        with errors_without_secrets(args.vllm_server_base_url):
            super().__init__(model, plan.functions, args, *trl_args, **trl_kwargs)

        require_attributes(self, ASYNC_ATTRIBUTES)
        check_sources(self.args, plan.methods, plan.rewards, self.train_dataset)
        rollouts_a_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        self._plan = LoopPlan(
            stack=plan.stack,
            # TRL sends the functions to the rollout process itself.
            rewards=[replace(reward, function=None) for reward in rewards],
            gates=plan.gates,
            logs_weights=bool(plan.weights) or any(reward.schedule for reward in rewards),
            read_answer=plan.read_answer,
            scoring=scoring,
            groups_a_step=max(rollouts_a_step // args.num_generations, 1),
            total_steps=self._epoch_stop_groups or self.args.max_steps,
            counts_prompts=self._epoch_stop_groups is not None,
        )
        self._record.details = plan.details(rewards, scoring.correctness)
        for callback in own_diagnosis(self.args, scoring, self.callback_handler.callbacks):
            self.add_callback(callback)

    @property
    def methods(self) -> tuple[ShapingMethod, ...]:
        return self._plan.stack.methods

    def train(
        self, resume_from_checkpoint: str | PathLike[str] | bool | None = None, *args: object, **kwargs: object
    ) -> TrainOutput:
        with errors_without_secrets(self.args.vllm_server_base_url):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _start_from(self, checkpoint: Path | None) -> None:
        if self.rollout_worker is None:
            return
        require_attributes(self.rollout_worker, ASYNC_WORKER_ATTRIBUTES)
        first_step = ResumePoint.read(checkpoint).steps_done if checkpoint else 0
        plan = replace(self._plan, first_step=first_step, resumed_from=checkpoint)
        # With cloudpickle, a method from a notebook or a script reaches the other process too.
        self.rollout_worker._loop_kwargs["pickled_plan"] = cloudpickle.dumps(plan)


def _refuse_what_cannot_run(args: AsyncShapedGRPOConfig, plan: ShapingPlan) -> None:
    reason = _obstacle(args, plan)
    if reason:
        raise InputError(f"The async trainer cannot run this, because {reason}.")


def _obstacle(args: AsyncShapedGRPOConfig, plan: ShapingPlan) -> str | None:
    stack = plan.stack
    presets = [entry for entry in plan.methods if entry.overrides("trl_settings")]
    if presets:
        return f"{names_of(presets)} adjusts settings of the synchronous trainer"
    if stack.token_method:
        return f"{stack.token_method.name} gives each token an advantage, and its loss takes one a rollout"
    if stack.turn_methods:
        return f"{names_of(stack.turn_methods)} gives each turn an advantage, and its loss takes one a rollout"
    if stack.stateful and args.save_strategy != "no":
        return (
            f"the state of {' and '.join(stack.stateful)} runs ahead of training, so a checkpoint cannot hold it. Set "
            'save_strategy to "no"'
        )
    if any(isinstance(method, LiveTokens) for method in stack.methods):
        return "LiveTokens needs a whole batch. Leave it out, since groups with no advantage never reach the loss"
    if stack.embedding_model == POLICY:
        return "the rollout process has no policy to embed with. Name a sentence-transformers model"
    if stack.top_k and (args.top_k > 0 or args.top_p < 1 or args.min_p):
        return "vLLM's logprobs come after top_k, top_p and min_p, and no longer give the token entropy"
    return None
