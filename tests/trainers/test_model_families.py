"""Replies of each model family, through real trainers with TRL's chat templates."""

from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl.chat_template_utils import add_response_schema

from tests import tiny
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts
from trl_shaping.answers.tags import reasoning_of
from trl_shaping.rewards import completion_texts, math_correctness_reward, think_answer_format_reward


class Family(NamedTuple):
    template: str
    opening: str
    closing: str
    call: str
    end: str
    other_marks: str


FAMILIES = {
    "gpt-oss": Family(
        "gptoss",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        ' to=functions.check<|channel|>commentary json<|message|>{"guess": "TEXT"}<|call|>',
        "<|return|>",
        "<|channel|> <|message|> <|end|> <|start|> <|call|>",
    ),
    "Gemma 4": Family(
        "gemma4",
        "<|channel>thought\n",
        "<channel|>",
        '<|tool_call>call:check{guess:<|"|>TEXT<|"|>}<tool_call|>',
        "<turn|>",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|turn>',
    ),
    "Mistral": Family(
        "mistral_medium_3_5",
        "[THINK]",
        "[/THINK]",
        '[TOOL_CALLS]check[ARGS]{"guess": "TEXT"}',
        "</s>",
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [INST] [/INST]",
    ),
    "Qwen3": Family(
        "qwen3",
        "<think>",
        "</think>",
        '<tool_call>\n{"name": "check", "arguments": {"guess": "TEXT"}}\n</tool_call>',
        "<|im_end|>",
        "<|im_start|> <tool_call> </tool_call>",
    ),
}


def response_template(opening, closing, start, end):
    fields = {"reasoning_content": {"open": opening, "close": closing}, "content": {"close": end}}
    return {"defaults": {"role": "assistant"}, "start_anchor": start, "fields": fields}


def tokenizer_of(family, parses):
    file = Path(trl.__file__).parent / f"chat_templates/{family.template}.jinja"
    if not file.exists():
        pytest.skip("this TRL lacks the template")
    tokenizer = tiny.tokenizer(special_tags=False)
    special = {"eos_token": family.end, "bos_token": "<s>", "extra_special_tokens": family.other_marks.split()}
    tokenizer.add_special_tokens(special)
    tokenizer.chat_template = file.read_text()
    if parses and family.opening == "[THINK]":  # TRL has none for it
        tokenizer.response_template = response_template("[THINK]", "[/THINK]", "[/INST]", "</s>")
        return tokenizer
    return add_response_schema(tokenizer) if parses else tokenizer


@pytest.fixture
def judged(model, tmp_path):
    """Each text's correctness, format reward, answer and reasoning, from one step."""

    def judged(tokenizer, rollout_func, **settings):
        torch.manual_seed(0)
        policy, traces = AutoModelForCausalLM.from_pretrained(model), []
        policy.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        policy.generation_config.eos_token_id = tokenizer.eos_token_id

        def reading(prompts, completions, **kwargs):
            traces.extend(map(reasoning_of, completion_texts(prompts, completions, **kwargs)))
            return [0.0] * len(prompts)

        settings |= {"max_steps": 1, "per_device_train_batch_size": 4, "log_rollouts": True}
        data = Dataset.from_list([{"prompt": [{"role": "user", "content": "5 times 5?"}], "answer": "25"}])
        rewards = [math_correctness_reward, think_answer_format_reward, reading]
        args = ShapedGRPOConfig(**tiny.settings(tmp_path, **settings))
        ShapedGRPOTrainer(policy, rewards, args, data, processing_class=tokenizer, rollout_func=rollout_func).train()
        log = read_rollouts(tmp_path).fillna({"answer": ""})
        columns = ["rewards/math_correctness_reward", "rewards/think_answer_format_reward", "answer"]
        return [(*row, trace) for row, trace in zip(log[columns].values.tolist(), traces, strict=True)]

    return judged


@pytest.mark.parametrize("parses", [False, True], ids=["flat", "with a response template"])
@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_final_reply_is_judged(judged, name, parses):
    family = FAMILIES[name]
    texts = [
        f"{family.opening}Maybe \\boxed{{25}}, but",
        f"{family.opening}\\boxed{{24}}? No.{family.closing}<answer>25</answer>",
        f"{family.opening}\\boxed{{25}}? No.{family.closing}It is \\boxed{{24}}.",
        family.call.replace("TEXT", "\\\\boxed{25}"),
    ]
    assert judged(tokenizer_of(family, parses), tiny.scripted(texts)) == [
        (0, -1, "", "Maybe \\boxed{25}, but"),
        (1, 1, "25", "\\boxed{24}? No."),
        (0, -1, "24", "\\boxed{25}? No."),
        (0, -1, "", ""),
    ]


@pytest.mark.parametrize("parses", [False, True])
def test_reasoning_that_the_prompt_has_closed_counts_as_the_one_block(judged, parses):
    texts = ["<answer>25</answer>", "<think>so</think><answer>25</answer>"]
    settings = {"chat_template_kwargs": {"enable_thinking": False}}
    verdicts = judged(tokenizer_of(FAMILIES["Qwen3"], parses), tiny.scripted(texts), **settings)
    assert [row[:2] for row in verdicts[:2]] == [(1, 1), (1, -1)]


def test_marks_that_only_the_response_template_knows(judged):
    tokenizer = tokenizer_of(FAMILIES["Qwen3"], parses=False)
    tokenizer.response_template = response_template("((", "))", "<|im_start|>assistant\n", "<|im_end|>")
    verdicts = judged(tokenizer, tiny.scripted(["((Maybe \\boxed{25}", "((\\boxed{24}?))<answer>25</answer>"]))
    assert [row[:3] for row in verdicts[:2]] == [(0, -1, ""), (1, 1, "25")]


def test_a_call_ends_with_its_turn_and_a_later_turn_may_start_in_reasoning(judged):
    tokenizer = tokenizer_of(FAMILIES["Mistral"], parses=False)
    call = FAMILIES["Mistral"].call.replace("TEXT", "24") + "</s>"
    episodes = [(call, "[TOOL_RESULTS]no[/TOOL_RESULTS]", "Answer: 25</s>"), (call, "no[THINK]", "\\boxed{25} or")] * 2

    def rollout(prompts, trainer):
        pieces = [tokenizer(list(episode))["input_ids"] for episode in episodes]
        masks = [[1] * len(first) + [0] * len(result) + [1] * len(last) for first, result, last in pieces]
        ids = [[token for piece in episode for token in piece] for episode in pieces]
        return {"prompt_ids": [[5, 6]] * 4, "completion_ids": ids, "env_mask": masks, "logprobs": None}

    assert [row[0] for row in judged(tokenizer, rollout)] == [1, 0, 1, 0]
