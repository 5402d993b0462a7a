"""Option sets, as models write them and as data sets store them."""

import re
import string
from collections.abc import Iterator
from itertools import islice

from .._utils.errors import InputError
from .option_texts import plain_text, without_option_texts
from .tags import answer_block
from .transcript import Text

TEN_OPTIONS = "ABCDEFGHIJ"

_LIST_ITEM = re.compile(r"""[^\s,;:.、。/&|()\[\]"'•-]+""")
_FILLER = frozenset(
    {"and", "or", "either", "both", "only", "the", "final", "correct", "is", "are"}
    | {"answer", "answers", "option", "options", "choice", "choices"}
)
_ASIDE = re.compile(r"\(([^()\n]*)\)")

# These stand in for \b, which finds no boundary between a letter and a Han character.
_START = r"(?<![A-Za-z0-9])"
_END = r"(?![A-Za-z0-9])"
_CAPITALS = re.compile(rf"{_START}(?<![A-Za-z]\.)[A-Z]+(?![A-Za-z0-9]|['’][a-z]|\.[A-Z]\.|-[a-z])")
_LOWER_CASE_LABEL = re.compile(r"^([-• ]*\(?)([a-z])(?=[.)] )", re.MULTILINE)
_LABEL_MARK = re.compile(r"(?:[.):\]]| [-–—]) (?![A-Z][.)](?: |$))(?=\S)")
_LETTERS = rf"(?:options? )?\(?[A-Z]{_END}\)?(?:(?:,|,? (?:and|or|nor)) \(?[A-Z]{_END}\)?){{0,25}}"
_REJECTED = re.compile(
    rf"{_START}(?i:not|except|excluding|neither|rather than|instead of) {_LETTERS}"
    # "A and C, B is wrong" rejects B alone: several letters take a plural verb.
    rf"|{_START}(?:[A-Z]\)? (?:is|does)|{_LETTERS} (?:are|do))(?: (?:not|wrong|incorrect|false)\b|n['’]t)"
)
_DOUBT = "or|maybe|perhaps|possibly|probably|alternatively"
_OFFER = re.compile(
    rf"(?:{_START}(?i:{_DOUBT})(?:,? (?i:{_DOUBT}|also|else|even|just|both|options?)){{0,3}},? |或者? ?)\(?"
    rf"(?P<letters>[A-Z]+|[a-z](?! [a-z])){_END}(?=(?P<word> [a-z])?)"
)
# An opening "A" is the option, and not the article, before these words.
_AFTER_AN_OPTION = (
    "and|or|is|was|are|only|alone|because|since|as|but|with|plus|seems|looks|appears|fits|holds|applies|works|matches"
    "|would|should|must|could|may|might|can|has|does"
)
_ARTICLE = re.compile(rf"(?:^|(?<=[.!?] ))A(?= (?!(?:{_AFTER_AN_OPTION})\b)[a-z])", re.MULTILINE)
_PRONOUN = re.compile(rf"{_START}I(?= (?!(?:and|or|is|are)\b)[a-z])")


def extract_choices(completion: str, letters: str = "ABCD", prompt: Text | None = None) -> frozenset[str]:
    """Read the options that a completion names in its last answer block. An unreadable answer is the empty set.

    So is a hedge, such as `B or C` or `B (maybe C)`.

    Args:
        completion: The model's text. An answer block inside its reasoning does not count.
        letters: The letters that stand for options.
        prompt: The prompt that lists the options. If it is given, letters in a copied option's text are not read, so
            `C. E. coli` is C.

    Examples:
        >>> sorted(extract_choices("<answer>A and C, not B</answer>"))
        ['A', 'C']
    """
    return read_choices(answer_block(completion) or "", letters, prompt)


def read_choices(text: str, letters: str, prompt: Text | None = None) -> frozenset[str]:
    """The options that the text commits to. A hedge, such as `B or C`, commits to none."""
    letters = letters.upper()
    text = without_option_texts(text, prompt)
    named = named_choices(text, letters)
    return frozenset() if _hedges(text, letters, named) else named


def named_choices(text: str, letters: str, prompt: Text | None = None) -> frozenset[str]:
    letters = letters.upper()
    text = without_option_texts(text, prompt)
    listed = read_bare_list(text, letters)
    if listed is None:
        listed = frozenset(_named_in_prose(plain_text(text), letters))
    return frozenset(letters) & listed


def read_bare_list(text: str, letters: str) -> frozenset[str] | None:
    """The letters of a text that is only a list, such as `A, C`, `ac` or `["A","C"]`. Otherwise None."""
    items = [item for item in _LIST_ITEM.findall(plain_text(text)) if item.lower() not in _FILLER]
    for item in items:
        is_letter = len(item) == 1 and item in string.ascii_letters
        # A lower-case run must be in order, or "bad" would be three options.
        is_run = set(item.upper()) <= set(letters) and (item.isupper() or _is_ascending(item.upper()))
        if not (is_letter or is_run):
            return None
    return frozenset("".join(items).upper()) or None


def gold_choices(gold: object) -> frozenset[str]:
    """A gold option set, from a string of letters or a collection of them."""
    parts = list(gold) if isinstance(gold, list | tuple | set | frozenset) else [gold]
    is_text = all(isinstance(part, str) for part in parts)
    options = read_bare_list(" ".join(map(str, parts)), TEN_OPTIONS) if is_text else None
    if options is None:
        raise InputError(f"The gold {gold!r} is not a set of option letters, such as 'A, C', 'AC' or ['A', 'C'].")
    return options


def option_letters(gold: frozenset[str]) -> str:
    """The letters to read when the options are not known. Too few would forgive a wrong option past the last."""
    return string.ascii_uppercase if max(gold) > TEN_OPTIONS[-1] else TEN_OPTIONS


def _hedges(text: str, letters: str, named: frozenset[str]) -> bool:
    """Whether the text names an option, and then offers another in its place."""
    if not named:
        return False
    text = _REJECTED.sub("~", plain_text(text))
    for offer in islice(_OFFER.finditer(text), len(letters)):
        offered = offer["letters"].upper()
        # In "vitamin C or D deficiency", the letter is part of an option's text.
        is_option = set(offered) <= set(letters) and (set(offered) <= named or not offer["word"])
        if is_option and named_choices(text[: offer.start()], letters) - set(offered):
            return True
    return False


def _is_ascending(run: str) -> bool:
    return list(run) == sorted(set(run))


def _named_in_prose(text: str, letters: str) -> Iterator[str]:
    text = _LOWER_CASE_LABEL.sub(lambda label: label[1] + label[2].upper(), text)
    text = _ASIDE.sub(lambda aside: aside[0] if read_bare_list(aside[1], letters) else "", text)
    for not_a_choice in (_ARTICLE, _PRONOUN, _REJECTED):
        text = not_a_choice.sub("~", text)
    for line in text.splitlines():
        # After a label such as "B. ", capitals belong to the option's text until the next label.
        in_option_text = False
        for match in _CAPITALS.finditer(line):
            run = match[0]
            if not (set(run) <= set(letters) and _is_ascending(run)):
                continue
            is_label = len(run) == 1 and _LABEL_MARK.match(line, match.end()) is not None
            is_bracketed = len(run) == 1 and line.startswith((")", "]"), match.end())
            is_last = not line[match.end() :].strip(" .")
            is_alternative = is_last and line.endswith((" or ", "~ and ", "~, "), 0, match.start())
            if is_label or is_bracketed or is_alternative or not in_option_text:
                yield from run
            in_option_text = in_option_text or is_label
