"""Loading a teacher, and scoring a batch with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import GRPOConfig

from ..._utils.errors import InputError
from ..signals.policy_pass import without_dropout
from ..speedups.flat_row import PaddedBatch
from .local import LocalTeacher, ScorePass, load_local_teacher
from .server import ServerTeacher
from .vocabulary import UNKNOWN_TOKEN_LOGPROB, scoring_ends_together

Teacher = LocalTeacher | ServerTeacher


def load_teacher(
    teacher: object,
    served_name: str | None,
    *,
    policy: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    end_ids: Sequence[int],
    args: GRPOConfig,
    accelerator: Accelerator,
) -> Teacher:
    """From a model, its name or a server's URL."""
    if isinstance(teacher, str) and teacher.startswith(("http://", "https://")):
        return ServerTeacher(teacher, served_name, tokenizer, end_ids, args.temperature)
    if not isinstance(teacher, str | nn.Module):
        raise InputError(f"A teacher is a model, its name or the URL of a vLLM server, but got {teacher!r:.100}.")
    if served_name is not None:
        raise InputError("teacher_model names a model on a server, but the teacher is not a URL.")
    return load_local_teacher(
        teacher, policy=policy, tokenizer=tokenizer, end_ids=end_ids, args=args, accelerator=accelerator
    )


@torch.no_grad()
def teacher_logps(
    teacher: Teacher, batch: Mapping[str, Any], score: ScorePass, policy: nn.Module, end_ids: Sequence[int]
) -> Tensor:
    """The teacher's log-prob of each token of TRL's batch. `end_ids` end the policy's completions.

    A teacher is asked only whether to end, and not with which token. Its chance of ending with any end token is shared
    among the policy's end tokens as the policy shares its own.
    """
    if "num_images" in batch:
        raise InputError("A teacher reads text only, but the batch has images.")
    completions = batch["completion_ids"]
    rows = PaddedBatch(
        input_ids=torch.cat([batch["prompt_ids"], completions], 1),
        attention_mask=torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
        completion_width=completions.size(1),
        sampling_mask=batch.get("sampling_mask"),
    )
    size = teacher.vocabulary_size
    readable = rows._replace(input_ids=rows.input_ids.clamp(max=size - 1))
    logps = teacher.logps(readable, score).float().masked_fill(completions >= size, UNKNOWN_TOKEN_LOGPROB)
    if len(end_ids) == 1:
        return logps
    with without_dropout(policy), scoring_ends_together(policy, end_ids, as_share=True):
        shares = score(policy, rows)
    return logps + shares.where(torch.isin(completions, completions.new_tensor(end_ids)), 0)
