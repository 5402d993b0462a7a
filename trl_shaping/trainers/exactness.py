"""When a speed-up would change the update. Each function gives the first reason, or None."""

from typing import Any

from accelerate.utils import is_peft_model
from torch import nn
from trl import GRPOTrainer

# Each takes a 4D mask and position ids as given, and mixes tokens only by attention. test_speedups.py runs them all.
PACKABLE_MODELS = frozenset(
    [
        "cohere",
        "gemma",
        "gpt2",
        "gpt_neox",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    ]
)
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # the others depend on the batch's length


def why_not_skip(trainer: Any) -> str | None:
    args = trainer.args
    return _first(
        (args.beta != 0, "the KL term has a gradient at zero advantage"),
        (args.entropy_coef != 0 or args.use_adaptive_entropy, "the entropy bonus has a gradient at zero advantage"),
        (trainer._stack.token_method, "a per-token method takes in all tokens of a micro-batch"),
        (is_customised(trainer, "_compute_loss"), "a subclass has its own loss"),
    ) or _why_neither(trainer)


def why_not_share(trainer: Any, causal_lm: Any) -> str | None:
    config = causal_lm.config
    is_known = config.model_type in PACKABLE_MODELS and _source(causal_lm).startswith("transformers.")
    layer_types = getattr(config, "layer_types", None)
    has_window = set(layer_types) != {"full_attention"} if layer_types else getattr(config, "sliding_window", None)
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    adapters = trainer.model.peft_config.values() if is_peft_model(trainer.model) else ()
    return _first(
        (has_window, "the model has sliding-window or recurrent layers"),
        (not is_known, f"packing is not known to be exact for this {config.model_type} model"),
        (config._attn_implementation not in ("sdpa", "eager"), f"{config._attn_implementation} ignores a block mask"),
        (rope not in _FIXED_ROPE, f"{rope} rotary positions depend on the batch's length"),
        (
            any(a.peft_type != "LORA" or getattr(a, "alora_invocation_tokens", None) for a in adapters),
            "the adapter is not plain LoRA",
        ),
    ) or _why_neither(trainer)


def may_regroup(trainer: Any) -> bool:
    """Whether a step's loss is the same however its rollouts are dealt to micro-batches."""
    args = trainer.args
    is_per_batch = (
        args.loss_type == "bnpo" or args.entropy_coef or args.use_adaptive_entropy or trainer._stack.token_method
    )
    is_own = is_customised(trainer, "_compute_loss", "compute_loss", "_generate_and_score_completions")
    return not (is_per_batch or is_own)


def is_customised(trainer: Any, *methods: str) -> bool:
    """Whether anyone but TRL and this package defines one of these methods."""
    others = [cls for cls in type(trainer).__mro__ if cls not in GRPOTrainer.__mro__]
    owners = [trainer, *(cls for cls in others if not cls.__module__.startswith(f"{__package__}."))]
    return any(method in vars(owner) for owner in owners for method in methods)


def _why_neither(trainer: Any) -> str | None:
    return _first(
        (trainer.aux_loss_enabled, "the router's auxiliary loss takes in every token"),
        # It needs every rollout's entropy, and rounding in a packed row would split the ties of a group's first tokens.
        (trainer.args.top_entropy_quantile < 1, "top_entropy_quantile ranks the tokens of the whole micro-batch"),
        (_is_random(trainer), "dropout or noise would draw other random numbers (see disable_dropout)"),
        (trainer.args.torch_compile, "each new batch shape would be compiled again"),
        (is_customised(trainer, "_get_per_token_logps_and_entropies"), "a subclass has its own forward pass"),
    )


def _is_random(trainer: Any) -> bool:
    def rates(module: nn.Module) -> list[Any]:
        own = [getattr(module, name, 0) for name in ("dropout", "attention_dropout", "jitter_noise")]
        return [module.p] if isinstance(module, nn.Dropout) else own

    is_dropping = any(isinstance(rate, float) and rate > 0 for part in trainer.model.modules() for rate in rates(part))
    return is_dropping or trainer.args.neftune_noise_alpha is not None


def _source(model: Any) -> str:
    """The module of its class. FSDP2 puts a class of its own in front."""
    return next(cls.__module__ for cls in type(model).__mro__ if not cls.__module__.startswith("torch.distributed"))


def _first(*cases: tuple[object, str]) -> str | None:
    return next((reason for applies, reason in cases if applies), None)
