"""From a question to a prompt, and back."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass

from .._utils.errors import InputError
from .._utils.templates import check_template, fill
from ..answers.transcript import Text, message_text

# Saved reward models read questions without these, so a change to one must leave its old text in `question_of`.
CHOICE_INSTRUCTION = (
    "Select every correct option. Reason inside <think> </think>, then give the letters inside <answer> </answer>."
)
ONE_CHOICE_INSTRUCTION = (
    "Select the one correct option. Reason inside <think> </think>, then give its letter inside <answer> </answer>."
)
MATH_INSTRUCTION = "Reason step by step inside <think> </think>, then give the final answer inside <answer> </answer>."

_DIALOGUE = re.compile(r"(?:.*\n\n)?User: (.*)\nAssistant:", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class PromptStyle:
    """`load_task` describes the fields."""

    chat: bool | None = None
    template: str | None = None
    system_prompt: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.chat, bool | None) or not isinstance(self.system_prompt, str | None):
            raise InputError(f"chat must be true or false, and system_prompt text, but got {self}.")
        if self.template is not None:
            check_template("template", self.template, required=("question",), optional=("options",))

    def ask(self, question: str, options: Sequence[str] = (), has_one_answer: bool = False) -> Text:
        choice_instruction = ONE_CHOICE_INSTRUCTION if has_one_answer else CHOICE_INSTRUCTION
        template = self.template or f"{{question}}\n\n{choice_instruction if options else MATH_INSTRUCTION}"
        listed = "\n".join(f"{string.ascii_uppercase[i]}. {option}" for i, option in enumerate(options))
        if options and "{options}" not in template:
            question = f"{question}\n{listed}"
        return self._prompt(
            fill(template, question=question, options=listed), self.system_prompt, self.chat is not False
        )

    def restyle(self, prompt: Text) -> Text:
        """A ready prompt gets no instruction, and is changed only as far as the style asks."""
        if isinstance(prompt, str):
            text = fill(self.template or "{question}", question=prompt, options="")
            return self._prompt(text, self.system_prompt, True) if self.chat else _joined(self.system_prompt, text)
        if self.chat is not False and self.template is None and self.system_prompt is None:
            return prompt
        if [message["role"] for message in prompt] not in (["user"], ["system", "user"]):
            raise InputError("a chat of several turns cannot take chat=False, a template or a system_prompt")
        system = self.system_prompt
        if system is None and len(prompt) > 1:
            system = message_text(prompt[0])
        text = fill(self.template or "{question}", question=message_text(prompt[-1]), options="")
        return self._prompt(text, system, self.chat is not False)

    def _prompt(self, text: str, system: str | None, is_chat: bool) -> Text:
        if is_chat:
            messages = [{"role": "system", "content": system}] if system else []
            return [*messages, {"role": "user", "content": text}]
        # Without a turn to take, a base model carries on writing the question.
        return _joined(system, text if self.template else f"User: {text}\nAssistant:")


def question_of(prompt: Text) -> str:
    """The text, or the last user message, without what our default template puts around the question."""
    if not isinstance(prompt, str):
        asked = [message for message in prompt if message.get("role") == "user"] or prompt
        prompt = message_text(asked[-1])
    text = prompt.strip().removesuffix("<think>").rstrip()
    if text.endswith("\nAssistant:") and (dialogue := _DIALOGUE.fullmatch(text)):
        text = dialogue[1]
    for instruction in (CHOICE_INSTRUCTION, ONE_CHOICE_INSTRUCTION, MATH_INSTRUCTION):
        text = text.removesuffix(instruction)
    return text.strip()


def _joined(system: str | None, text: str) -> str:
    return f"{system}\n\n{text}" if system else text
