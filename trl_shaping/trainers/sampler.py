"""Rollouts from TRL's own loop, with no training. `preview` uses them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..rollouts.record import Rollouts
from ..rollouts.scoring import Scoring
from .shaped import ShapedGRPOTrainer

# These settings leave nothing but generation and scoring, in one process.
ONLY_SAMPLING: dict[str, Any] = {
    "beta": 0.0,
    "sync_ref_model": False,
    "num_iterations": 1,
    "gradient_accumulation_steps": 1,
    "steps_per_generation": None,
    "generation_batch_size": None,
    "deepspeed": None,
    "fsdp": None,
    "vllm_tensor_parallel_size": 1,
    "eval_strategy": "no",
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "push_to_hub": False,
    "report_to": "none",
    "log_completions": False,
    "log_rollouts": False,
    "log_uncertainty": False,
    "dynamic_sampling": False,
}


class RolloutSampler(ShapedGRPOTrainer):
    """A trainer that is only asked for rollouts. Its config should have the settings of `ONLY_SAMPLING`."""

    _first_turns: Sequence[Sequence[int]] | None = None

    @property
    def scoring(self) -> Scoring:
        return self._scoring

    @torch.no_grad()
    def sample(
        self, rows: Sequence[Mapping[str, Any]], group_size: int, first_turns: Sequence[Sequence[int]] | None = None
    ) -> Rollouts:
        """A scored group for each row.

        Args:
            first_turns: For each rollout, tokens that stand in for what the policy would write first.
        """
        self.model.eval()
        self.num_generations_eval = group_size
        self._first_turns = first_turns
        inputs = []
        for row in rows:
            inputs += [dict(row) for _ in range(group_size)]
        return self._sample_round(inputs, is_logged=True)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        given = self._first_turns
        self._first_turns = None
        if given is None:
            return super()._generate_single_turn(*args, **kwargs)
        # TRL also expects log-probs and a sampling mask, and we have neither.
        return list(map(list, given)), None, None
