"""Episodes from TRL's own tool loop, with another engine writing the turns. `eval` plays them."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase

from .._utils.errors import InputError
from .configs import ShapedGRPOConfig
from .sampler import ONLY_SAMPLING, RolloutSampler

# It is given each episode's tokens so far, and returns each one's next turn.
WriteTurns = Callable[[list[list[int]]], list[list[int]]]


class EpisodePlayer(RolloutSampler):
    """TRL's loop reads only the window and the end tokens of its model, so a tiny model stands in for the policy.

    Args:
        settings: Those of `GRPOConfig` that limit an episode or format its prompt.
        **arguments: `tools`, `environment_factory`, `reward_funcs` and `train_dataset`, as for `GRPOTrainer`.
    """

    def __init__(
        self,
        write_turns: WriteTurns,
        tokenizer: PreTrainedTokenizerBase,
        end_ids: Sequence[int],
        window: int | None,
        settings: dict[str, Any],
        **arguments: Any,
    ) -> None:
        self._write_turns = write_turns
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=2,
            intermediate_size=2,
            num_hidden_layers=1,
            num_attention_heads=1,
            max_position_embeddings=window or sys.maxsize,
            bos_token_id=None,
            eos_token_id=list(end_ids),
        )
        # A trainer always makes its folder, although this one writes nothing there.
        with tempfile.TemporaryDirectory() as folder:
            args = ShapedGRPOConfig(
                output_dir=folder,
                use_cpu=not torch.accelerator.is_available(),
                bf16=False,
                skip_zero_advantage=False,
                share_prompts=False,
                **ONLY_SAMPLING | settings,
            )
            super().__init__(LlamaForCausalLM(config), args=args, processing_class=tokenizer, **arguments)

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> Any:
        if images:
            raise InputError("An evaluation reads text only, but an episode has images.")
        # TRL also expects log-probs and a sampling mask, and we have neither.
        return self._write_turns(prompt_ids), None, None
