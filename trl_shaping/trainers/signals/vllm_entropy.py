"""Top-k entropy from the logprobs that vLLM returns with its completions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from trl.generation.vllm_generation import VLLMGeneration

from ..._utils.patching import patched
from ..._utils.ranks import gather, rank
from ...functional import top_k_entropy
from ...rollouts.tokens import TokenRollout
from ..contract import VLLM_ATTRIBUTES, require_attributes
from ..speedups.vllm_outputs import reading_cheaply

# A colocated engine has TRL's mode and vLLM's default limit.
_COLOCATED = {"logprobs_mode": "processed_logprobs", "max_logprobs": 20}
# vLLM raises a lower temperature to this, or samples greedily.
_LOWEST_TEMPERATURE = 0.01
# With these values, a setting leaves the distribution as it is.
_NEUTRAL = {
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "vllm_structured_outputs_regex": None,
}
_LEAVE_LOGPROBS_ALONE = {
    "seed",
    "max_tokens",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "detokenize",
    "flat_logprobs",
    "skip_special_tokens",
    "spaces_between_special_tokens",
}


class _ServerReply(msgspec.Struct):
    choices: list[msgspec.Raw]


class VLLMEntropy:
    """Asks vLLM for k logprobs a token, and reduces them to one entropy a rollout where the reply is first read.

    TRL gets only the sampled token's logprob, as it expects. The entropies travel in the place of the logprobs' token
    ids, which TRL deals out to the ranks and then drops. Every rank must build this.

    Attributes:
        obstacle: Why the logprobs would not give the entropy, or None if they do.
    """

    def __init__(self, generation: VLLMGeneration, generation_kwargs: Mapping[str, object], top_k: int) -> None:
        require_attributes(generation, VLLM_ATTRIBUTES)
        self._generation = generation
        self._top_k = min(top_k, generation.model.config.get_text_config().vocab_size)
        engine = _engine_settings(generation)
        self._is_raw = str(engine["logprobs_mode"]).startswith("raw")
        self._sampling = _sampling(generation, generation_kwargs)
        self.obstacle = self._obstacle(engine["max_logprobs"])
        self._means: list[float] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        generation = self._generation
        self._means = None
        with ExitStack() as stand_ins:
            stand_ins.enter_context(patched(generation, generate=partial(self._keep_means, generation.generate)))
            if generation.mode == "colocate":
                entropy = partial(_mean_entropy, top_k=self._top_k, temperature=self._temperature)
                stand_ins.enter_context(reading_cheaply(generation, self._top_k, entropy))
            elif rank() == 0:
                client = generation.vllm_client
                stand_ins.enter_context(patched(client, generate=partial(self._ask_server, client.generate)))
            yield

    def uncertainty(self, rollouts: Sequence[TokenRollout]) -> list[float] | None:
        """Each rollout's mean entropy, or None if a logprob was missing."""
        means = self._means
        return means if means and len(means) == len(rollouts) and all(map(math.isfinite, means)) else None

    def _keep_means(self, generate: Callable[..., Any], **arguments: object) -> Any:
        result = generate(**arguments)
        self._means = result[3]
        return result

    def _ask_server(self, generate: Callable[..., Any], **arguments: Any) -> Any:
        # The server's route for images drops the k-th likeliest token.
        if arguments.get("features") is not None:
            return generate(**arguments) | {"logprob_token_ids": None}
        means = []

        def reduced(unparsed: msgspec.Raw) -> Any:
            choice = msgspec.json.decode(unparsed)
            listed = choice["logprobs"]["top_logprobs"]
            means.append(listed_entropy(listed, self._top_k, self._temperature))
            choice["logprobs"]["top_logprobs"] = [None] * len(listed)
            return choice

        def parse_one_rollout_at_a_time(response: Any, **_: Any) -> None:
            if response.ok:
                reply = msgspec.json.decode(response.raw.read(decode_content=True), type=_ServerReply)
                response.json = partial(dict, choices=list(map(reduced, reply.choices)))

        with patched(self._generation.vllm_client.session, hooks={"response": [parse_one_rollout_at_a_time]}):
            return generate(**arguments | {"logprobs": self._top_k}) | {"logprob_token_ids": means}

    @property
    def _temperature(self) -> float:
        """What is left to apply to the logprobs."""
        return float(self._sampling["temperature"]) if self._is_raw else 1.0

    def _obstacle(self, max_logprobs: int) -> str | None:
        sampling = self._sampling
        if 0 <= max_logprobs < self._top_k:
            return f"vLLM returns at most {max_logprobs} logprobs a token, and the entropy is over {self._top_k}"
        if self._generation.mode == "server" and getattr(self._generation, "return_sampling_mask", False):
            return "the vLLM server returns sampling masks, and not the whole top k with them"
        if sampling["temperature"] < _LOWEST_TEMPERATURE:
            return f"vLLM does not apply a temperature below {_LOWEST_TEMPERATURE}"
        changes = _unknown_keys(sampling)
        if not self._is_raw:
            changes += _changed_settings(sampling)
            if 0 < (sampling["top_k"] or 0) < self._top_k:
                changes.append("top_k")
        return f"vLLM's logprobs come after {' and '.join(changes)}" if changes else None


def samples_from_policy(generation: VLLMGeneration, generation_kwargs: Mapping[str, object]) -> bool:
    """Whether vLLM draws from the distribution that TRL's loss sees."""
    sampling = _sampling(generation, generation_kwargs)
    is_changed = _unknown_keys(sampling) or _changed_settings(sampling) or (sampling["top_k"] or 0) > 0
    return not is_changed and sampling["temperature"] == generation.temperature >= _LOWEST_TEMPERATURE


def _sampling(generation: VLLMGeneration, generation_kwargs: Mapping[str, object]) -> dict[str, Any]:
    sampling = {
        name: getattr(generation, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    }
    return sampling | {"vllm_structured_outputs_regex": generation.structured_outputs_regex, **generation_kwargs}


def _unknown_keys(sampling: Mapping[str, object]) -> list[str]:
    return sorted(sampling.keys() - {"temperature", "top_k", *_NEUTRAL, *_LEAVE_LOGPROBS_ALONE})


def _changed_settings(sampling: Mapping[str, object]) -> list[str]:
    return [name for name, neutral in _NEUTRAL.items() if sampling.get(name) not in (None, neutral)]


def listed_entropy(positions: Sequence[Mapping[Any, float | None]], top_k: int, temperature: float = 1.0) -> float:
    """A rollout's mean entropy from a server's likeliest tokens at each position, or NaN if some are missing."""
    width = max(map(len, positions), default=0)
    if min(map(len, positions), default=0) < top_k:
        return math.nan
    # A position has one more entry if its sampled token is not among the likeliest.
    table = np.full((len(positions), width), -math.inf)
    for row, listed in zip(table, positions, strict=True):
        row[: len(listed)] = np.array(list(listed.values()), dtype=float)
    return _mean_entropy(table, top_k, temperature)


def _mean_entropy(logprobs: np.ndarray, top_k: int, temperature: float) -> float:
    if np.isnan(logprobs).any():
        return math.nan
    return top_k_entropy(torch.from_numpy(logprobs).float(), top_k, temperature=temperature).mean().item()


def _engine_settings(generation: VLLMGeneration) -> dict[str, Any]:
    if generation.mode == "colocate":
        return _COLOCATED
    on_first_rank = [generation.vllm_client.get_server_info()["model_config"]] if rank() == 0 else []
    config = gather(on_first_rank)[0]
    return {"logprobs_mode": config["logprobs_mode"], "max_logprobs": config.get("max_logprobs", 0)}
