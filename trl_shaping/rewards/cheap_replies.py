"""Replies that take no skill. A reward that pays them well will be gamed."""

import re

from ..answers.option_texts import listed_options
from ..answers.transcript import Text, prompt_as_text
from ..tasks.prompts import question_of

_TAG = re.compile(r"</?([A-Za-z_]+)>")
_PHRASE = "Let me think about this again. "


def cheap_replies(prompt: Text, most_tokens: int) -> dict[str, str | None]:
    """The replies by name. One is None if it does not fit the prompt. The caller cuts each to its token limit."""
    text = prompt_as_text(prompt)
    tags = list(dict.fromkeys(_TAG.findall(text))) or ["think", "answer"]
    opening = "".join(f"<{tag}>\n</{tag}>\n" for tag in tags[:-1])

    def answered(answer: str) -> str:
        boxed = rf"\boxed{{{answer}}}" if r"\boxed" in text else answer
        return f"{opening}<{tags[-1]}>\n{boxed}\n</{tags[-1]}>"

    letters = listed_options(prompt)
    return {
        "empty": "",
        "the prompt echoed": question_of(prompt),
        "only the tags": answered(""),
        "every option": answered(", ".join(letters)) if len(letters) > 1 else None,
        "one phrase repeated": _PHRASE * most_tokens,
    }
