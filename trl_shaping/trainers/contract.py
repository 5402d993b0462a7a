"""The private members of TRL and transformers that the trainers rely on. test_contract.py checks how they act."""

import inspect
from collections.abc import Iterable
from types import FunctionType, ModuleType

import transformers
import trl

from .._utils.errors import InputError

SUPPORTED_TRL = "trl>=1.17.1,<1.21"

# We override or call these methods, and rely on their first parameters.
METHODS = {
    "_generate_and_score_completions": ("inputs",),
    "_generate": ("prompts",),
    "_generate_single_turn": ("prompt_ids", "images"),
    "_tool_call_loop": ("prompts",),
    "_calculate_rewards": ("inputs", "prompts", "completions", "completion_ids_list"),
    "_log_completion_extra": ("column", "values"),
    "_prepare_inputs": ("generation_batch",),
    "_compute_loss": ("model", "inputs"),
    "_get_per_token_logps_and_entropies": (
        "model",
        "input_ids",
        "attention_mask",
        "logits_to_keep",
        "batch_size",
        "compute_entropy",
    ),
    "_get_train_sampler": ("dataset",),
    "_get_dataloader": ("dataset",),
    "_run_epoch": ("model", "epoch", "train_dataloader"),
    "_maybe_log_save_evaluate": ("tr_loss",),
    "_save_checkpoint": ("model", "trial"),
    "_save_rng_state": ("output_dir",),
    "_get_output_dir": ("trial",),
}
ATTRIBUTES = (
    "_name",
    "_tag_names",
    "_tokenizer",
    "_metrics",
    "_logs",
    "_pending_metrics",
    "_pending_extra_logs",
    "_dist",
    "_buffered_inputs",
    "_step",
    "epsilon_low",
    "epsilon_high",
    "aux_loss_enabled",
    "_entropy_bonus_enabled",
    "eos_token_ids",
    "reward_weights",
    "reward_func_names",
    "reward_processing_classes",
)
# transformers sets these only once training has begun.
LOOP_ATTRIBUTES = ("_tr_loss", "_globalstep_last_logged")
VLLM_ATTRIBUTES = ("generate", "generation_kwargs", "logprobs", "mode", "model", "structured_outputs_regex")
CONFIG_ATTRIBUTES = ("_n_gpu",)
ASYNC_ATTRIBUTES = ("_epoch_stop_groups", "rollout_worker")
ASYNC_WORKER_ATTRIBUTES = ("_loop_kwargs",)
ASYNC_LOOP_METHODS = ("_score_group", "_calculate_rewards", "compute_advantages", "_push_metrics", "_run", "_run_loops")
ASYNC_LOOP_ATTRIBUTES = ("_rates", "_groups_to_score")
# The decorators that TRL puts on its own methods come from these modules.
_DECORATORS = ("trl.extras.profiling", "torch.utils._contextlib")


class UnsupportedTRLError(RuntimeError):
    def __init__(self, fault: str) -> None:
        super().__init__(
            f"trl-shaping cannot run on TRL {trl.__version__} with transformers {transformers.__version__}, because "
            f"{fault}. Install a supported release: pip install '{SUPPORTED_TRL}'"
        )


def require_methods() -> None:
    """An override of a method that is gone would never run, and the trainer would be plain GRPO."""
    for name, expected in METHODS.items():
        method = getattr(trl.GRPOTrainer, name, None)
        if method is None:
            raise UnsupportedTRLError(f"GRPOTrainer has no {name}")
        found = tuple(inspect.signature(method).parameters)[1 : len(expected) + 1]
        # Another library may have wrapped the method, which then takes `*args`.
        if found != expected and "args" not in found:
            raise UnsupportedTRLError(f"GRPOTrainer.{name} takes {found} and not {expected}")


def require_attributes(owner: object, names: Iterable[str]) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise UnsupportedTRLError(f"{type(owner).__name__} has no {name}")


def is_customised(trainer: object, name: str) -> bool:
    """Whether a subclass, the instance or a patch on one of the libraries' classes has other code for this method."""
    classes = type(trainer).__mro__
    libraries = next(cls for cls in classes if cls.__module__ == f"{__package__}.shaped").__mro__
    if name in vars(trainer):
        return True
    for cls in classes:
        if name in vars(cls) and (cls not in libraries or not _is_from(cls.__module__, vars(cls)[name])):
            return True
    return False


def _is_from(module: str, method: object) -> bool:
    """Whether the method's code was compiled in that module.

    Its name is no proof, since `functools.wraps` copies that.
    """
    method = method.__func__ if isinstance(method, staticmethod) else method
    if type(method) is not FunctionType or method.__code__.co_filename != method.__globals__.get("__file__"):
        return False
    if method.__globals__["__name__"] in _DECORATORS:
        return _is_from(module, getattr(method, "__wrapped__", None))
    return bool(method.__globals__["__name__"] == module)


def async_trl() -> ModuleType:
    """TRL's module with the async trainer, once it is seen to have the methods that our rollout loop overrides."""
    if not hasattr(trl, "AsyncGRPOTrainer"):
        raise InputError(f"The async trainer needs TRL 1.20, but this is {trl.__version__}. Run: pip install -U trl")
    from trl.trainer import async_grpo_trainer

    for name in ASYNC_LOOP_METHODS:
        if not hasattr(getattr(async_grpo_trainer, "AsyncRolloutLoop", None), name):
            raise UnsupportedTRLError(f"it has no AsyncRolloutLoop.{name}")
    return async_grpo_trainer
