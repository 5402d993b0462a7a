"""Requests and responses of OpenAI's Responses API, as NeMo Gym stores them, as chat messages."""

from collections.abc import Mapping
from typing import Any

from ..answers.transcript import message_text

REQUEST_COLUMN = "responses_create_params"


def request_as_chat(cell: object) -> Any:
    """The request's messages. Anything but a request comes back as it is."""
    if not (isinstance(cell, Mapping) and cell.get("input")):
        return cell
    items = [{"role": "user", "content": cell["input"]}] if isinstance(cell["input"], str) else cell["input"]
    system = [{"role": "system", "content": cell["instructions"]}] if cell.get("instructions") else []
    return [*system, *map(_as_message, items)]


def response_as_chat(cell: object) -> Any:
    """The response's reasoning and its last message, which alone is the reply.

    Anything but a response comes back as it is.
    """
    if not (isinstance(cell, Mapping) and isinstance(cell.get("output"), list)):
        return cell
    items = [item for item in cell["output"] if isinstance(item, Mapping)]
    messages = [item for item in items if item.get("type") == "message" and item.get("role") in ("assistant", None)]
    thoughts = [item for item in items if item.get("type") == "reasoning"]
    reasoning = "\n".join(message_text({"content": item.get("content") or item.get("summary")}) for item in thoughts)
    content = message_text(messages[-1]) if messages else ""
    return [{"role": "assistant", "content": content, "reasoning_content": reasoning or None}]


def _as_message(item: object) -> Any:
    """A chat template takes a text, and not parts of the type `input_text`."""
    if not (isinstance(item, Mapping) and item.get("role")):
        return item
    parts = item["content"] if isinstance(item.get("content"), list) else []
    is_text = all(isinstance(part, Mapping) and part.get("text") is not None for part in parts)
    return {"role": item["role"], "content": message_text(item) if is_text else item["content"]}
