"""Whether words belong to a language whose negations, bounds and numbers words.toml lists."""

import re
from collections.abc import Sequence
from functools import cache

from spellchecker import SpellChecker

from ..words import UNSPACED

# Chinese, Japanese and Korean are listed too, and are known by their scripts.
_SPACED_LANGUAGES = ("en", "es", "fr", "de", "pt", "ru")


def are_in_a_known_language(words: Sequence[str]) -> bool:
    """Whether one dictionary has most of them. It lacks some forms of words, and a capitalised word may be a name."""
    spaced = [word for word in words if not re.match(f"[{UNSPACED}]", word)]
    if not spaced:
        return True
    for language in _SPACED_LANGUAGES:
        unknown = [word for word in spaced if not _is_in_dictionary(word, language)]
        if len(spaced) - len(unknown) > sum(not word.istitle() for word in unknown):
            return True
    return False


def _is_in_dictionary(word: str, language: str) -> bool:
    """It also tries the word without a plural's ending, because the Spanish dictionary has no plurals."""
    return bool(_dictionary(language).known([word, word.removesuffix("s"), word.removesuffix("es")]))


@cache
def _dictionary(language: str) -> SpellChecker:
    return SpellChecker(language)
