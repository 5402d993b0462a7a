"""The model to train: a sequence classifier with one output for each teacher."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any

from accelerate.utils import is_peft_model
from peft import PeftConfig, TaskType, get_peft_model
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.quantization_config import QuantizationConfigMixin
from trl.trainer.utils import create_model_from_path

from .._utils.errors import InputError
from .config import ProcessRewardConfig


def build_model(
    model: str | PreTrainedModel,
    heads: int,
    args: ProcessRewardConfig,
    peft_config: PeftConfig | None,
    quantization_config: QuantizationConfigMixin | None,
) -> tuple[PreTrainedModel, bool]:
    """The model, and whether its heads are new."""
    new_weights: Collection[str] = ()
    options = args._loading_options
    if isinstance(model, str):
        model, new_weights = _load(model, heads, args, options, quantization_config)
    elif "Classification" not in _class_name(model) or model.config.num_labels != heads:
        raise InputError(
            f"The data has {heads} teachers, so the model must be a sequence classifier with num_labels={heads}, but "
            f"it is a {_class_name(model)} with {model.config.num_labels}. Pass the model's name to have it built."
        )
    if peft_config is None:
        if is_peft_model(model) and model.active_peft_config.task_type != TaskType.SEQ_CLS:
            raise InputError('The PEFT model must have task_type="SEQ_CLS", or its heads are not trained or saved.')
        return model, bool(new_weights)
    if is_peft_model(model):
        raise InputError("The model already has an adapter. Pass either a PEFT model or a peft_config.")
    peft_config = deepcopy(peft_config)
    # With this task type, PEFT trains and saves the heads too.
    peft_config.task_type = TaskType.SEQ_CLS
    # Some classifiers have new layers under the heads, which the base checkpoint could not give back.
    new_modules = {name.rpartition(".")[0] for name in new_weights}
    peft_config.modules_to_save = sorted({*(peft_config.modules_to_save or ()), *new_modules}) or None
    # ZeRO-3 gathers small weights into one buffer of one dtype, so the adapter must keep its base's (TRL issue 6089).
    is_zero3 = args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3
    upcasts = not is_zero3 or getattr(model, "is_quantized", False)
    model = get_peft_model(model, peft_config, revision=options.get("revision"), autocast_adapter_dtype=upcasts)
    return model, bool(new_weights)


def context_window(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The tokenizer's limit counts too, since RoBERTa has two positions that no token can take."""
    limits = (getattr(model.config.get_text_config(), "max_position_embeddings", None), tokenizer.model_max_length)
    return min((limit for limit in limits if limit and 0 < limit < 10**9), default=None)


def _load(
    name: str,
    heads: int,
    args: ProcessRewardConfig,
    options: dict[str, Any],
    quantization_config: QuantizationConfigMixin | None,
) -> tuple[PreTrainedModel, Collection[str]]:
    options = {"dtype": "float32", "trust_remote_code": args.trust_remote_code, "device_map": None} | options
    if quantization_config is not None:
        options |= {"quantization_config": quantization_config, "device_map": {"": args.device}}
    model, report = create_model_from_path(
        name, AutoModelForSequenceClassification, **options, num_labels=heads, output_loading_info=True
    )
    return model, report["missing_keys"]


def _class_name(model: PreTrainedModel) -> str:
    return type(model.get_base_model() if is_peft_model(model) else model).__name__
