"""Reading a colocated vLLM's outputs without the text and the objects that TRL throws away."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from trl.generation import vllm_generation
from trl.generation.vllm_generation import VLLMGeneration

from ..._utils.patching import patched

_READING_KEYS = ("logprobs", "detokenize", "flat_logprobs")


def can_read_cheaply(generation: VLLMGeneration) -> bool:
    """Whether we may change how the outputs are made. A user who has chosen that keeps the choice."""
    is_chosen = any(key in generation.generation_kwargs for key in _READING_KEYS)
    return generation.mode == "colocate" and generation.logprobs == 0 and not is_chosen


@contextmanager
def reading_cheaply(
    generation: VLLMGeneration, top_k: int = 0, summarise: Callable[[np.ndarray], float] | None = None
) -> Iterator[None]:
    """vLLM would decode every listed token, and make an object of each. TRL still gets the sampled token's logprob.

    Args:
        summarise: From a rollout's `top_k` largest logprobs, [tokens, top_k], to a number. The numbers travel in the
            place of the logprobs' token ids, which TRL deals out to the ranks and then drops.
    """

    def read(requests: Sequence[Any]) -> tuple[list[Any], list[float] | None]:
        sampled = []
        summaries = []
        for request in requests:
            for output in request.outputs:
                # Each position has the sampled token, and then the likeliest.
                table = np.array(output.logprobs.logprobs).reshape(len(output.token_ids), top_k + 1)
                sampled.append([[None if math.isnan(value) else value] for value in table[:, 0].tolist()])
                if summarise:
                    summaries.append(summarise(table[:, 1:]))
        return sampled, summaries if summarise else None

    given = generation.generation_kwargs
    # vLLM needs the text only to look for stop strings.
    lean = {**given, "detokenize": bool(given.get("stop")), "flat_logprobs": True}
    with patched(generation, logprobs=top_k, generation_kwargs=lean), patched(vllm_generation, extract_logprobs=read):
        yield
