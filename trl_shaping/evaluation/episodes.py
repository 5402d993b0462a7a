"""An agent's episodes: played, rewarded and saved as they come."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import set_seed

from .._utils.errors import InputError
from .._utils.plain import as_plain
from .._utils.settings import setting
from ..agents import ToolArguments
from ..answers.transcript import rebuild_completion
from ..rollouts.record import Rollouts
from ..runs.folder import RUN_FILE, STATE_FILE, read_record
from ..runs.journal import Journal, Record
from ..sampling import LocalModel
from ..trainers.episodes import EpisodePlayer
from .reward_grading import ENVIRONMENT, RewardGrader
from .samples import Episodes, Question
from .task_entries import EvalTask

_FIELDS = ("messages", "finish_reason", "reward", "turns", "failed_calls")
# TRL starts the result of a call that raised with this.
_FAILED_CALL = "{'error': "


@dataclass
class EpisodeArguments(ToolArguments):
    max_tool_calling_iterations: int | None = setting(None, "The most turns of an episode whose calls are run.")

    @property
    def settings(self) -> dict[str, Any]:
        """What an episode depends on, beside the model. It is empty for a policy that is no agent."""
        arguments = self.trainer_arguments()
        if not arguments:
            return {}
        return {**as_plain(arguments), "max_tool_calling_iterations": self.max_tool_calling_iterations}

    def has_own_reward(self) -> bool:
        """Whether an environment has `get_reward`. A factory may be any function, so only an instance can tell."""
        given = self.trainer_arguments().get("environment_factory", {})
        factories = given.values() if isinstance(given, dict) else [given]
        return any(hasattr(factory(), "get_reward") for factory in factories)


def require_no_tools_in_training(checkpoint: str) -> None:
    """Without its tools an agent fails every task, and the score would look like a result."""
    folder = Path(checkpoint)
    run = folder.parent if folder.name.startswith("checkpoint-") else folder
    # A stock run has no run.json, but its metrics show whether it had tools.
    history = read_record(folder / STATE_FILE).get("log_history", ())
    if read_record(run / RUN_FILE).get("tools") or any("tools/call_frequency" in logged for logged in history):
        raise InputError(
            f"'{checkpoint}' was trained with tools, but none are given. Set tools or environment_factory as in "
            "training. To score it without them, set tools to []."
        )


def play(model: LocalModel, agent: EpisodeArguments, task: EvalTask, file: Path, settings: dict[str, Any]) -> Episodes:
    """The task's episodes. Those that `file` already holds are not played again. `settings` are the evaluation's."""
    # A reward may read the environment, so it cannot be given afterwards by another grader.
    grader = {"grader": task.grader.settings if isinstance(task.grader, RewardGrader) else None}
    journal = Journal(file, settings | grader, _FIELDS)
    keys = _episode_keys(task.questions, task.num_samples)
    pending = []
    for question, of_question in zip(task.questions, keys, strict=True):
        missing = [(key, question.rows[0]) for key in of_question if journal.get(key) is None]
        if missing:
            pending.append(missing)
    total = len(keys) * task.num_samples
    # A batch holds whole questions, because a group reward needs all of a question's episodes.
    size = max(model.rows_a_batch // task.num_samples, 1)
    with tqdm(desc=file.stem, total=total, initial=total - sum(map(len, pending)), unit="episode") as progress:
        game = _Game(model, agent, task)
        for start in range(0, len(pending), size):
            batch = dict(chain(*pending[start : start + size]))
            seed = (model.seed + int(next(iter(batch))[:8], 16)) % 2**32
            played = game.play(list(batch.values()), seed)
            journal.save(*({"key": key} | record for key, record in zip(batch, played, strict=True)))
            progress.update(len(batch))

    episodes = Episodes([], [], {"turns": [], "failed_calls": []})
    for of_question in keys:
        records = [journal.get(key) or {} for key in of_question]
        episodes.texts.append(
            [(rebuild_completion(None, record["messages"]), record["finish_reason"]) for record in records]
        )
        episodes.rewards.append([record["reward"] for record in records])
        for name, counts in episodes.counts.items():
            counts.append([record[name] for record in records])
    return episodes


def _episode_keys(questions: Sequence[Question], count: int) -> list[list[str]]:
    """An environment reads the whole row, and may draw another task for each of several equal rows."""
    seen = Counter[str]()
    keys = []
    for question in questions:
        row = json.dumps(as_plain(question.rows[0]), sort_keys=True)
        seen[row] += 1
        keys.append([hashlib.sha256(f"{row} {seen[row]} {draw}".encode()).hexdigest()[:32] for draw in range(count)])
    return keys


class _Game:
    """Plays one task's batches."""

    def __init__(self, model: LocalModel, agent: EpisodeArguments, task: EvalTask) -> None:
        self._model = model
        self._grader = task.grader
        self._sampling = model.sampling(is_chat=True)
        self._seeds = random.Random()
        self._rewards: list[float | None] = []
        self._player = EpisodePlayer(
            write_turns=self._write_turns,
            tokenizer=model.tokenizer,
            end_ids=self._sampling.end_ids,
            window=self._sampling.window,
            settings={
                "max_completion_length": model.max_new_tokens,
                "max_tool_calling_iterations": agent.max_tool_calling_iterations,
                "chat_template_kwargs": model.template_options,
            },
            reward_funcs=self._grade,
            # TRL wants a data set, although nothing is drawn from it.
            train_dataset=Dataset.from_dict({"prompt": [task.questions[0].prompt]}),
            **agent.trainer_arguments(),
        )

    def play(self, rows: Sequence[Mapping[str, Any]], seed: int) -> list[Record]:
        self._seeds.seed(seed)
        # With this seed, an environment draws the same tasks for every model, and again after a restart.
        set_seed(seed)
        rollouts = self._player.sample(rows, group_size=1)
        is_own = isinstance(self._grader, RewardGrader) and self._grader.name == ENVIRONMENT
        rewards = _environments_rewards(rollouts) if is_own else self._rewards
        records = []
        for row, messages in enumerate(rollouts.completions):
            assert not isinstance(messages, str)
            records.append(
                {
                    "prompt": rollouts.prompts[row],
                    "messages": as_plain(messages),
                    "finish_reason": "length" if rollouts.is_cut_off[row] else "stop",
                    "reward": rewards[row],
                    "turns": rollouts.turn_counts[row],
                    "failed_calls": sum(map(_is_failed_call, messages)),
                }
            )
        return records

    def _write_turns(self, prompts: list[list[int]]) -> list[list[int]]:
        seeds = [self._seeds.getrandbits(48) for _ in prompts]
        return [turn.ids for turn in self._model.generate(prompts, self._sampling, seeds)]

    def _grade(self, **arguments: Any) -> list[float]:
        """TRL calls this as a reward function. A built-in grader reads the saved messages later."""
        count = len(arguments["prompts"])
        self._rewards = self._grader.score(arguments) if isinstance(self._grader, RewardGrader) else [None] * count
        return [0.0] * count


def _environments_rewards(rollouts: Rollouts) -> list[float | None]:
    """TRL adds a reward function for each class of environment, which scores only its own episodes."""
    assert rollouts.scores is not None
    # The shortest decimal undoes the rounding to float32, which could take a reward below the threshold.
    rewards = []
    for by_class in rollouts.scores[:, 1:].numpy():
        given = by_class[~np.isnan(by_class)]
        rewards.append(float(str(given[0])) if len(given) else None)
    return rewards


def _is_failed_call(message: Mapping[str, object]) -> bool:
    return message.get("role") == "tool" and str(message["content"]).startswith(_FAILED_CALL)
