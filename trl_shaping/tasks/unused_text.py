"""Noticing a column that may be a part of the question, such as a story, but is in no prompt."""

import logging
import re
from collections.abc import Collection
from itertools import islice

from .._utils.errors import printable
from .._utils.names import as_list
from ..answers.transcript import Text, prompt_as_text
from .table import Table, squashed

logger = logging.getLogger(__name__)

_ROWS_TO_SAMPLE = 200
_READ_LATER = ("solution", "completion")  # by rewards and by `sft`
_WORD = re.compile(r"[\u3040-\u9fff]{2}|\S+")  # Chinese and Japanese have no spaces
_MANY_WORDS = 7


def warn_of_unused_text(table: Table, used: Collection[str], prompts: list[Text]) -> None:
    shown = [set(_WORD.findall(prompt_as_text(prompt))) for prompt in prompts[:_ROWS_TO_SAMPLE]]

    def is_long_and_unshown(name: str) -> bool:
        cells = (
            " ".join(p for p in as_list(cell) if isinstance(p, str)) for cell in islice(table.column(name), len(shown))
        )
        rows = zip(map(_WORD.findall, cells), shown, strict=True)
        return (
            sum(len(words) >= _MANY_WORDS and not set(words) <= in_prompt for words, in_prompt in rows)
            > len(shown) / 10
        )

    unused = [name for name in table.names if name not in used and squashed(name) not in _READ_LATER]
    if long := list(filter(is_long_and_unshown, unused)):
        logger.warning(
            "'%s' has long text that is in no prompt: %s. If it is a part of the question, pass "
            "columns={'question': ..., 'context': %r}.",
            table.source,
            printable(", ".join(long)),
            long[0],
        )
