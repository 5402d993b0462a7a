"""The text that a model wrote, from token ids or from what TRL hands to a reward function."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any

from .parts import REPLY, RESULT, ParsedText, Part, after_prompt, message_parts, parsed_reasoning, parts_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A prompt or a completion is a string or a list of chat messages.
Text = str | Sequence[Mapping[str, Any]]

# This is enough for a mark and line breaks, even at one character a token.
_PROMPT_TAIL_TOKENS = 40


def decode_completions(
    tokenizer: "PreTrainedTokenizerBase",
    prompt_ids: Sequence[Sequence[int]],
    completion_ids: Sequence[Sequence[int]],
    end_ids: Collection[int],
) -> list[str]:
    """Each completion with its special tokens, without its end tokens, and with reasoning that the prompt opened."""
    decode = exact_decoder(tokenizer)
    tails = [decode(tuple(ids[-_PROMPT_TAIL_TOKENS:])) for ids in prompt_ids]
    texts = [decode(tuple(token for token in ids if token not in end_ids)) for ids in completion_ids]
    return list(map(after_prompt, tails, texts))


def exact_decoder(tokenizer: "PreTrainedTokenizerBase") -> Callable[[tuple[int, ...]], str]:
    return cache(lambda ids: tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))


def joined_turns(turns: Sequence[str]) -> str:
    """The turns as one text. A tool call or reasoning ends with its turn, also if its closing mark was dropped."""
    return turns[0] if len(turns) == 1 else ParsedText("".join(turns), chain(*map(parts_of, turns)))


def with_parsed_parts(text: str, completion: Text) -> str:
    """The text with the parts of TRL's messages, if its parser found reasoning or calls whose marks we do not know."""
    if isinstance(completion, str) or not any(m.get("tool_calls") or parsed_reasoning(m) for m in completion):
        return text
    parsed = parts_of(rebuild_completion(None, completion))
    unseen = {part.kind for part in parsed} - {RESULT, REPLY} - {part.kind for part in parts_of(text)}
    return ParsedText(text, parsed) if unseen else text


def rebuild_completion(prompt: Text | None, completion: Text) -> str:
    """The nearest thing to the written text that TRL's `prompts` and `completions` allow."""
    if isinstance(prompt, str):
        tail = prompt
    else:
        tail = message_text(prompt[-1]) if prompt and prompt[-1].get("role") == "assistant" else ""
    if isinstance(completion, str):
        return after_prompt(tail, completion)
    if len(completion) == 1:
        text = message_text(completion[0])
        if completion[0] == {"role": "assistant", "content": text}:
            return after_prompt(tail, text)
    text = ""
    parts: list[Part] = []
    for message in completion:
        reasoning = parsed_reasoning(message)
        content = message_text(message)
        if not parts and reasoning is None:
            content = after_prompt(tail, content)
        parts += message_parts(message, content)
        if message.get("role", "assistant") == "assistant":
            text += content if reasoning is None else f"<think>{reasoning}</think>{content}"
    return ParsedText(text, parts)


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(block.get("text") or "" for block in content)


def prompt_as_text(prompt: object) -> str:
    """The prompt as a text for people to read. In a chat of several messages, each starts with its role."""
    if not (isinstance(prompt, list | tuple) and all(isinstance(message, Mapping) for message in prompt)):
        return "" if prompt is None else str(prompt)
    if len(prompt) == 1:
        return message_text(prompt[0])
    return "\n\n".join(f"{message.get('role')}: {message_text(message)}" for message in prompt)
