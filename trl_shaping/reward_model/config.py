"""The reward model trainer's config. A checkpoint's `training_args.bin` refers to it by this module's name."""

from dataclasses import dataclass
from typing import Any, ClassVar

from trl.trainer.base_config import _BaseConfig

from .._utils.errors import InputError
from .._utils.settings import setting
from .inputs import DEFAULT_INPUT_TEMPLATE, check_input_template


@dataclass
class ProcessRewardConfig(_BaseConfig):
    """The settings of `ProcessRewardTrainer`. It also takes every setting of transformers' `TrainingArguments`.

    Args:
        learning_rate: The initial learning rate.
        teachers: The heads' names, for data that has no `teachers` column.
        input_template: The model's input, with {question} and {reasoning}. Of a chat prompt, the question is the last
            user message.
        max_length: A longer input loses its middle, with a warning. The default is the model's window.
        disable_dropout: Turn off the model's dropout.
        model_init_kwargs: Arguments for the model's `from_pretrained`.
        trust_remote_code: Allow a model that brings its own code.
    """

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [*_BaseConfig._VALID_DICT_FIELDS, "model_init_kwargs"]

    learning_rate: float = setting(2e-5, "The initial learning rate.")
    teachers: list[str] | None = setting(None, "The heads' names, for data that has no 'teachers' column.")
    input_template: str = setting(DEFAULT_INPUT_TEMPLATE, "The model's input, with {question} and {reasoning}.")
    max_length: int | None = setting(None, "A longer input loses its middle. By default, the model's window.")
    disable_dropout: bool = setting(True, "Turn off the model's dropout.")
    model_init_kwargs: dict[str, Any] | str | None = setting(None, "Arguments of `from_pretrained`.")
    trust_remote_code: bool = setting(False, "Allow a model that brings its own code.")

    @property
    def _loading_options(self) -> dict[str, Any]:
        """`model_init_kwargs`, which is JSON text only until `__post_init__` has read a flag."""
        return dict(self.model_init_kwargs) if isinstance(self.model_init_kwargs, dict) else {}

    def __post_init__(self) -> None:
        check_input_template(self.input_template)
        if self.max_length is not None and self.max_length < 2:
            raise InputError(f"max_length must be at least 2, but got {self.max_length}.")
        super().__post_init__()
