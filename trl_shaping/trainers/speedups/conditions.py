"""When each speed-up is exact. One runs only while the code and the settings that it depends on are known to us."""

from dataclasses import dataclass
from typing import Self

from accelerate.utils import is_peft_model
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, flash_attention_mask
from trl import GRPOTrainer

from ...sampling.finished_rows import length_dependent_rope
from ..contract import is_customised

FORWARD = "_get_per_token_logps_and_entropies"
LOSS = ("_compute_loss", "get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights")
_AROUND_LOSS = ("training_step", "_prepare_inputs", "compute_loss")
# In these, a rollout's term is proportional to its advantage, and its weight does not depend on its micro-batch.
_SUMS_OVER_ROLLOUTS = ("grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")


@dataclass(frozen=True, kw_only=True)
class LossSetup:
    """The trainer as TRL's loss would find it now. Users schedule its attributes, and libraries replace its methods."""

    beta: float
    loss_type: str
    top_entropy_quantile: float
    importance_sampling_level: str
    clip: tuple[float, float]
    has_entropy_bonus: bool
    has_aux_loss: bool
    has_token_method: bool
    is_compiled: bool
    temperature: float
    pad_to_multiple_of: int
    replaced: frozenset[str]

    @classmethod
    def of(cls, trainer: GRPOTrainer, has_token_method: bool) -> Self:
        return cls(
            beta=trainer.beta,
            loss_type=trainer.loss_type,
            top_entropy_quantile=trainer.top_entropy_quantile,
            importance_sampling_level=trainer.importance_sampling_level,
            clip=(trainer.epsilon_low, trainer.epsilon_high),
            has_entropy_bonus=trainer._entropy_bonus_enabled,
            has_aux_loss=trainer.aux_loss_enabled,
            has_token_method=has_token_method,
            is_compiled=trainer.args.torch_compile,
            temperature=trainer.temperature,
            pad_to_multiple_of=trainer.pad_to_multiple_of or 1,
            replaced=frozenset(name for name in (FORWARD, *LOSS, *_AROUND_LOSS) if is_customised(trainer, name)),
        )

    @property
    def has_trl_loss(self) -> bool:
        return self.replaced.isdisjoint(LOSS)

    @property
    def ignores_micro_batches(self) -> bool:
        """Whether a step's gradient stays the same if its rollouts change places."""
        is_plain = not (self.replaced or self.has_entropy_bonus or self.has_token_method)
        return is_plain and self.loss_type in _SUMS_OVER_ROLLOUTS


def against_all(setup: LossSetup, is_random: bool) -> str | None:
    return _first(
        (
            setup.has_aux_loss,
            "the router's auxiliary loss takes in every token. Setting router_aux_loss_coef=0 turns the speed-ups on",
        ),
        # It needs every rollout's entropy, and rounding in a packed row would split the ties of a group's first tokens.
        (setup.top_entropy_quantile < 1, "top_entropy_quantile ranks the tokens of the whole micro-batch"),
        (is_random, "dropout or noise would draw other random numbers (see disable_dropout)"),
        (setup.is_compiled, "each new batch shape would be compiled again"),
        (FORWARD in setup.replaced, "a subclass or a patch has its own forward pass"),
    )


def against_skipping(setup: LossSetup) -> str | None:
    return _first(
        (setup.beta != 0, "the KL term has a gradient at zero advantage"),
        (setup.has_entropy_bonus, "the entropy bonus has a gradient at zero advantage"),
        (setup.has_token_method, "a per-token method takes in all tokens of a micro-batch"),
        (not setup.has_trl_loss, "a subclass or a patch has its own loss"),
        (setup.loss_type not in (*_SUMS_OVER_ROLLOUTS, "bnpo"), f"the loss '{setup.loss_type}' is not known to it"),
    )


def against_packing(model: PreTrainedModel, causal_lm: PreTrainedModel) -> str | None:
    """What a comparison on the first batch could miss, since it shows only at some lengths or in a few tokens."""
    config = causal_lm.config.get_text_config()
    kernel = kernel_of(causal_lm)
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    rope = length_dependent_rope(config)
    adapters = model.peft_config.values() if is_peft_model(model) else ()
    is_known = kernel in ("sdpa", "eager") or ALL_MASK_ATTENTION_FUNCTIONS.get(kernel) is flash_attention_mask
    return _first(
        (other_layers, f"chunks or recurrent layers ({', '.join(sorted(other_layers))}) would span rollouts"),
        (not causal_lm.is_backend_compatible(), "the model does not use transformers' attention interface"),
        (kernel == "flex_attention", "flex_attention would be compiled again for each new shape"),
        (not is_known, f"the attention kernel '{kernel}' is not known to it"),
        (rope, f"{' and '.join(rope)} rotary positions depend on the batch's length"),
        (
            any(a.peft_type != "LORA" or getattr(a, "alora_invocation_tokens", None) for a in adapters),
            "the adapter is not plain LoRA",
        ),
    )


def kernel_of(causal_lm: PreTrainedModel) -> str:
    return str(causal_lm.config.get_text_config()._attn_implementation)


def _first(*cases: tuple[object, str]) -> str | None:
    for applies, reason in cases:
        if applies:
            return reason
    return None
