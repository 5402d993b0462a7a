"""A teacher that runs beside the policy."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.utils import is_peft_model
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import GRPOConfig
from trl.models import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from ..._utils.names import as_list, named_parameters
from ..._utils.sharding import reshard
from ...sampling.checkpoints import adapter_config, base_model, end_of_turn, load_tokenizer, loading_model
from ..speedups.flat_row import PaddedBatch
from .vocabulary import other_vocabulary, require_same_ids, scoring_ends_together

# This is the trainer's pass for log-probs, which never holds the full logits.
ScorePass = Callable[[nn.Module, PaddedBatch], Tensor]
_SHARED_LOADING = ("dtype", "attn_implementation", "token", "device_map")


@dataclass(frozen=True)
class LocalTeacher:
    """`model` is wrapped and sharded as the run's backend needs, and `causal_lm` is the model inside."""

    model: nn.Module
    causal_lm: PreTrainedModel
    end_ids: list[int]

    @property
    def vocabulary_size(self) -> int:
        return int(self.causal_lm.config.get_text_config().vocab_size)

    def logps(self, batch: PaddedBatch, score: ScorePass) -> Tensor:
        # TRL counts positions from the padding on, which a model with absolute positions would misread.
        prompt_lengths = batch.attention_mask[:, : -batch.completion_width].sum(1)
        with (
            self.model.register_forward_pre_hook(self._add_positions, with_kwargs=True),
            scoring_ends_together(self.model, self.end_ids),
        ):
            logps = score(self.model, batch._replace(prompt_widths=prompt_lengths))
        reshard(self.model)
        return logps

    def _add_positions(
        self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]] | None:
        if "position_ids" in kwargs or "position_ids" not in named_parameters(type(self.causal_lm).forward):
            return None
        return args, kwargs | {"position_ids": (kwargs["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def load_local_teacher(
    teacher: str | PreTrainedModel,
    *,
    policy: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    end_ids: Sequence[int],
    args: GRPOConfig,
    accelerator: Accelerator,
) -> LocalTeacher:
    """From a model or its name. `policy` is the policy without its wrappers, and `end_ids` end its completions."""
    own_tokenizer = _tokenizer_beside(teacher if isinstance(teacher, str) else str(teacher.name_or_path))
    # The tokenizers are compared before the weights load.
    if own_tokenizer is not None:
        require_same_ids(tokenizer.get_vocab(), own_tokenizer.get_vocab())
    if isinstance(teacher, str):
        teacher = _loaded(teacher, policy, args, accelerator)
    causal_lm = teacher.get_base_model() if is_peft_model(teacher) else teacher
    size = causal_lm.config.get_text_config().vocab_size
    if size < min(len(tokenizer), policy.config.get_text_config().vocab_size):
        raise other_vocabulary(f"it has {size} tokens, and the policy has {len(tokenizer)}")

    ends = {*end_ids, *as_list(causal_lm.generation_config.eos_token_id)}
    if own_tokenizer is not None:
        ends |= {own_tokenizer.eos_token_id, end_of_turn(own_tokenizer)}
    add_fused_lm_head(causal_lm, temperature=args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
    known_ends = sorted(token for token in ends if token is not None and token < size)
    return LocalTeacher(_prepared(teacher.eval(), causal_lm, accelerator), causal_lm, known_ends)


def _tokenizer_beside(name: str) -> PreTrainedTokenizerBase | None:
    """A model that was saved with no tokenizer can be checked only by its size."""
    with suppress(OSError, ValueError):
        if name and len(tokenizer := load_tokenizer(name)) > 1:
            return tokenizer
    return None


def _loaded(
    name: str, policy: PreTrainedModel, args: GRPOConfig, accelerator: Accelerator
) -> PreTrainedModel | PeftModel:
    options = {"dtype": policy.dtype, "attn_implementation": policy.config._attn_implementation}
    options |= {key: value for key, value in (args.model_init_kwargs or {}).items() if key in _SHARED_LOADING}
    if accelerator.num_processes > 1:
        options["device_map"] = None
    # An adapter is drawn at random before it is read.
    with loading_model(name), torch.random.fork_rng(devices=[]):
        model: nn.Module = create_model_from_path(base_model(name), trust_remote_code=args.trust_remote_code, **options)
        return PeftModel.from_pretrained(model, name) if adapter_config(name) else model


def _prepared(teacher: nn.Module, causal_lm: PreTrainedModel, accelerator: Accelerator) -> nn.Module:
    if accelerator.state.deepspeed_plugin:
        return prepare_deepspeed(teacher, accelerator)
    fsdp = getattr(accelerator.state, "fsdp_plugin", None)
    if fsdp is None:
        return accelerator.prepare_model(teacher, evaluation_mode=True)
    # TRL makes a model one unit, which would be gathered whole for each pass.
    if fsdp.fsdp_version == 2:
        for module in reversed(list(causal_lm.modules())):
            if type(module).__name__ in (causal_lm._no_split_modules or ()):
                prepare_fsdp(module, accelerator)
    return prepare_fsdp(teacher, accelerator)
