"""The `train-async` job."""

from trl import ModelConfig

from .._utils.errors import InputError
from .._utils.settings import Config
from ..tasks.splits import MixedDataArguments
from ..trainers.async_config import AsyncShapedGRPOConfig
from ..trainers.asynchronous.trainer import AsyncShapedGRPOTrainer
from .running import FolderArguments, record_settings, train_and_save, trainer_arguments, training_settings
from .training import ShapingArguments, shaping_inputs

SETTINGS = (ShapingArguments, MixedDataArguments, FolderArguments, ModelConfig, AsyncShapedGRPOConfig)


def train_async(config: Config = None, **keys: object) -> AsyncShapedGRPOTrainer:
    """Train a policy with TRL's async trainer, which samples from a running vLLM server, and return the trainer.

    Args:
        config: A YAML file, or a mapping of keys.
        **keys: The keys of `train` for methods, rewards and data, and those of TRL's `AsyncGRPOConfig`. They win over
            the config.
    """
    shaping, data, folder, model, args = training_settings(SETTINGS, config, keys)
    inputs = shaping_inputs(shaping, data, model, args)
    arguments = trainer_arguments(model, args)
    rows = inputs["train_dataset"]
    unsupported = {
        "take a rollout_func": inputs.get("rollout_func"),
        "evaluate while it trains": inputs.pop("eval_dataset"),
        "quantise the model": arguments.pop("quantization_config"),
        "change the attention kernel": args.model_init_kwargs.pop("attn_implementation"),
        "take prompts that are not chats": rows is not None and isinstance(next(iter(rows))["prompt"], str),
    }
    for wish, is_asked in unsupported.items():
        if is_asked:
            raise InputError(f"TRL's async trainer cannot {wish}.")
    trainer = AsyncShapedGRPOTrainer(**inputs, **arguments)
    record_settings(trainer, shaping, data, folder, model)
    return train_and_save(trainer)
