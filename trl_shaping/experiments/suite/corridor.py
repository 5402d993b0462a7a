"""The suite's task of several turns, as TRL plays it: an environment, and a chat format for its tool calls."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...tasks.toy_tasks import DOORS, EXIT, Corridor

# A call is the tool's name and an end token, and its result follows as plain words.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }} "
    "{% for call in message.tool_calls %}{{ call.function.name }} {{ call.function.arguments or '' }} {% endfor %}"
    "{{ eos_token if message.role == 'assistant' }} {% endfor %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor_pattern": r"\Z",
    "fields": {
        "tool_calls": {
            "open_pattern": f"(?P<name>{'|'.join(DOORS)})",
            "close": "<end>",
            "repeats": True,
            "content": "text",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": {}}},
        },
        "content": {"close": "<end>"},
    },
}


class CorridorEnvironment:
    """TRL offers each public method as a tool."""

    def __init__(self, task: Corridor) -> None:
        self._task = task
        self.doors: list[str] = []

    def reset(self, prompt: list[dict[str, str]], **row: object) -> None:
        self._prompt = prompt[-1]["content"]
        self.doors = []

    def left(self) -> str:
        """Try the left door."""
        return self._tried("left")

    def middle(self) -> str:
        """Try the middle door."""
        return self._tried("middle")

    def right(self) -> str:
        """Try the right door."""
        return self._tried("right")

    def _tried(self, door: str) -> str:
        self.doors.append(door)
        return self._task.observation(self._prompt, self.doors)


def played_episodes(
    task: Corridor, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: list[str]
) -> list[str]:
    """Each episode's doors, with all episodes in step. A turn that is not a door and an end token ends its episode."""
    ids = tokenizer(prompts, return_tensors="pt")["input_ids"]
    doors: list[list[str]] = [[] for _ in prompts]
    playing = [True] * len(prompts)
    for _ in range(task.max_calls):
        # A turn is two tokens, which should be a door and the end token.
        for _ in range(2):
            logits = model(ids, use_cache=False, logits_to_keep=1).logits[:, -1]
            ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1)], 1)
        rooms = []
        for row, (door, end) in enumerate(map(tokenizer.convert_ids_to_tokens, ids[:, -2:].tolist())):
            playing[row] = playing[row] and door in DOORS and end == tokenizer.eos_token
            if playing[row]:
                doors[row].append(door)
            rooms.append(task.observation(prompts[row], doors[row]))
            playing[row] = playing[row] and rooms[-1] != EXIT
        ids = torch.cat([ids, torch.tensor(tokenizer.convert_tokens_to_ids(rooms))[:, None]], 1)
    return list(map(" ".join, doors))
