"""Finding the text of a row's options, as its prompt lists them, in an answer that copies them."""

import re
import unicodedata
from collections import defaultdict
from functools import lru_cache
from itertools import takewhile
from string import ascii_uppercase

from .transcript import Text, prompt_as_text

_MARKUP = re.compile(r"\\[A-Za-z]+|[\\{}$*_`]|\bN/A\b|\bn/a\b")
_LABEL = r"[(\[]?([A-Z]) ?(?:[.):\]]| [-–—]) *"
_LABEL_IN_ANSWER = re.compile(rf"(?<![A-Za-z0-9]){_LABEL}")
_LABEL_OF_A_LINE = re.compile(rf"^(?:[-•] )?{_LABEL}", re.MULTILINE)
_LABEL_IN_A_LINE = re.compile(rf"(?<!\S){_LABEL}")


def plain_text(text: str) -> str:
    """Without LaTeX commands and Markdown, and with single spaces."""
    text = _MARKUP.sub(" ", unicodedata.normalize("NFKC", text).replace("*", ""))
    return "\n".join(" ".join(line.split()) for line in text.splitlines())


def without_option_texts(answer: str, prompt: Text | None) -> str:
    """The answer with `~` in place of an option's own text wherever that follows the option's label."""
    if not prompt or not _LABEL_IN_ANSWER.search(text := plain_text(answer)):
        return answer
    options = _options(prompt_as_text(prompt))
    kept = []
    position = 0
    while label := _LABEL_IN_ANSWER.search(text, position):
        start = label.end()
        copied = 0
        for option in options.get(label[1], ()):
            if _stands_at(text, start, option):
                copied = len(option)
                break
        kept += [text[position : label.start()], f"{label[1]}. ~" if copied else label[0]]
        position = start + copied
    return "".join([*kept, text[position:]])


def listed_options(prompt: Text) -> list[str]:
    """The letters from A on that the prompt has an option for."""
    return list(takewhile(_options(prompt_as_text(prompt)).__contains__, ascii_uppercase))


def _stands_at(text: str, start: int, option: str) -> bool:
    end = start + len(option)
    return text[start:end].replace("\n", " ").lower() == option and not text[end : end + 1].isalnum()


@lru_cache(maxsize=256)
def _options(prompt: str) -> dict[str, list[str]]:
    """For each letter, what its option's text may be, in lower case and with the longest first.

    An option ends before the next letter's label. The last one has no such end, so each of its lines may be its last.
    """
    text = plain_text(prompt)
    labels = list(_LABEL_OF_A_LINE.finditer(text))
    if not {"A", "B"} <= {label[1] for label in labels}:
        labels = list(_LABEL_IN_A_LINE.finditer(text))
    options: dict[str, list[str]] = defaultdict(list)
    next_start: dict[str, int] = {}
    for label in reversed(labels):
        next_letter = chr(ord(label[1]) + 1)
        lines = text[label.end() : next_start.get(next_letter)].lower().split("\n", 50)
        options[label[1]] += [" ".join(lines[: count + 1]).rstrip(" .,;") for count in range(len(lines))]
        next_start[label[1]] = label.start()
    return {letter: sorted(filter(None, texts), key=len, reverse=True) for letter, texts in options.items()}
