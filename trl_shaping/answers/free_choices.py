"""The option that a reply names without an answer block, as single-answer benchmarks allow."""

import re

from .choices import named_choices, read_bare_list
from .math.extraction import boxed_answer
from .option_texts import plain_text, without_option_texts
from .parts import final_reply
from .tags import answer_block
from .transcript import Text
from .words import LABELS, STATEMENTS

_STATEMENT = re.compile(
    rf"(?:(?:{LABELS}|(?<![A-Za-z])(?:correct|best) (?:option|choice))[* ]{{0,4}}(?:is\b:?|[:：])|{STATEMENTS})[\s*]*",
    re.I,
)
_END_OF_STATEMENT = re.compile(r"\n|<\||\b(?:because|since|as|which|whereas|while)\b|\. (?!~)")
_OPENING_LABEL = re.compile(r"\(?[A-Z](?:[.):]| -) ")
_ALTERNATIVE = re.compile(r"[.,] \(?or (?:maybe |perhaps |possibly )?(?=\(?[A-Z]\b)", re.IGNORECASE)
_LONGEST_STATEMENT = 4000


def extract_free_choices(completion: str, letters: str, prompt: Text | None = None) -> frozenset[str]:
    """From the answer block, else the last box, else the last "the answer is", else a reply that is only an option."""
    block = answer_block(completion)
    if block is not None:
        return named_choices(block, letters, prompt)
    text = final_reply(completion)
    boxed = without_option_texts(boxed_answer(text) or "", prompt)
    if read_bare_list(boxed, letters) or _OPENING_LABEL.match(plain_text(boxed).lstrip()):
        return named_choices(boxed, letters)
    for marker in reversed(list(_STATEMENT.finditer(text))[-10:]):
        chosen = _read_statement(text[marker.end() : marker.end() + _LONGEST_STATEMENT], letters, prompt)
        if chosen:
            return chosen
    reply = plain_text(without_option_texts(text, prompt)).strip()
    if read_bare_list(reply, letters) or (_OPENING_LABEL.match(reply) and "\n" not in reply):
        return named_choices(reply, letters)
    return frozenset()


def _read_statement(text: str, letters: str, prompt: Text | None) -> frozenset[str]:
    text = _ALTERNATIVE.sub(" or ", plain_text(without_option_texts(text, prompt)).lstrip())
    statement = _END_OF_STATEMENT.split(re.sub(r"\(or (\(?[A-Z]\)?)\)", r"or \1", text), maxsplit=1)[0]
    return named_choices(statement, letters)
