"""Where a teacher's tokens differ from the policy's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ..._utils.errors import InputError

# A policy's vocabulary may be padded further than the teacher's. A trained model gives its unused rows about this.
UNKNOWN_TOKEN_LOGPROB = -30.0


def other_vocabulary(cause: str) -> InputError:
    return InputError(f"The teacher has another vocabulary than the policy: {cause}.")


def require_same_ids(ours: dict[str, int], theirs: dict[str, int]) -> None:
    for token, number in ours.items():
        if theirs.get(token) != number:
            raise other_vocabulary(f"the policy's token {token!r} has the id {number}, and in it {theirs.get(token)}")


@contextmanager
def scoring_ends_together(model: nn.Module, end_ids: Sequence[int], as_share: bool = False) -> Iterator[None]:
    """Changes the log-prob that TRL's fused head gives for an end token to that of ending with any of `end_ids`.

    Args:
        as_share: Give the log of the token's share among the end tokens instead.
    """
    ends = torch.tensor(end_ids)

    def ask_for_ends(
        module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        ids = kwargs["input_ids"]
        return args, kwargs | {"score_ids": ends.to(ids.device).expand(*ids.shape, -1)}

    def join_ends(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: ModelOutput) -> None:
        # Under a sampling mask, an end token outside the mask can lift the sum above 1.
        any_end = output.score_log_probs.logsumexp(-1).clamp(max=0)
        labels: Tensor = kwargs["shift_labels"] if "shift_labels" in kwargs else kwargs["labels"][:, 1:]
        is_end = torch.isin(labels.to(any_end.device), ends.to(any_end.device))
        at_ends = output.log_probs - any_end if as_share else any_end
        output["log_probs"] = at_ends.where(is_end, output.log_probs)

    with (
        model.register_forward_pre_hook(ask_for_ends, with_kwargs=True),
        model.register_forward_hook(join_ends, with_kwargs=True),
    ):
        yield
