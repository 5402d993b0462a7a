"""What we rely on in vLLM's replies. CI holds the stand-in to it, and `make test-vllm` the real engine too."""

from types import SimpleNamespace

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM

from tests import stand_in_vllm

from . import cpu_build

PROMPT, TOP, TEMPERATURE = [20, 21, 22], 5, 1.7
SAMPLING = {"n": 6, "max_tokens": 12, "temperature": TEMPERATURE, "logprobs": TOP}
either = pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.vllm)])


@either
def generate(request, wide_model):
    if request.param == "real":
        vllm = request.getfixturevalue("real_vllm")
        llm, params = vllm.LLM(wide_model, logprobs_mode="processed_logprobs", **cpu_build.OPTIONS), vllm.SamplingParams
    else:
        llm, params = stand_in_vllm.LLM(wide_model, "processed_logprobs"), SimpleNamespace

    def generate(**changes):
        (result,) = llm.generate([{"prompt_token_ids": PROMPT}], params(**SAMPLING | changes), use_tqdm=False)
        assert (result.prompt_token_ids, len(result.outputs)) == (PROMPT, SAMPLING["n"])
        return result.outputs

    return generate


@either
def url(request, wide_model):
    if request.param == "real":
        yield request.getfixturevalue("real_server")
    else:
        with stand_in_vllm.serving(stand_in_vllm.LLM(wide_model, "processed_logprobs"), cpu_build.WINDOW) as url:
            yield url


@pytest.fixture(scope="module")
def expected(wide_model):
    """For each position, the sampled token and then the likeliest, each with its logprob."""
    policy = AutoModelForCausalLM.from_pretrained(wide_model)

    def expected(tokens):
        table = (policy(torch.tensor([[*PROMPT, *tokens]])).logits[0, len(PROMPT) - 1 : -1] / TEMPERATURE).log_softmax(
            -1
        )
        return [
            [
                (listed, pytest.approx(row[listed].item(), abs=1e-3))
                for listed in (token, *row.topk(TOP).indices.tolist())
            ]
            for token, row in zip(tokens, table, strict=True)
        ]

    return expected


def test_each_position_lists_the_sampled_token_and_the_likeliest(generate, expected):
    positions = []
    for output in generate():
        found = [[(token, entry.logprob) for token, entry in at.items()] for at in output.logprobs]
        assert found == [list(dict(at).items()) for at in expected(output.token_ids)]
        positions += output.logprobs
    assert {len(at) for at in positions} == {TOP, TOP + 1}
    assert all((next(iter(at.values())).rank > TOP) == (len(at) > TOP) for at in positions)


def test_flat_logprobs_repeat_a_sampled_token_that_is_among_the_likeliest(generate, expected):
    for output in generate(flat_logprobs=True, detokenize=False):
        assert output.logprobs.logprobs == [value for at in expected(output.token_ids) for _, value in at]


def test_a_completion_keeps_its_stop_token(generate):
    for output in generate(stop_token_ids=list(range(104))):
        assert (len(output.token_ids), output.finish_reason) == (1, "stop")
    assert {output.finish_reason for output in generate(max_tokens=1)} >= {"length"}


def test_more_than_twenty_logprobs_are_refused(generate):
    with pytest.raises(Exception, match="greater than max allowed"):
        generate(logprobs=21)


def complete(url, **changes):
    body = {"prompt": PROMPT, "return_token_ids": True, "return_tokens_as_token_ids": True} | SAMPLING | changes
    return requests.post(f"{url}/v1/completions", json=body)


def test_a_server_lists_the_same_by_token_id(url, expected):
    choices = complete(url).json()["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [PROMPT] * SAMPLING["n"]
    for choice in choices:
        listed = expected(choice["token_ids"])
        assert choice["logprobs"]["token_logprobs"] == [at[0][1] for at in listed]
        assert choice["logprobs"]["top_logprobs"] == [{f"token_id:{t}": value for t, value in at} for at in listed]


def test_a_server_gives_its_settings_and_keeps_to_them(url, wide_model):
    (card,) = requests.get(f"{url}/v1/models").json()["data"]
    assert (card["root"], card["max_model_len"]) == (wide_model, cpu_build.WINDOW)
    config = requests.get(f"{url}/server_info?config_format=json").json()["vllm_config"]["model_config"]
    assert (config["logprobs_mode"], config["max_logprobs"]) == ("processed_logprobs", 20)
    room = cpu_build.WINDOW - len(PROMPT)
    statuses = [
        complete(url, n=1, **changes).status_code
        for changes in ({"max_tokens": room}, {"max_tokens": room + 1}, {"logprobs": 21})
    ]
    assert statuses == [200, 400, 400]
