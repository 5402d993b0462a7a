"""Noticing a column that may be a part of the question, such as a story, but is in no prompt."""

import logging
import re
from collections.abc import Collection

from .._utils.errors import printable
from .._utils.names import as_list
from ..answers.transcript import Text, prompt_as_text
from .table import Table, squashed

logger = logging.getLogger(__name__)

_ROWS_TO_SAMPLE = 200
# Rewards and `sft` read these columns, so they need not be in a prompt.
_READ_LATER = ("solution", "completion")
# Chinese and Japanese have no spaces.
_WORD = re.compile(r"[\u3040-\u9fff]{2}|\S+")
_MANY_WORDS = 7


def warn_of_unused_text(table: Table, used: Collection[str], prompts: list[Text]) -> None:
    shown = [set(_WORD.findall(prompt_as_text(prompt))) for prompt in prompts[:_ROWS_TO_SAMPLE]]

    def is_long_and_unshown(name: str) -> bool:
        count = 0
        for cell, in_prompt in zip(table.column(name), shown, strict=False):
            text = " ".join(part for part in as_list(cell) if isinstance(part, str))
            words = _WORD.findall(text)
            if len(words) >= _MANY_WORDS and not set(words) <= in_prompt:
                count += 1
        return count > len(shown) / 10

    unused = [name for name in table.names if name not in used and squashed(name) not in _READ_LATER]
    long = list(filter(is_long_and_unshown, unused))
    if long:
        logger.warning(
            "'%s' has long text that is in no prompt: %s. If it is a part of the question, pass "
            "columns={'question': ..., 'context': %r}.",
            table.origin,
            printable(", ".join(long)),
            long[0],
        )
