"""The teacher of a method such as `distill`. It gives its log-prob of each sampled token, once for each batch."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from trl.models import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from .._utils.errors import InputError, errors_without_secrets
from ..sampling.checkpoints import loading_model

_SHARED_LOADING = ("dtype", "attn_implementation", "token", "device_map")


@dataclass(frozen=True)
class LocalTeacher:
    """`model` is wrapped and sharded as TRL's reference model is, and `causal_lm` is the model inside."""

    model: Any
    causal_lm: Any

    def logps(self, batch: Mapping[str, Any], forward: Callable[..., Any], batch_size: int) -> Tensor:
        """`forward` is the trainer's log-prob pass, which packs and holds no full logits."""
        ids, mask = (torch.cat([batch[f"prompt_{key}"], batch[f"completion_{key}"]], 1) for key in ("ids", "mask"))
        support = {key: batch[key] for key in ("sampling_mask",) if key in batch}
        with torch.no_grad():
            logps: Tensor = forward(self.model, ids, mask, batch["completion_ids"].size(1), batch_size, **support)[0]
        return logps.float()


class ServerTeacher:
    model = causal_lm = None

    def __init__(self, url: str, tokenizer: Any, temperature: float) -> None:
        from trl.generation.vllm_client import VLLMClient

        if temperature != 1:
            raise InputError(
                f"A vLLM server scores given tokens at temperature 1 only, but the run samples at {temperature}. "
                "Set temperature to 1, or name a model as the teacher."
            )
        self._url = url
        ids = list(range(len(tokenizer)))
        with errors_without_secrets(url):
            self._client = VLLMClient(base_url=url.rstrip("/").removesuffix("/v1"), connection_timeout=60)
            reply = self._client.session.post(f"{self._client.base_url}/detokenize", json={"tokens": ids})
        if not reply.ok or reply.json()["prompt"].split() != tokenizer.decode(ids).split():
            raise _other_vocabulary(f"the server decodes the policy's ids to other text (status {reply.status_code})")

    def logps(self, batch: Mapping[str, Any], forward: Callable[..., Any], batch_size: int) -> Tensor:
        mask = batch["completion_mask"].bool()
        logps, rows = torch.zeros(mask.shape, device=mask.device), mask.any(1).nonzero()[:, 0].tolist()
        prompts = [batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist() for row in rows]
        whole = [ids + batch["completion_ids"][row][mask[row]].tolist() for ids, row in zip(prompts, rows, strict=True)]
        if rows:
            with errors_without_secrets(self._url):
                reply = self._client.get_sequence_logprobs(whole, list(map(len, prompts)), 1, chunk_size=batch_size)
            logps[mask] = logps.new_tensor([token[0] for row in reply["actual_logprobs"] for token in row])
        return logps


def load_teacher(
    teacher: Any, *, policy: Any, tokenizer: Any, args: Any, accelerator: Any
) -> LocalTeacher | ServerTeacher:
    """From a model, its name or a server's URL. `policy` is the policy without its wrappers."""
    if isinstance(teacher, str) and teacher.startswith(("http://", "https://")):
        return ServerTeacher(teacher, tokenizer, args.temperature)
    if isinstance(teacher, str):
        loading = {"dtype": policy.dtype, "attn_implementation": policy.config._attn_implementation}
        loading |= {key: value for key, value in (args.model_init_kwargs or {}).items() if key in _SHARED_LOADING}
        loading |= {"device_map": None} if accelerator.num_processes > 1 else {}
        with loading_model(teacher):
            _require_vocabulary(teacher, tokenizer)  # before the weights load
            teacher = create_model_from_path(teacher, trust_remote_code=args.trust_remote_code, **loading)
    elif not isinstance(teacher, torch.nn.Module):
        raise InputError(f"A teacher is a model, its name or the URL of a vLLM server, but got {teacher!r:.100}.")
    else:
        _require_vocabulary(str(teacher.name_or_path), tokenizer)
    if (size := teacher.config.get_text_config().vocab_size) < min(
        len(tokenizer), policy.config.get_text_config().vocab_size
    ):
        raise _other_vocabulary(f"it has {size} tokens, and the policy has {len(tokenizer)}")
    add_fused_lm_head(teacher.eval(), temperature=args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
    if accelerator.state.deepspeed_plugin:
        return LocalTeacher(prepare_deepspeed(teacher, accelerator), teacher)
    if getattr(accelerator.state, "fsdp_plugin", None):
        return LocalTeacher(prepare_fsdp(teacher, accelerator), teacher)
    return LocalTeacher(accelerator.prepare_model(teacher, evaluation_mode=True), teacher)


def _require_vocabulary(name: str, tokenizer: Any) -> None:
    """A model with no tokenizer beside it can be checked only by its size."""
    theirs: dict[str, int] = {}
    with suppress(OSError, ValueError):
        theirs = AutoTokenizer.from_pretrained(name).get_vocab() if name else {}
    ours = tokenizer.get_vocab()
    if len(theirs) > 1 and (token := next((token for token in ours if theirs.get(token) != ours[token]), None)):
        raise _other_vocabulary(f"the policy's token {token!r} has the id {ours[token]}, and in it {theirs.get(token)}")


def _other_vocabulary(cause: str) -> InputError:
    return InputError(f"The teacher has another vocabulary than the policy: {cause}.")
