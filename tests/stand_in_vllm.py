"""An engine with vLLM's interface and logprob format, on a transformers model. All of TRL's own vLLM code runs on it.

As `SamplingParams.logprobs` documents, each position has the sampled token and then the k likeliest, in a dict or with
`flat_logprobs` in one list. vllm_engine/test_contract.py holds it to the real engine's replies.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from trl.generation import vllm_client, vllm_generation

from trl_shaping._utils.loading import apart_from_training
from trl_shaping._utils.names import as_list

DEFAULTS = {"n": 1, "seed": None, "logprobs": None, "stop_token_ids": (), "flat_logprobs": False}
DEFAULTS |= {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}


class LLM:
    def __init__(self, model, logprobs_mode="raw_logprobs", max_logprobs=20, seed=0, **options):
        with apart_from_training():
            self.model = AutoModelForCausalLM.from_pretrained(model)
        self.name, self.logprobs_mode, self.max_logprobs = str(model), logprobs_mode, max_logprobs
        self.requests = []
        self._random = torch.Generator().manual_seed(seed)
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=worker))

    def load_weights(self, weights):
        for name, weight in weights:
            self.model.get_parameter(name).data.copy_(weight)

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, use_tqdm=False):
        params = SimpleNamespace(**DEFAULTS | vars(sampling_params))
        self.requests.append(params)
        if (params.logprobs or 0) > self.max_logprobs:
            raise ValueError(f"Requested sample logprobs of {params.logprobs}, which is greater than max allowed")
        rows = [prompt["prompt_token_ids"] for prompt in prompts]
        return [
            SimpleNamespace(prompt_token_ids=ids, outputs=[self._sample(ids, params) for _ in range(params.n)])
            for ids in rows
        ]

    @torch.no_grad()
    def prompt_logprobs(self, ids):
        """Of the given tokens only, and at temperature 1 whatever the request says."""
        logprobs = self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return [None, *({str(t): {"logprob": logprobs[i, t].item(), "rank": 1}} for i, t in enumerate(ids[1:]))]

    @torch.no_grad()
    def _sample(self, prompt, params):
        random = self._random if params.seed is None else torch.Generator().manual_seed(params.seed)
        ends = {*params.stop_token_ids, *as_list(self.model.generation_config.eos_token_id)}
        tokens, logprobs, flat = [], [], []
        while len(tokens) < params.max_tokens and not ends & set(tokens):
            ids = torch.tensor([prompt + tokens])
            raw = self.model(ids).logits[:, -1].float()
            logits = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(ids, raw) / params.temperature
            logits = TopPLogitsWarper(params.top_p)(ids, TopKLogitsWarper(params.top_k or raw.size(1))(ids, logits))
            tokens.append(torch.multinomial(logits.softmax(-1), 1, generator=random).item())
            values = (raw if self.logprobs_mode == "raw_logprobs" else logits).log_softmax(-1)[0]
            ranks = [(tokens[-1], int((values >= values[tokens[-1]]).sum()))]
            ranks += [(token, i + 1) for i, token in enumerate(values.topk(params.logprobs or 0).indices.tolist())]
            logprobs.append({token: SimpleNamespace(logprob=values[token].item(), rank=rank) for token, rank in ranks})
            flat += [values[token].item() for token, _ in ranks]
        return SimpleNamespace(
            token_ids=tokens,
            logprobs=SimpleNamespace(logprobs=flat) if params.flat_logprobs else logprobs,
            finish_reason="stop" if tokens[-1] in ends else "length",
        )


def install(monkeypatch, served):
    """`served` takes the weights that TRL would send to a server over NCCL."""

    def is_available(min_version=None):
        return min_version is None

    for name, value in {"is_vllm_available": is_available, "LLM": LLM, "SamplingParams": SimpleNamespace}.items():
        monkeypatch.setattr(vllm_generation, name, value, raising=False)
    monkeypatch.setattr(vllm_client, "is_vllm_available", is_available)
    client = vllm_client.VLLMClient
    monkeypatch.setattr(client, "init_communicator", lambda *args, **kwargs: None)
    monkeypatch.setattr(client, "update_named_params", lambda _, metadata, weights: served.load_weights(weights))


@contextmanager
def serving(llm, window=2048, others=(), key=None):
    """The URL of a server on loopback with the routes of `vllm serve`. It lists the `others` before its own model."""
    one_at_a_time = threading.Lock()

    def tokenize(body):
        tokenizer = AutoTokenizer.from_pretrained(llm.name)
        return {"tokens": tokenizer.apply_chat_template(body["messages"], return_dict=False)}

    def completions(body):
        if body.get("model") in others:
            raise ValueError("This is another model")
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        if max(map(len, prompts)) + body["max_tokens"] > window:
            raise ValueError("This model's maximum context length is exceeded")
        if body.get("prompt_logprobs") is not None:
            return {"choices": [{"prompt_logprobs": llm.prompt_logprobs(ids)} for ids in prompts]}
        with one_at_a_time:
            results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], SimpleNamespace(**body))
        return {"choices": [_choice(result, output) for result in results for output in result.outputs]}

    config = {"logprobs_mode": llm.logprobs_mode, "max_logprobs": llm.max_logprobs, "return_sampling_mask": False}
    card = {"id": "served", "root": llm.name, "max_model_len": window}
    routes = {
        "/health": lambda body: {},
        "/reset_prefix_cache": lambda body: {"success": True},
        "/server_info": lambda body: {"vllm_config": {"model_config": config}},
        "/v1/models": lambda body: {"data": [*({"id": name} for name in others), card]},
        "/v1/completions": completions,
        "/tokenize": tokenize,
        "/detokenize": lambda body: {"prompt": AutoTokenizer.from_pretrained(llm.name).decode(body["tokens"])},
    }

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                status, reply = 200, routes[self.path.partition("?")[0]](body)
            except KeyError:
                status, reply = 404, {}
            except ValueError as error:
                status, reply = 400, {"error": {"message": str(error)}}
            if key and self.headers["Authorization"] != f"Bearer {key}":
                status, reply = 401, {"error": "Unauthorized"}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).replace("NaN", "null").encode())

        do_GET = do_POST = answer

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def _choice(result, output):
    listed = [{f"token_id:{t}": max(entry.logprob, -9999.0) for t, entry in at.items()} for at in output.logprobs]
    tokens = [f"token_id:{token}" for token in output.token_ids]
    sampled = [top[token] for token, top in zip(tokens, listed, strict=True)]
    return {
        "prompt_token_ids": result.prompt_token_ids,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "logprobs": {"tokens": tokens, "token_logprobs": sampled, "top_logprobs": listed},
    }
