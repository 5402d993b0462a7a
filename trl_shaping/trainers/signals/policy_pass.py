"""One no-grad pass of the policy over finished rollouts, for their entropy, log-probs or embeddings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from trl import GRPOConfig
from trl.models import unwrap_model_for_generation

from ..._utils.devices import without_cudnn_attention
from ..._utils.errors import InputError
from ..._utils.patching import patched
from ..._utils.ranks import gather
from ...functional import top_k_entropy
from ...rollouts.tokens import TokenRollout
from ..speedups.flat_row import TRLForward

# Only this many rows of logits over the whole vocabulary exist at a time.
_TOKENS_PER_PROJECTION = 256


@dataclass(frozen=True)
class PolicyPass:
    """Every rank must make the same calls, also with no rollouts.

    Attributes:
        open_model: Gives the policy without its wrappers.
        token_logps: TRL's own pass over `model`, from ids, their mask, the completions' width and a batch size.
    """

    open_model: Callable[[], AbstractContextManager[PreTrainedModel]]
    model: nn.Module
    token_logps: TRLForward
    has_images: bool
    device: torch.device
    batch_size: int
    pad_token_id: int

    def uncertainty(self, rollouts: Sequence[TokenRollout], top_k: int, temperature: float) -> list[float]:
        """Each rollout's mean top-k entropy over the tokens that the policy generated."""

        def per_token(states: Tensor, logits: Tensor) -> Tensor:
            return top_k_entropy(logits, top_k, temperature=temperature)

        return [mean.item() for mean in self._means(rollouts, per_token, top_k)]

    def logprobs(self, rollouts: Sequence[TokenRollout]) -> list[float]:
        """Each rollout's mean log-prob over the tokens that the policy generated. Ranks must have equally many."""
        self._refuse_images()
        sequences = [[*rollout.prompt, *rollout.completion] for rollout in rollouts]
        generated = self._padded([[0] * len(r.prompt) + [*r.generated] for r in rollouts], 0).bool()
        width = generated.size(1) - min(len(rollout.prompt) for rollout in rollouts)
        ids = self._padded(sequences, self.pad_token_id)
        mask = self._padded([[1] * len(s) for s in sequences], 0)
        with without_dropout(self.model), torch.no_grad(), without_cudnn_attention():
            logps = self.token_logps(ids, mask, width, self.batch_size)[0].float()
        generated = generated[:, -width:]
        return (logps.where(generated, 0).sum(1) / generated.sum(1).clamp(min=1)).tolist()

    def embeddings(self, rollouts: Sequence[TokenRollout]) -> Tensor:
        """The mean of the last hidden states from which the policy generated, shaped [rollouts, hidden]."""
        means = self._means(rollouts, lambda states, logits: states, top_k=None)
        return torch.stack(means) if means else torch.empty(0, 0)

    def _means(
        self, rollouts: Sequence[TokenRollout], per_token: Callable[[Tensor, Tensor], Tensor], top_k: int | None
    ) -> list[Tensor]:
        distinct = sorted(dict.fromkeys(rollouts), key=lambda rollout: len(rollout.prompt) + len(rollout.completion))
        batches = [distinct[i : i + self.batch_size] for i in range(0, len(distinct), self.batch_size)]
        # A sharded model's forward is a collective call, so a rank with fewer batches adds dummy ones.
        passes = max(gather([len(batches)]))
        if passes == 0:
            return []
        self._refuse_images()
        filler = TokenRollout((self.pad_token_id,), (self.pad_token_id,), (True,))
        batches += [[filler]] * (passes - len(batches))
        means = {}
        with self.open_model() as model, without_dropout(model), torch.no_grad(), without_cudnn_attention():
            for batch in batches:
                values = per_token(*self._forward(model, batch, top_k)).float()
                for rollout, part in zip(batch, values.split([sum(r.generated) for r in batch]), strict=True):
                    means[rollout] = (part.sum(0) / max(len(part), 1)).cpu()
        return [means[rollout] for rollout in rollouts]

    def _forward(self, model: PreTrainedModel, batch: list[TokenRollout], top_k: int | None) -> tuple[Tensor, Tensor]:
        """The hidden state before each generated token, [tokens, hidden], and its largest logits, [tokens, k]."""
        padded = self._padded
        sequences = [[*rollout.prompt, *rollout.completion] for rollout in batch]
        predicts = padded([[0] * (len(rollout.prompt) - 1) + [*rollout.generated, 0] for rollout in batch], 0).bool()
        head = model.get_output_embeddings()
        project = head.forward
        states: list[Tensor] = []

        # Standing in for the head lets the model apply its own scaling or soft cap, which keeps the logits' order.
        def largest_logits(hidden: Tensor) -> Tensor:
            states.append(hidden[predicts.to(hidden.device)])
            if top_k is None:
                return states[0][None, :, :1]
            chunks = map(project, states[0].split(_TOKENS_PER_PROJECTION))
            return torch.cat([chunk.topk(min(top_k, chunk.size(-1))).values for chunk in chunks])[None]

        with patched(head, forward=largest_logits):
            output = model(
                input_ids=padded(sequences, self.pad_token_id),
                attention_mask=padded([[1] * len(sequence) for sequence in sequences], 0),
                use_cache=False,
            )
        if len(states) != 1:
            raise RuntimeError(f"{type(model).__name__} does not call its output embeddings once in a forward pass.")
        return states[0], output.logits[0]

    def _padded(self, rows: list[list[int]], value: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(self.device)

    def _refuse_images(self) -> None:
        if self.has_images:
            raise InputError(
                "The extra pass for token entropy, log-probs or policy embeddings reads text only, but the batch has "
                "images. Generate with plain transformers for EARS, and use a sentence-transformers model for VANE."
            )


@contextmanager
def opened_policy(
    model: PreTrainedModel, accelerator: Accelerator, backend: Any, args: GRPOConfig
) -> Iterator[PreTrainedModel]:
    """The policy as TRL opens it to generate, but ZeRO-3 gathers one layer at a time. `backend` is TRL's `_dist`."""
    with (
        unwrap_model_for_generation(
            model,
            accelerator,
            gather_deepspeed3_params=False,
            gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs,
        ) as unwrapped,
        backend.summon_full_params(model, recurse=False),
        accelerator.autocast(),
    ):
        yield unwrapped


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # This goes through `train`, where transformers switches a model's kernels. A parent comes before its children.
        for module, training in modes:
            if module.training != training:
                module.train(training)
