"""VANE as a reward function for stock `GRPOTrainer` and `RLOOTrainer`."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from .._utils.errors import InputError
from .._utils.names import as_list, call_with, numbered
from .._utils.ranks import gather
from ..answers.golds import find_golds
from ..answers.identity import AnswerExtractor, answer_reader
from ..answers.transcript import Text
from ..embeddings import POLICY, Embedder
from ..methods import VANE
from ..methods.engine.entries import MethodEntry
from ..methods.engine.metrics import log_changes, log_reward_shaping
from ..methods.engine.stack import MethodStack
from ..rollouts.gather import gather_groups, local_rows
from ..rollouts.record import Rollouts
from ..rollouts.scoring import Scoring
from .attributes import answer_kind, is_plain_function
from .entries import reward_name
from .inputs import completion_texts
from .results import RewardFunc, scores_of
from .stock_trainer import calling_trainer, group_size_of
from .verifiable import math_correctness_reward, set_correctness_reward, think_answer_format_reward

if TYPE_CHECKING:
    from .stock_trainer import StockTrainer

EMBEDDING_MODEL_VARIABLE = "TRL_SHAPING_EMBEDDING_MODEL"


class VANEReward:
    """The base reward, shaped by VANE over whole groups, also where a group spans ranks.

    VANE shapes the total reward, so pass every reward function as a base reward and this as the trainer's only one.

    Args:
        base_reward: A reward function, or a list of them.
        num_generations: The group size. Inside `GRPOTrainer` it is read from the trainer, for evaluation too, and a
            different value here is an error.
        reward_weights: One weight for each base reward.
        answer_extractor: "choices", "math", or a function from a completion's text to its answer.
        **settings: The fields of `trl_shaping.methods.VANE`. The default `embedding_model` can also be changed with
            the environment variable TRL_SHAPING_EMBEDDING_MODEL.
    """

    reward_role = "shaped"

    def __init__(
        self,
        base_reward: RewardFunc | Sequence[RewardFunc],
        num_generations: int | None = None,
        *,
        reward_weights: Sequence[float] | None = None,
        answer_extractor: str | AnswerExtractor = "auto",
        **settings: object,
    ) -> None:
        self.base_rewards: list[RewardFunc] = as_list(base_reward)
        self.reward_weights = [1.0] * len(self.base_rewards) if reward_weights is None else list(reward_weights)
        self.num_generations = num_generations
        self.answer_extractor = answer_kind(self.base_rewards) if answer_extractor == "auto" else answer_extractor
        self.method: VANE = call_with("VANEReward", VANE, settings)
        self._names_embedding_model = "embedding_model" in settings
        self._embedder: Embedder | None = None
        self._check()
        self.__name__ = "vane_" + "+".join(map(reward_name, self.base_rewards))

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[float | None]:
        log_metric = kwargs.get("log_metric")
        trainer = calling_trainer(kwargs)
        stack = MethodStack([MethodEntry(replace(self.method, embedding_model=self._embedding_model()))])
        if self._embedder is None:
            self._embedder = stack.load_embedder(trainer.accelerator.device if trainer else None)

        texts = completion_texts(prompts, completions, **kwargs)
        rollouts = Rollouts(
            group_size=self._group_size(trainer, prompts),
            needs=stack.needs,
            prompts=prompts,
            texts=texts,
            golds=find_golds(kwargs, len(texts)),
            scores=torch.tensor(gather(self._base_scores(prompts, completions, kwargs)), dtype=torch.float32),
        )
        names = numbered(map(reward_name, self.base_rewards))
        groups = gather_groups(
            rollouts,
            Scoring(dict(zip(names, self.reward_weights, strict=True)), _scaling(trainer)),
            read_answer=answer_reader(self.answer_extractor),
            groups_to_shape=stack.groups_to_shape,
            embed=lambda rows: self._embedder([texts[row] for row in rows]) if rows and self._embedder else [],
        )
        shaped = stack.shape_rewards(groups)
        if log_metric is not None:
            groups.log("vane/base_reward", groups.rewards)
            log_reward_shaping(groups, shaped)
            log_changes(groups, stack.compute_advantages(replace(groups, rewards=shaped)))
            for name, value in groups.metrics.items():
                log_metric(name, value)
        return [None if math.isnan(reward) else reward for reward in local_rows(shaped, len(texts)).tolist()]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_embedder": None}

    def _check(self) -> None:
        if not self.base_rewards or len(self.reward_weights) != len(self.base_rewards):
            raise InputError(
                f"VANEReward has {len(self.base_rewards)} base reward(s) and {len(self.reward_weights)} weight(s)."
            )
        for reward in self.base_rewards:
            if not is_plain_function(reward):
                raise InputError(
                    f"VANEReward takes plain reward functions, but got {reward!r:.100}. "
                    "For a reward model or an async function, use VANETrainer."
                )
        if self.num_generations is not None and self.num_generations < 1:
            raise InputError(f"num_generations must be at least 1, but got {self.num_generations}.")
        self._embedding_model()
        answer_reader(self.answer_extractor)

    def _embedding_model(self) -> str | Embedder:
        model = self.method.embedding_model
        if not self._names_embedding_model:
            model = os.environ.get(EMBEDDING_MODEL_VARIABLE) or model
        if model == POLICY:
            raise InputError('A reward function cannot run the policy. For embedding_model="policy", use VANETrainer.')
        return model

    def _base_scores(
        self, prompts: Sequence[Text], completions: Sequence[Text], kwargs: dict[str, Any]
    ) -> list[tuple[float, ...]]:
        columns = [scores_of(reward, prompts, completions, kwargs) for reward in self.base_rewards]
        return [tuple(math.nan if score is None else score for score in row) for row in zip(*columns, strict=True)]

    def _group_size(self, trainer: "StockTrainer | None", prompts: Sequence[Text]) -> int:
        size = self.num_generations
        if trainer is not None:
            if size not in (None, trainer.num_generations):
                raise InputError(f"VANEReward has num_generations={size}, but the trainer {trainer.num_generations}.")
            return group_size_of(trainer)
        if size is None:
            raise InputError("Outside GRPOTrainer, VANEReward must be given num_generations.")
        everyone = gather(list(prompts))
        if len(everyone) % size or any(prompt != everyone[i - i % size] for i, prompt in enumerate(everyone)):
            raise InputError(
                f"The {len(everyone)} prompts do not come in runs of num_generations={size} equal ones, "
                "so they are not whole groups."
            )
        return size


def _scaling(trainer: "StockTrainer | None") -> str:
    """How the trainer scales advantages, for the metrics. RLOO can only divide by the batch's std."""
    if trainer is not None and hasattr(trainer, "normalize_advantages"):
        return "batch" if trainer.normalize_advantages else "none"
    return str(getattr(trainer, "scale_rewards", "group"))


# `trl grpo --config` names rewards by dotted path and cannot pass arguments, so it needs instances.
vane_math_reward = VANEReward(math_correctness_reward)
"""`math_correctness_reward`, shaped by VANE with its defaults."""
vane_set_reward = VANEReward([set_correctness_reward, think_answer_format_reward])
"""The sum of `set_correctness_reward` and `think_answer_format_reward`, shaped by VANE with its defaults."""
