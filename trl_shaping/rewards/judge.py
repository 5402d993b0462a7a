"""A model that scores a group's completions against each other, as ART's RULER does (OpenPipe, 2025)."""

import asyncio
import json
import logging
import math
import random
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from .._utils.errors import InputError
from .._utils.names import call_with
from .._utils.plain import as_plain
from ..answers.transcript import Text, prompt_as_text
from ..rollouts.record import Note
from ..sampling.endpoint import Endpoint, NoReplyError
from .grouped import Judgement, RewardGroup, Scores, scores_by_group
from .judge_messages import Case, read_judgement, shown_to_judge
from .stock_trainer import calling_trainer

logger = logging.getLogger(__name__)

DEFAULT_RUBRIC = "A completion is better if it does what the prompt asks, correctly and without needless words."
_REMEMBERED_GROUPS = 32
_NEARLY_ALL = 0.9
# This many seconds are a third of the default ddp_timeout.
_DEADLINE = 600.0
# No text is cut to fewer characters than this.
_SHORTEST_TEXT = 100


@dataclass
class _Spent:
    tokens: int = 0


class JudgeReward:
    """A model on any OpenAI-compatible server scores each completion from 0 to 1, in one request for each group.

    The judge sees the prompt and the replies, with any tool calls and results but without the reasoning. Identical
    completions are shown once. A group with no usable reply gets None, and if nearly all fail the run stops.

    Args:
        model: The judge's name on the server.
        base_url: The server's address, such as "http://localhost:8000/v1".
        rubric: What makes one completion better than another.
        seed: The seed of the order in which the completions are shown.
        reference_column: A column of the data with a correct answer, which the completions are then scored against.
        **endpoint: `api_key_env` names the environment variable that holds the key. `request` has more fields for the
            request, such as `temperature`. `max_concurrency` (4 on each rank) limits the open requests, and `timeout`
            (600 seconds) one try. `deadline` limits all tries for a group, and by default is 600 seconds or a third of
            `ddp_timeout`, whichever is less. By default a failed request is tried 8 more times and a quota is waited
            out, and `max_retries` limits both. The run stops only once `max_failures` (8) groups have failed.
    """

    reward_role = "other"
    is_thread_safe = True

    def __init__(
        self,
        model: str,
        base_url: str,
        rubric: str = DEFAULT_RUBRIC,
        seed: int = 0,
        *,
        reference_column: str | None = None,
        **endpoint: object,
    ) -> None:
        if not (isinstance(rubric, str) and rubric.strip()):
            raise InputError(f"rubric must be a text, but got {rubric!r}.")
        if not isinstance(reference_column, str | None):
            raise InputError(f"reference_column must be a column's name, but got {reference_column!r}.")
        self.__name__ = "judge_reward"
        self.rubric = rubric
        self.seed = seed
        self.reference_column = reference_column
        self._settings = {"model": model, "base_url": base_url, **endpoint}
        self._start()

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: object) -> Scores:
        trainer = calling_trainer(kwargs)
        # The other ranks wait for this one, but only until ddp_timeout.
        if trainer and "deadline" not in self._settings:
            self._endpoint.deadline = min(_DEADLINE, trainer.args.ddp_timeout / 3)
        return scores_by_group(self, prompts, completions, kwargs)

    def score_group(self, group: RewardGroup) -> Coroutine[None, None, Judgement]:
        if self.reference_column and self.reference_column not in group.row:
            raise InputError(f"The judge's reference_column is '{self.reference_column}', which the data lacks.")
        return self._judged(group, time.monotonic())

    def __getstate__(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in ("__name__", "rubric", "seed", "_settings")}
        # A sweep tells runs apart by this state, so a setting that is not used stays out of it.
        return state | ({"reference_column": self.reference_column} if self.reference_column else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.reference_column = None
        vars(self).update(state)
        self._start()

    def _start(self) -> None:
        self._endpoint: Endpoint = call_with("JudgeReward", Endpoint, {"deadline": _DEADLINE} | self._settings)
        self._endpoint.prepare()
        self._slots = asyncio.Semaphore(self._endpoint.max_concurrency)
        self._faults: deque[str | None] = deque(maxlen=max(_REMEMBERED_GROUPS, self._endpoint.max_failures))
        self._answered_at = -math.inf
        self._stopped_at = -math.inf
        self._stop_reason = ""

    async def _judged(self, group: RewardGroup, asked_at: float) -> Judgement:
        shown = [json.dumps(shown_to_judge(*pair)) for pair in zip(group.texts, group.completions, strict=True)]
        order = sorted(set(shown))
        random.Random(str([self.seed, order])).shuffle(order)
        case = Case(prompt_as_text(group.prompt), self._reference(group), list(map(json.loads, order)))
        spent = _Spent()
        async with self._slots:
            if asked_at <= self._stopped_at:
                raise InputError(self._stop_reason)
            # Time in the queue counts only while the server answers nothing. So a slow judge loses no group, and a
            # hung one costs one deadline for the whole batch.
            end = max(asked_at, self._answered_at) + self._endpoint.deadline
            try:
                scores, explanation = await self._scored(case, end, spent)
            except NoReplyError as error:
                self._note_failure(str(error))
                return Judgement([None] * len(shown), Note(f"The judge gave no scores. {error}", spent.tokens))
        self._faults.append(None)
        places = list(map(order.index, shown))
        numbers = ", ".join(str(place + 1) for place in places)
        note = Note(f"{explanation}\nTo the judge, these rollouts were the numbers {numbers}.".strip(), spent.tokens)
        return Judgement([scores[place] for place in places], note)

    async def _scored(self, case: Case, end: float, spent: _Spent) -> tuple[list[float], str]:
        """Asks once more after an unusable reply, and halves the texts for as long as the server refuses them."""
        limit = case.longest
        is_second_try = False
        while True:
            try:
                reply, tokens = await self._endpoint.chat(case.messages(self.rubric, limit, is_second_try), end)
            except NoReplyError as error:
                # A fault with status 200 means that the reply was no chat completion at all.
                if error.status == 200 and not is_second_try:
                    is_second_try = True
                    continue
                # Servers word an overflow of the window in many ways, but all blame the request.
                if error.blames_server or limit // 2 < _SHORTEST_TEXT:
                    raise
                limit //= 2
                continue
            self._answered_at = time.monotonic()
            spent.tokens += tokens
            is_cut_off = reply.finish_reason == "length"
            judgement = None if is_cut_off else read_judgement(reply.text, len(case.completions))
            if judgement:
                scores, explanation = judgement
                if limit < case.longest:
                    explanation += f"\nTexts were cut to {limit} characters to fit the judge's window."
                return scores, explanation
            if is_second_try:
                fault = "was cut off" if is_cut_off else f"does not score {len(case.completions)} completion(s)"
                raise NoReplyError(f"The reply {fault}: {reply.text.strip()[-200:]!r}")
            is_second_try = True
            # The texts may have left no room for the reply.
            if is_cut_off and limit // 2 >= _SHORTEST_TEXT:
                limit //= 2

    def _reference(self, group: RewardGroup) -> str | None:
        value = group.row.get(self.reference_column) if self.reference_column else None
        return value if isinstance(value, str | None) else json.dumps(as_plain(value), ensure_ascii=False)

    def _note_failure(self, cause: str) -> None:
        if not any(self._faults):
            logger.warning("The judge gave no usable reply, so a group has no scores. %s", cause)
        self._faults.append(cause)
        failures = sum(map(bool, self._faults))
        if failures >= max(self._endpoint.max_failures, _NEARLY_ALL * len(self._faults)):
            self._stop_reason = f"The judge failed on {failures} of its last {len(self._faults)} groups. {cause}"
            # Only the groups that are waiting now are given up, so that a later call finds a mended server.
            self._stopped_at = time.monotonic()
            self._faults.clear()
            raise InputError(self._stop_reason)
