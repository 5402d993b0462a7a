"""`AsyncShapedGRPOTrainer`: it checks the methods, and sends them to the rollout process."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle

from ..._utils.errors import InputError, errors_without_secrets
from ..._utils.names import as_list, numbered
from ...answers.identity import AnswerExtractor, answer_reader
from ...embeddings import POLICY
from ...methods import LiveTokens, Setup, ShapingMethod
from ...methods.engine.hooks import name_of, overrides
from ...methods.engine.stack import MethodStack
from ...methods.registry import MethodEntry, configured_method, describe
from ...rewards.attributes import answer_kind
from ...rewards.from_config import reward_functions
from ...rewards.wrapping import reward_name
from ...rollouts.scoring import no_reward
from ...runs.checkpoints import checkpoint_to_resume
from ...runs.resumable import ResumableTrainer
from ..async_config import AsyncShapedGRPOConfig
from ..checkpoints.resuming import ResumePoint
from ..checks.pairing import require_own_config
from ..checks.settings import check_methods, check_sources, checked_scoring
from ..configs import shaping_setting
from ..contract import ASYNC_ATTRIBUTES, ASYNC_WORKER_ATTRIBUTES, async_trl, require_attributes
from .loop import LoopPlan, ShapedRolloutLoop

AsyncGRPOTrainer: Any = async_trl().AsyncGRPOTrainer


class AsyncShapedGRPOTrainer(ResumableTrainer, AsyncGRPOTrainer):
    """TRL's `AsyncGRPOTrainer`, with the advantages that `ShapedGRPOTrainer` gives each group under the same methods.

    A group is trained on if any rollout has an advantage, also if its rewards are equal. With no method, the advantages
    are `AsyncGRPOTrainer`'s.

    Args:
        model: The policy, as for `AsyncGRPOTrainer`.
        reward_funcs: One or more reward functions.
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
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *trl_args: Any,
        methods: Sequence[MethodEntry] | None = None,
        answer_extractor: str | AnswerExtractor | None = None,
        **trl_kwargs: Any,
    ) -> None:
        if not issubclass(self.loop_cls, ShapedRolloutLoop):
            raise InputError("loop_cls must be a subclass of AsyncShapedGRPOTrainer.loop_cls, or no method would run.")
        args = args or AsyncShapedGRPOConfig()
        require_own_config(self, args)
        named = [configured_method(entry, args) for entry in as_list(methods or [])]
        stack = MethodStack(named)
        functions = as_list(reward_functions(reward_funcs) or []) or [no_reward] * stack.needs_no_reward
        names = numbered(map(reward_name, functions))
        given_weights = getattr(args, "reward_weights", None) or [1.0] * len(names)
        if len(given_weights) != len(names):
            raise InputError(f"There are {len(names)} reward_funcs but {len(given_weights)} reward_weights.")
        weights = dict(zip(names, map(float, given_weights), strict=True))
        _refuse_what_cannot_run(args, named, stack)
        setup = Setup(group_size=args.num_generations, scale_rewards="group", methods=tuple(named))
        check_methods(args, setup, functions)
        scoring = checked_scoring(args, stack, dict(zip(names, functions, strict=True)), weights)
        extractor = answer_extractor or shaping_setting(args, "answer_extractor")
        read_answer = answer_reader(answer_kind(functions) if extractor == "auto" else extractor)

        with errors_without_secrets(args.vllm_server_base_url):
            super().__init__(model, functions, args, *trl_args, **trl_kwargs)

        require_attributes(self, ASYNC_ATTRIBUTES)
        check_sources(self.args, named, functions, self.train_dataset)
        self._plan = LoopPlan(
            stack=stack,
            read_answer=read_answer,
            scoring=scoring,
            total_steps=self._epoch_stop_groups or self.args.max_steps,
            counts_prompts=self._epoch_stop_groups is not None,
        )
        self._record.details = {"methods": list(map(describe, self.methods)), "reward_weights": weights}

    @property
    def methods(self) -> tuple[ShapingMethod, ...]:
        return tuple(self._plan.stack.methods)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = checkpoint_to_resume(resume_from_checkpoint, Path(self.args.output_dir))
        if self.rollout_worker is not None:
            require_attributes(self.rollout_worker, ASYNC_WORKER_ATTRIBUTES)
            first_step = ResumePoint.read(checkpoint).steps_done if checkpoint else 0
            plan = replace(self._plan, first_step=first_step, resumed_from=checkpoint)
            # cloudpickle, so that a method from a notebook or a script reaches the other process.
            self.rollout_worker._loop_kwargs["pickled_plan"] = cloudpickle.dumps(plan)
        with errors_without_secrets(self.args.vllm_server_base_url):
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)


def _refuse_what_cannot_run(args: Any, methods: Sequence[ShapingMethod], stack: MethodStack) -> None:
    presets = [name_of(method) for method in methods if overrides(method, "trl_settings")]
    is_truncated = args.top_k > 0 or args.top_p < 1 or args.min_p
    faults = {
        f"{' and '.join(presets)} adjusts settings of the synchronous trainer": presets,
        f"{name_of(stack.token_method)} gives each token an advantage, and its loss takes one a rollout": (
            stack.token_method
        ),
        f"{' and '.join(map(name_of, stack.turn_methods))} gives each turn an advantage, and its loss takes one a "
        "rollout": stack.turn_methods,
        f"the state of {' and '.join(stack.stateful)} runs ahead of training, so a checkpoint cannot hold it. Set "
        'save_strategy to "no"': stack.stateful and args.save_strategy != "no",
        "LiveTokens needs a whole batch. Leave it out, since groups with no advantage never reach the loss": any(
            isinstance(method, LiveTokens) for method in methods
        ),
        "the rollout process has no policy to embed with. Name a sentence-transformers model": (
            stack.embedding_model == POLICY
        ),
        "vLLM's logprobs come after top_k, top_p and min_p, and no longer give the token entropy": (
            stack.top_k and is_truncated
        ),
    }
    for fault in (fault for fault, applies in faults.items() if applies):
        raise InputError(f"The async trainer cannot run this, because {fault}.")
