"""A reward model on disk: a sequence classifier, or an adapter for one, and a description of its heads and input."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, find_adapter_config_file

from .._utils.errors import InputError
from .._utils.loading import apart_from_training
from ..runs.versions import require_readable

FORMAT_VERSION = 1
CONFIG_KEY = "process_reward"
# A config.json beside an adapter would make transformers look there for the base model's weights.
ADAPTER_DESCRIPTION = "process_reward.json"


@dataclass(frozen=True)
class Description:
    # There is one teacher for each head, in the order of the heads.
    teachers: list[str]
    input_template: str
    max_length: int | None

    @classmethod
    def from_dict(cls, checkpoint: str, stored: dict[str, Any]) -> Self:
        require_readable(checkpoint, stored.get("format_version"), FORMAT_VERSION)
        return cls(stored["teachers"], stored["input_template"], stored["max_length"])

    def as_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def write_into(self, config: PreTrainedConfig, pad_token_id: int) -> None:
        setattr(config, CONFIG_KEY, self.as_dict())
        config.id2label = dict(enumerate(self.teachers))
        config.label2id = {teacher: head for head, teacher in enumerate(self.teachers)}
        config.problem_type = "regression"
        # The model finds a row's last token by this id.
        config.get_text_config().pad_token_id = pad_token_id

    def save_beside_adapter(self, folder: Path) -> None:
        (folder / ADAPTER_DESCRIPTION).write_text(json.dumps(self.as_dict(), indent=2) + "\n")


def read_description(checkpoint: str, trust_remote_code: bool = False) -> Description:
    try:
        if find_adapter_config_file(checkpoint):
            stored = json.loads(Path(cached_file(checkpoint, ADAPTER_DESCRIPTION)).read_text())
        else:
            config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=trust_remote_code)
            stored = getattr(config, CONFIG_KEY, None)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the reward model '{checkpoint}': {error}") from error
    if stored is None:
        raise InputError(
            f"'{checkpoint}' is not a process reward model: its config has no '{CONFIG_KEY}' entry. "
            "Train one with `trl-shaping reward-model` or ProcessRewardTrainer."
        )
    return Description.from_dict(checkpoint, stored)


def load_reward_model(
    checkpoint: str, trust_remote_code: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The whole model on the CPU, frozen and in eval mode, and its tokenizer."""
    description = read_description(checkpoint, trust_remote_code)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=trust_remote_code)
    options = {"dtype": "auto", "trust_remote_code": trust_remote_code}
    with apart_from_training():
        if find_adapter_config_file(checkpoint):
            model = _merged(checkpoint, len(description.teachers), options)
        else:
            model, report = AutoModelForSequenceClassification.from_pretrained(
                checkpoint, output_loading_info=True, **options
            )
            # transformers would fill missing weights with random ones.
            if report["missing_keys"]:
                raise InputError(f"'{checkpoint}' lacks the weights {', '.join(sorted(report['missing_keys'])):.200}.")
    description.write_into(model.config, tokenizer.pad_token_id)
    return model.eval().requires_grad_(False), tokenizer


def cast_backbone(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """The heads stay in float32. Their scores are cosines near 0.9, where bfloat16 has steps of 0.004."""
    # The buffers are left alone, since rotary positions need float32.
    for weight in model.base_model.parameters():
        weight.data = weight.data.to(dtype)
    for part in model.children():
        if part is not model.base_model:
            part.float().register_forward_pre_hook(lambda module, args: (args[0].float(), *args[1:]))


def _merged(adapter: str, heads: int, options: dict[str, Any]) -> PreTrainedModel:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(adapter)
    base = AutoModelForSequenceClassification.from_pretrained(
        config.base_model_name_or_path,
        revision=config.revision,
        num_labels=heads,
        # A small update would be lost if it were added in half precision.
        **options | {"dtype": "float32"},
    )
    return PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
