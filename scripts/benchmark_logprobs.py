"""What EARS's twenty logprobs a token cost the host, in vLLM's and TRL's own code. It needs vLLM.

The logprobs are random, so that no model's time is counted.
"""

import argparse
import json
import pickle
import statistics
import threading
import time
import tracemalloc
from collections.abc import Callable
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from typing import Any

import numpy as np
import requests
import torch
from transformers import AutoConfig
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient
from vllm import SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

from trl_shaping.functional import top_k_entropy
from trl_shaping.trainers.signals.vllm_entropy import VLLMEntropy

TOP_K = 20


class Generation:
    """The steps of TRL's `VLLMGeneration` that handle logprobs. Its server has its replies ready."""

    temperature = 1.0
    top_k = 0
    top_p = 1.0
    min_p = 0.0
    repetition_penalty = 1.0
    structured_outputs_regex = None

    def __init__(self, mode: str, model: str, rollouts: int, tokens: int) -> None:
        self.mode = mode
        self.model = SimpleNamespace(config=AutoConfig.from_pretrained(model))
        self.tokenizer = get_tokenizer(model)
        self.logprobs = 0
        self.generation_kwargs = dict[str, Any]()
        random = np.random.default_rng(0)
        shape = (rollouts, tokens, TOP_K)
        ids = random.integers(len(self.tokenizer) - TOP_K, size=(rollouts, tokens, 1)) + np.arange(TOP_K)
        values = -np.sort(random.exponential(4, shape)).astype(np.float32)
        self.ids, self.values = (np.concatenate([table[..., :1], table], -1) for table in (ids, values))
        self.vllm_client = client = object.__new__(VLLMClient)
        client.session = requests.Session()
        client.base_url = serve(cache(self._reply))
        client.model = model
        client.get_server_info = lambda: {"model_config": {"logprobs_mode": "processed", "max_logprobs": TOP_K}}

    def generate(self) -> tuple[Any, ...]:
        if self.mode == "colocate":
            outputs = list(map(self._output, self.ids, self.values))
            return None, None, *vllm_generation.extract_logprobs([SimpleNamespace(outputs=outputs)])
        reply = pickle.loads(pickle.dumps(self.vllm_client.generate(prompts=[[0]], logprobs=self.logprobs)))
        # The result is pickled, as it would be for the other ranks.
        return None, None, reply["logprobs"], reply["logprob_token_ids"]

    def _output(self, ids: Any, values: Any) -> Any:
        params = SamplingParams(logprobs=self.logprobs, **self.generation_kwargs)
        width = self.logprobs + 1
        tokenizer = self.tokenizer if params.detokenize else None
        processor = LogprobsProcessor.from_new_request(tokenizer, SimpleNamespace(sampling_params=params))
        processor._update_sample_logprobs((ids[:, :width], values[:, :width], np.ones(len(ids), int), None))
        return SimpleNamespace(token_ids=ids[:, 0].tolist(), logprobs=processor.logprobs)

    def _reply(self, width: int) -> bytes:
        choices = []
        for ids, values in zip(self.ids[..., :width].tolist(), self.values[..., :width].tolist(), strict=True):
            names = [[f"token_id:{token}" for token in at] for at in ids]
            logprobs = {"tokens": [at[0] for at in names], "token_logprobs": [at[0] for at in values]}
            logprobs["top_logprobs"] = [dict(zip(*at, strict=True)) for at in zip(names, values, strict=True)]
            choices.append({"prompt_token_ids": [0], "token_ids": [at[0] for at in ids], "logprobs": logprobs})
        return json.dumps({"choices": choices}).encode()


def serve(reply: Callable[[int], bytes]) -> str:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = reply(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["logprobs"] + 1)
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def from_whole_lists(generation: Generation) -> Any:
    generation.logprobs = TOP_K
    logprobs = generation.generate()[2]
    generation.logprobs = 0
    return [top_k_entropy(torch.tensor(rollout), TOP_K).mean().item() for rollout in logprobs]


def reduced_early(generation: Generation) -> Any:
    with VLLMEntropy(generation, {}, TOP_K).attached():
        return generation.generate()[3]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Its tokenizer is used.")
    parser.add_argument("--rollouts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=1000)
    args = parser.parse_args()
    count = args.rollouts * args.tokens
    print("| Mode | Arm | µs a token | Ratio | KB a token | Ratio |\n|---|---|---|---|---|---|")
    for mode in ("colocate", "server"):
        generation = Generation(mode, args.model, args.rollouts, args.tokens)
        arms: dict[str, Any] = {
            "Whole lists": from_whole_lists,
            "EARS": reduced_early,
            "Stock TRL": lambda g: g.generate(),
        }
        # This call also warms up each arm.
        whole, early, _ = (arm(generation) for arm in arms.values())
        torch.testing.assert_close(early, whole)
        works = [partial(arm, generation) for arm in arms.values()]
        times = [
            statistics.median(samples) for samples in zip(*([*map(seconds, works)] for _ in range(3)), strict=True)
        ]
        peaks = list(map(peak_bytes, works))
        for name, taken, peak in zip(arms, times, peaks, strict=True):
            cells = (
                f"{taken / count * 1e6:.1f} | {taken / times[0]:.2f} | {peak / count / 1e3:.2f} | {peak / peaks[0]:.2f}"
            )
            print(f"| {mode} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
