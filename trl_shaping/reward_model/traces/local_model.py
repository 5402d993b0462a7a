"""A checkpoint that is sampled in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from ..._names import InputError, require_positive
from ...sampling import Sampler
from .replies import Reply, Request


@dataclass(kw_only=True)
class LocalModel:
    model_name_or_path: str
    max_new_tokens: int = 1024
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int = 0
    batch_size: int = 16
    device: str | None = None
    dtype: str = "auto"
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_positive(int, max_new_tokens=self.max_new_tokens, batch_size=self.batch_size)
        require_positive(float, top_p=self.top_p)
        require_positive(float, or_zero=True, temperature=self.temperature)
        require_positive(int, or_zero=True, seed=self.seed)

    @property
    def default_name(self) -> str:
        return self.model_name_or_path.rstrip("/").rpartition("/")[2]

    @property
    def settings(self) -> dict[str, Any]:
        """What the replies depend on. The length limit may be raised for cut-off replies."""
        return {name: getattr(self, name) for name in ("model_name_or_path", "temperature", "top_p", "seed")}

    def prepare(self) -> None:
        """Finds a wrong name early. The weights wait, so that only one model is loaded at a time."""
        try:
            AutoTokenizer.from_pretrained(self.model_name_or_path, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the model '{self.model_name_or_path}': {error}") from error

    def ask_all(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        sampler = Sampler(
            self.model_name_or_path, device=self.device, dtype=self.dtype, trust_remote_code=self.trust_remote_code
        )
        requests = sorted(requests, key=lambda request: -len(request.question))  # little padding
        for start in range(0, len(requests), self.batch_size):
            batch = requests[start : start + self.batch_size]
            completions = sampler.sample(
                [request.prompt for request in batch],
                max_new_tokens=self.max_new_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                seed=self.seed + int(batch[0].key[:12], 16),  # a resumed run must not draw the same numbers again
            )
            for request, (text, is_finished) in zip(batch, completions, strict=True):
                yield request, Reply(text, finish_reason="stop" if is_finished else "length")
