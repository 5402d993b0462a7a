"""The papers' data sets, from the tables in which they are published or passed around."""

import logging
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tqdm.auto import tqdm

from .._utils.errors import InputError, require_column
from ..answers.math.extraction import gold_math_answer
from .cells import Options, options_of, prompt_of, text_of
from .golds import bare_gold, choice_golds
from .layouts import read_options, read_questions
from .prompts import question_of
from .roles import Roles, find_roles
from .rows import Item
from .table import Table

logger = logging.getLogger(__name__)

_DAPO_INSTRUCTIONS = re.compile(
    r"\ASolve the following math problem step by step\.[^\n]*\n\n|\n\nRemember to put your answer [^\n]*\Z"
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_LISTED_OPTION = re.compile(r"^([A-Z1-9])\) ", re.MULTILINE)


def dapo_items(tables: Sequence[Table], split: str) -> list[Item]:
    """Each distinct prompt once, without those whose copies have different golds."""

    def row(prompt: object, gold: object) -> tuple[str, str]:
        prompt = prompt_of(prompt)
        return prompt if isinstance(prompt, str) else prompt[-1]["content"], bare_gold(gold)

    golds = defaultdict(set)
    for table in tables:
        roles, answer = _roles(table)
        rows = table.read(row, str(roles.prompt or roles.question), answer)
        for prompt, gold in tqdm(rows, desc="Reading dapo_math", total=len(table), delay=2):
            golds[prompt].add(gold)
    items = [Item(_DAPO_INSTRUCTIONS.sub("", text).strip(), *gold) for text, gold in golds.items() if len(gold) == 1]
    if len(items) < len(golds):
        logger.warning("dapo_math: left out %d problems whose copies have different golds.", len(golds) - len(items))
    return items


def gsm8k_items(tables: Sequence[Table], split: str) -> list[Item]:
    def item(question: object, solution: object) -> Item:
        reasoning, marker, gold = text_of(solution, "answer").rpartition("####")
        if not (marker and gold.strip()):
            raise InputError("the answer has no gold after '####'")
        trace = _CALCULATOR_NOTE.sub("", reasoning).strip()
        return Item(text_of(question, "question"), gold.strip().replace(",", ""), trace)

    return [row for table in tables for row in table.read(item, table.require("question"), table.require("answer"))]


def math_items(tables: Sequence[Table], split: str, data_source: str) -> list[Item]:
    """`data_source` is the set's name in LUFFY's file, which holds six sets and repeats the small ones."""
    items = []
    for table in tables:
        roles, answer = _roles(table)
        rows = list(map(Item, _questions(table, roles), table.read(_bare_maths, answer)))
        sources = list(table.column("data_source")) if "data_source" in table.names else []
        if len(set(sources)) > 1:
            rows = [row for row, source in zip(rows, sources, strict=True) if source == data_source]
        # A set that is stored k times over, for Avg@k, has one copy kept.
        if 2 * len(set(rows)) <= len(rows):
            rows = list(dict.fromkeys(rows))
        items += rows
    return items


def choice_items(tables: Sequence[Table], split: str) -> list[Item]:
    return [item for table in tables for item in _choice_items(table)]


def mmlu_multi_items(tables: Sequence[Table], split: str, *, seed: int = 0) -> list[Item]:
    """The EARS paper's selection: 3,000 of the four-option rows, split 2,000 : 1,000."""
    items = [item for item in choice_items(tables, split) if len(item.options) == 4]
    chosen = random.Random(seed).sample(items, min(len(items), 3000))
    train_size = len(chosen) * 2 // 3
    return chosen[:train_size] if split == "train" else chosen[train_size:]


def _choice_items(table: Table) -> Iterator[Item]:
    roles, answer = _roles(table)
    if roles.options:
        questions = _questions(table, roles)
        options = read_options(table, roles)
    elif roles.prompt:
        questions, options = map(list, zip(*table.read(_split_off_options, roles.prompt), strict=True))
    if not (roles.options or roles.prompt) or not options:
        raise InputError(f"'{table.origin}' has no options. Its columns are: {', '.join(table.names)}.")
    for question, row, gold in zip(questions, options, choice_golds(table, answer, options, None), strict=True):
        yield Item(question, gold, None, row.texts)


def _split_off_options(prompt: object) -> tuple[str, Options]:
    """The question and the options of a prompt that ends in lines such as `A) text` or `1) text`."""
    question, *parts = _LISTED_OPTION.split(question_of(prompt_of(prompt)))
    if not parts:
        raise InputError("the prompt lists no options")
    return question.strip(), options_of({"label": parts[::2], "text": parts[1::2]})


def _roles(table: Table) -> tuple[Roles, str]:
    roles = find_roles(table, {"prompt": None} if table.find("question", "problem") else None)
    if roles.answer is None:
        require_column(["answer"], table.names, f"'{table.origin}'")
    return roles, str(roles.answer)


def _questions(table: Table, roles: Roles) -> list[str]:
    if roles.prompt is None:
        return read_questions(table, roles)
    return list(table.read(lambda prompt: question_of(prompt_of(prompt)), roles.prompt))


def _bare_maths(gold: object) -> str:
    text = re.sub(r"(?<!\\)\$", "", gold_math_answer(bare_gold(gold))).strip()
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)
