"""The one reader of completions. It splits one into reasoning, tool calls, tool results and the reply."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

REASONING = "reasoning"
CALL = "tool call"
RESULT = "tool result"
REPLY = "reply"

_PLAIN_MARKS = [
    (REASONING, "<think>", "</think>"),
    (REASONING, "[THINK]", "[/THINK]"),  # Mistral
    (REASONING, "<|channel>thought", "<channel|>"),  # Gemma 4
    (REASONING, "<seed:think>", "</seed:think>"),
    (REASONING, "<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    (CALL, "<tool_call>", "</tool_call>"),
    (CALL, "<|tool_call>", "<tool_call|>"),
    (CALL, "[TOOL_CALLS]", "</s>"),
    (CALL, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),  # DeepSeek
    (CALL, "<|tool_call_start|>", "<|tool_call_end|>"),  # LFM
    (CALL, "<function_calls>", "</function_calls>"),  # Olmo
    (CALL, "<|python_tag|>", "<|eom_id|>"),  # Llama
    (RESULT, "<tool_response>", "</tool_response>"),
    (RESULT, "<|tool_response>", "<tool_response|>"),
    (RESULT, "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    (RESULT, "<tool_result>", "</tool_result>"),
    (RESULT, "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
    (RESULT, "<|tool_response_start|>", "<|tool_response_end|>"),
    (RESULT, "<|start_header_id|>ipython", "<|eot_id|>"),
]
# gpt-oss writes messages in channels. A message's end token may have been dropped, so the next header ends it too.
_ANALYSIS = "<|channel|>analysis<|message|>"
_FINAL = "<|channel|>final<|message|>"
_MESSAGE_END = r"<\|(?:end|call|return)\|>|(?=<\|start\|>)"
_CHANNEL_END = rf"{_MESSAGE_END}|(?={re.escape(_FINAL)})"
_STRIPPED_CHANNELS = re.compile(r"analysis(?=[^\sa-z,.:;])(.*?)(?:assistantfinal(.*))?", re.DOTALL)
# Mistral's call has no closing mark once its end token is gone, so a result ends any call.
_RESULTS = "|".join(re.escape(start) for kind, start, _ in _PLAIN_MARKS if kind == RESULT)


def _closing_pattern(kind: str, end: str) -> str:
    if kind == CALL:
        return f"{re.escape(end)}|(?={_RESULTS})"
    return re.escape(end)


_MARK_PATTERNS = [
    *((kind, re.escape(start), _closing_pattern(kind, end)) for kind, start, end in _PLAIN_MARKS),
    (REASONING, re.escape(_ANALYSIS), _CHANNEL_END),
    (CALL, r"to=(?=[\w.-]{1,80} ?<\|channel\|>)", _CHANNEL_END),
    (CALL, r"<\|channel\|>(?=commentary|analysis to=)", _CHANNEL_END),
    (RESULT, r"<\|start\|>(?!assistant)", _MESSAGE_END),
    (REPLY, rf"<\|start\|>assistant|{re.escape(_FINAL)}|<\|return\|>", ""),
]
_MARKS = [(kind, re.compile(start), re.compile(end)) for kind, start, end in _MARK_PATTERNS]
_OPENINGS = (*(start for kind, start, _ in _PLAIN_MARKS if kind == REASONING), _ANALYSIS)
_CLOSINGS = tuple(end for kind, _, end in _PLAIN_MARKS if kind == REASONING)
_REASONING_MARK = re.compile("|".join(map(re.escape, (*_OPENINGS, *_CLOSINGS))))
_ANY_MARK = re.compile("|".join([*(start.pattern for _, start, _ in _MARKS), *map(re.escape, _CLOSINGS)]))
# A text with neither of these has no mark, and they are far faster to search for.
_ANGLE_HINT = re.compile(r"<[\w|｜/]")
_BRACKET_HINT = re.compile(r"\[/?T")


class Part(NamedTuple):
    kind: str
    text: str
    # A part is whole if it has both of its marks.
    is_whole: bool = True


class ParsedText(str):
    """A completion whose parts its text alone does not show: they come from its prompt, its turns or TRL's parser."""

    parts: tuple[Part, ...]

    def __new__(cls, text: str, parts: Iterable[Part] = ()) -> Self:
        parsed = super().__new__(cls, text)
        parsed.parts = tuple(parts)
        return parsed


def parts_of(completion: str) -> tuple[Part, ...]:
    """The completion's parts in order, leaving out any reply that is only white space."""
    if isinstance(completion, ParsedText):
        return completion.parts
    if not (_ANGLE_HINT.search(completion) or _BRACKET_HINT.search(completion) or completion.startswith("analysis")):
        return (Part(REPLY, completion),) if completion.strip() else ()
    return tuple(part for part in _split(completion) if part.kind != REPLY or part.text.strip())


def final_reply(completion: str) -> str:
    """What is said after the last reasoning, without tool calls and results. Unfinished reasoning has no reply."""
    parts = parts_of(completion)
    if len(parts) == 1 and parts[0].kind == REPLY:
        return parts[0].text
    start = max((number for number, part in enumerate(parts) if part.kind == REASONING), default=0)
    return "\n".join(part.text for part in parts[start:] if part.kind == REPLY)


def texts_of(completion: str, kind: str) -> list[str]:
    return [part.text for part in parts_of(completion) if part.kind == kind]


def with_tool_use(completion: str) -> str:
    """The text for people to read. One that was rebuilt from chat messages lacks its tool calls and their results."""
    if not isinstance(completion, ParsedText) or not any(part.kind in (CALL, RESULT) for part in completion.parts):
        return completion
    marks = {kind: (start, end) for kind, start, end in reversed(_PLAIN_MARKS)} | {REPLY: ("", "")}
    return "\n".join(part.text.join(marks[part.kind]) for part in completion.parts)


def without_reasoning_marks(text: str) -> str:
    return _REASONING_MARK.sub("", text)


def after_prompt(prompt_tail: str, text: str) -> str:
    """The text with reasoning that its prompt opened. Reasoning that the prompt closed is a part, but not text."""
    tail = prompt_tail.rstrip()
    if tail.endswith((*_CLOSINGS, _FINAL)):
        return ParsedText(text, [Part(REASONING, ""), *parts_of(text)])
    return next((opening + text for opening in _OPENINGS if tail.endswith(opening)), text)


def message_parts(message: Mapping[str, Any], content: str) -> Iterator[Part]:
    """The parts of a chat message, in which a response template has put reasoning and tool calls into fields."""
    if message.get("role", "assistant") != "assistant":
        yield Part(RESULT, content)
        return
    reasoning = parsed_reasoning(message)
    if reasoning is not None:
        yield Part(REASONING, reasoning)
    yield from parts_of(content)
    for call in message.get("tool_calls") or ():
        yield Part(CALL, json.dumps(call.get("function", call), sort_keys=True, default=str))


def parsed_reasoning(message: Mapping[str, Any]) -> str | None:
    blocks = message["content"] if isinstance(message.get("content"), list) else ()
    for block in (message, *blocks):
        for name in ("reasoning_content", "thinking"):
            reasoning = block.get(name)
            if isinstance(reasoning, str):
                return reasoning
    return None


def _split(text: str) -> Iterator[Part]:
    # gpt-oss keeps only its channels' names if it is decoded without its special tokens.
    channels = _STRIPPED_CHANNELS.fullmatch(text)
    if channels:
        text = f"{_ANALYSIS}{channels[1]}" + ("" if channels[2] is None else f"{_FINAL}{channels[2]}")
    position = 0
    first = _REASONING_MARK.search(text)
    # If reasoning closes before it opens, the prompt must have opened it.
    if first and first[0] in _CLOSINGS:
        yield Part(REASONING, text[: first.start()], is_whole=False)
        position = first.end()
    while mark := _ANY_MARK.search(text, position):
        yield Part(REPLY, text[position : mark.start()])
        position = mark.end()
        if mark[0] in _CLOSINGS:
            yield Part(REASONING, "", is_whole=False)
            continue
        kind, closing = next((kind, end) for kind, start, end in _MARKS if start.match(text, mark.start()))
        end = closing.search(text, position)
        yield Part(kind, text[position : end.start() if end else None], is_whole=end is not None)
        position = end.end() if end else len(text)
    yield Part(REPLY, text[position:])
