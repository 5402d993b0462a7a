"""In TRL's own trainers, our rewards judge the text that they judge in ours."""

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.chat_template_utils import add_response_schema

from tests import tiny
from trl_shaping.rewards import VANEReward, completion_texts, set_correctness_reward, think_answer_format_reward

CHAT = [{"role": "user", "content": "q"}]
TEXTS = ["<think>so</think><answer>A</answer>", "so</think><answer>A</answer>", "<answer>B</answer>", "A"]


@pytest.fixture(params=[(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)], ids=["grpo", "rloo"])
def scores(request, model, tmp_path):
    """What the reward gives `TEXTS` in one step."""
    trainer_class, config_class = request.param

    def scores(reward, prompt="q", policy=model, tokenizer=None, **settings):
        settings |= {"max_steps": 1, "per_device_train_batch_size": 4, "max_completion_length": 60, "beta": 0.0}
        args = config_class(**tiny.settings(tmp_path, **settings))
        data = Dataset.from_dict({"prompt": [prompt], "answer": ["A"]})
        trainer = trainer_class(policy, reward, args, data, processing_class=tokenizer)
        ids = trainer.processing_class([text + trainer.processing_class.eos_token for text in TEXTS])["input_ids"]
        generate = trainer._generate_single_turn

        def scripted(*args, **kwargs):
            generated = generate(*args, **kwargs)
            return (ids, *generated[1:]) if isinstance(generated, tuple) else ids

        trainer._generate_single_turn = scripted
        trainer.train()
        (values,) = trainer._logs["rewards"].values()
        return list(values)

    return scores


@pytest.mark.parametrize("prompt", ["q", CHAT], ids=["text", "chat"])
def test_tags_that_are_special_tokens_are_seen(scores, prompt):
    assert scores(think_answer_format_reward, prompt) == [1, -1, -1, -1]
    assert scores(set_correctness_reward, prompt) == [1, 1, -1, -1]


def test_a_tag_that_the_template_wrote_is_seen(scores):
    assert scores(think_answer_format_reward, CHAT, chat_template_kwargs={"open_think": True}) == [-1, 1, -1, -1]


def test_tags_that_trls_parser_took_out_are_seen(scores, model):
    policy, tokenizer = tiny.tool_user(model)
    assert scores(think_answer_format_reward, CHAT, policy, add_response_schema(tokenizer)) == [1, -1, -1, -1]


def test_a_wrapper_that_edits_a_completion_is_obeyed(scores):
    seen = []

    def editing(prompts, completions, **kwargs):
        seen.extend(completion_texts(prompts, ["edited", *completions[1:]], **kwargs))
        return [0.0] * len(completions)

    scores(editing)
    assert seen == ["edited", *TEXTS[1:]]


def test_vane_shapes_the_rewards(scores):
    # The answers are A, A, B and none, so 1 - their share is 1/2, 1/2, 3/4 and 3/4. The intensity is 2.
    assert scores(VANEReward(set_correctness_reward, balance=1)) == [2, 2, -2.5, -2.5]
