"""A table in TRL's or verl's layout, or as question, options and answer, to rows of `prompt` and `answer`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset

from .._utils.errors import InputError, require_known
from ..answers.choices import TEN_OPTIONS
from ..answers.transcript import Text
from .cells import Options, is_blank, options_of, prompt_of, shuffled_options, text_of
from .golds import ANSWER_FORMATS, choice_golds, open_golds
from .prompts import PromptStyle, question_of
from .roles import ColumnMapping, Roles, distractor_columns, find_roles, mapped_names
from .table import Table, squashed
from .unused_text import warn_of_unused_text


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How to read a user's table. `load_task` describes the fields."""

    columns: ColumnMapping | None = None
    answer_format: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        mapped_names(self.columns)
        if self.answer_format is not None:
            require_known("answer_format", self.answer_format, ANSWER_FORMATS)
        if self.decimal is not None:
            require_known("decimal mark", self.decimal, (".", ","))


def user_rows(table: Table, layout: Layout, style: PromptStyle, used_elsewhere: Collection[str] = ()) -> Dataset:
    """The table's rows with `prompt` and `answer`.

    The other columns are kept, for rewards that need them. If a long one is not `used_elsewhere`, the user is warned.
    """
    roles, options, shuffled_golds = _roles_and_options(table, layout.columns)
    has_one_answer = bool(shuffled_golds) and all(len(gold) == 1 for gold in shuffled_golds)
    columns: dict[str, list[Any]] = {"prompt": _prompts(table, roles, options, style, has_one_answer)}
    warn_of_unused_text(table, [*roles.columns, *used_elsewhere], columns["prompt"])
    if roles.prompt and _holds_whole_chats(roles.prompt) and not table.find("completion"):
        replies = [reply for _, reply in table.read(_split_off_reply, roles.prompt)]
        if all(replies):
            columns["completion"] = replies
    if shuffled_golds:
        columns["answer"] = shuffled_golds
    elif roles.answer and layout.answer_format == "raw":
        columns["answer"] = list(table.column(roles.answer))
    elif roles.answer and options:
        columns["answer"] = choice_golds(table, roles.answer, options, layout.answer_format)
    elif roles.answer:
        columns["answer"] = open_golds(table, roles.answer, layout.answer_format, layout.decimal)
    if roles.reasoning:
        columns["reasoning"] = list(
            table.read(lambda cell: None if is_blank(cell) else text_of(cell, "reasoning"), roles.reasoning)
        )
    # By default the reward reads A to J, and would overlook a wrong K.
    if any(len(row.texts) > len(TEN_OPTIONS) for row in options):
        columns["letters"] = ["ABCDEFGHIJKLMNOPQRSTUVWXYZ"] * len(table)
    return table.dataset(columns, renamed=roles.columns)


def questions_in(table: Table, columns: ColumnMapping | None = None) -> list[str]:
    """Each row's question with its options, in the form that rows of different files are matched by."""
    unread: dict[str, None] = {"reasoning": None}
    # With distractors the answer is one of the options, and so a part of the question.
    if not distractor_columns(table, columns or {}):
        unread["answer"] = None
    roles, options, _ = _roles_and_options(table, {**unread, **(columns or {})})
    return list(map(matchable, _prompts(table, roles, options, PromptStyle())))


def matchable(prompt: Text) -> str:
    return " ".join(question_of(prompt).split())


def read_questions(table: Table, roles: Roles) -> list[str]:
    def question(text: object, context: object = None) -> str:
        lead = "" if is_blank(context) else text_of(context, "context") + "\n"
        return lead + text_of(text, "question")

    return list(table.read(question, *filter(None, (roles.question, roles.context))))


def read_options(table: Table, roles: Roles) -> list[Options]:
    """Every row's options, or an empty list if no row has any."""
    options = list(table.read(options_of, *roles.options))
    lacking = [index for index, row in enumerate(options) if not row.texts]
    if 0 < len(lacking) < len(options):
        raise table.error(lacking[0], "there are no options, but other rows have them")
    return [] if lacking else options


def _roles_and_options(table: Table, columns: ColumnMapping | None) -> tuple[Roles, list[Options], list[str]]:
    """The columns' roles, each row's options, and each row's gold.

    There are golds only if we made the options from the answer and the distractors.
    """
    roles = find_roles(table, columns)
    golds = []
    options = read_options(table, roles)
    if roles.distractors:
        names = (str(roles.prompt or roles.question), str(roles.answer), *roles.distractors)
        options, golds = map(list, zip(*table.read(shuffled_options, *names), strict=True))
    if roles.prompt and options:
        prompts = list(table.read(prompt_of, roles.prompt))
        shown = (text in prompt for prompt, row in zip(prompts, options, strict=True) for text in row.texts)
        # The prompt column holds only the question.
        if all(isinstance(prompt, str) for prompt in prompts) and not all(shown):
            roles = replace(roles, prompt=None, question=roles.prompt)
    # A ready prompt has its own order of the options, so our shuffled letters would be wrong.
    if roles.prompt and golds:
        return replace(roles, distractors=()), [], []
    return roles, options, golds


def _prompts(
    table: Table, roles: Roles, options: list[Options], style: PromptStyle, has_one_answer: bool = False
) -> list[Text]:
    if roles.prompt is None:
        questions = read_questions(table, roles)
        return [
            style.ask(question, options[i].texts if options else (), has_one_answer)
            for i, question in enumerate(questions)
        ]
    kinds = set()

    def restyled(cell: object) -> Text:
        prompt = _split_off_reply(cell)[0] if _holds_whole_chats(str(roles.prompt)) else prompt_of(cell)
        kinds.add(isinstance(prompt, str))
        if len(kinds) > 1:
            raise InputError("the prompts must be all strings or all lists of messages")
        return style.restyle(prompt)

    return list(table.read(restyled, roles.prompt))


def _holds_whole_chats(column: str) -> bool:
    return squashed(column) in ("messages", "conversation", "conversations")


def _split_off_reply(cell: object) -> tuple[Text, list[Any]]:
    """The chat without its last turn, and that turn. It is the worked answer, which must not be in the prompt."""
    chat = prompt_of(cell)
    has_reply = not isinstance(chat, str) and len(chat) > 1 and chat[-1]["role"] == "assistant"
    return (chat[:-1], list(chat[-1:])) if has_reply else (chat, [])
