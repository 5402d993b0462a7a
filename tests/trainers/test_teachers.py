"""Teachers that differ from the policy: in their end tokens, positions, adapter, vocabulary or place."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests import stand_in_vllm, tiny
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.methods import Distill
from trl_shaping.trainers.teachers.vocabulary import UNKNOWN_TOKEN_LOGPROB

END = 1
OTHER_END = tiny.tokenizer().convert_tokens_to_ids("</answer>")
PROMPTS = ["q?", "a much longer question?"]
REPLIES = ["abc", "a", "hello", "xy"]


class Keeping(Distill):
    def token_advantages(self, tokens):
        self.rows = {
            tuple(ids[mask].tolist()): logps[mask]
            for ids, logps, mask in zip(tokens.ids, tokens.teacher_logps, tokens.mask, strict=True)
        }
        return super().token_advantages(tokens)


def loaded(folder, end_ids=END):
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    model.generation_config.eos_token_id = end_ids
    return model


def scored(policy, teacher, folder, method=None, rollout=None, **settings):
    """The teacher's log-probs of a reply to each prompt. The replies to a prompt start with its first letter."""

    def replies(prompts, trainer):
        tokenizer = trainer.processing_class
        texts = [f"{prompt[0]}{REPLIES[row % 4]}<end>" for row, prompt in enumerate(prompts)]
        return {
            "prompt_ids": tokenizer(prompts).input_ids,
            "completion_ids": tokenizer(texts).input_ids,
            "logprobs": None,
        }

    args = ShapedGRPOConfig(**tiny.settings(folder, max_steps=1, **settings))
    method = Keeping(teacher=teacher, **method or {})
    rows = Dataset.from_dict({"prompt": PROMPTS})
    ShapedGRPOTrainer(policy, None, args, rows, methods=[method], rollout_func=rollout or replies).train()
    assert len(method.rows) == (1 if rollout else 8)
    return method.rows


@torch.no_grad()
def assert_as_read_alone(rows, teacher, end_ids=(END,)):
    for ids, logps in rows.items():
        prompt = next(ids_of for ids_of in tiny.tokenizer()(PROMPTS).input_ids if ids_of[0] == ids[0])
        whole = teacher(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = whole[range(len(ids)), ids]
        expected[-1] = whole[-1, list(end_ids)].logsumexp(0)
        torch.testing.assert_close(logps, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("share_prompts", [True, False])
def test_absolute_positions_do_not_count_the_padding(model, tmp_path, share_prompts):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "initializer_range": 0.3, "bos_token_id": None}
    config = AutoConfig.for_model("gpt2", vocab_size=len(tiny.tokenizer()), eos_token_id=END, **sizes)
    teacher = AutoModelForCausalLM.from_config(config)
    assert_as_read_alone(scored(loaded(model), teacher, tmp_path, share_prompts=share_prompts), teacher)


@pytest.mark.parametrize("as_folder", [True, False])
def test_a_lora_teacher_scores_with_its_adapter(model, tmp_path, as_folder):
    teacher = get_peft_model(loaded(model), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    teacher.save_pretrained(tmp_path / "adapter")
    rows = scored(loaded(model), tmp_path / "adapter" if as_folder else teacher, tmp_path)
    assert_as_read_alone(rows, teacher, ends_of(model, as_folder))


def ends_of(folder, is_saved):
    return AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id if is_saved else [END]


def test_a_token_beyond_the_teachers_vocabulary_is_unlikely(model, tmp_path):
    policy = loaded(model)
    policy.resize_token_embeddings(128, mean_resizing=False)

    def beyond(prompts, trainer):
        return {"prompt_ids": [[20, 21]] * 8, "completion_ids": [[22, 127, END]] * 8, "logprobs": None}

    (logps,) = scored(policy, loaded(model), tmp_path, rollout=beyond).values()
    assert logps[1] == UNKNOWN_TOKEN_LOGPROB < logps[[0, 2]].min()


class TestServer:
    @pytest.fixture
    def served(self, tmp_path):
        """An instruct model, whose template ends a turn with another token than the policy's."""
        folder = tiny.save_policy(tmp_path / "instruct", "qwen2")
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = tokenizer.chat_template.replace("eos_token", "'</answer>'")
        tokenizer.save_pretrained(folder)
        return stand_in_vllm.LLM(folder)

    def test_its_own_end_of_a_turn_counts_as_ending(self, model, served, tmp_path):
        with stand_in_vllm.serving(served) as url:
            assert_as_read_alone(scored(loaded(model), url, tmp_path), served.model, [END, OTHER_END])

    def test_it_gets_the_key_and_the_models_name(self, model, served, tmp_path, monkeypatch):
        with stand_in_vllm.serving(served, others=["first"], key="sesame") as url:
            with pytest.raises(ValueError, match="401"):
                scored(model, url, tmp_path)
            monkeypatch.setenv("VLLM_API_KEY", "sesame")
            with pytest.raises(ValueError, match=r"has first, served\. Name one of them in teacher_model"):
                scored(model, url, tmp_path)
            rows = scored(loaded(model), url, tmp_path, method={"teacher_model": "served"})
        assert_as_read_alone(rows, served.model, [END, OTHER_END])


def ending_with(folder, token, chance_logit):
    """A model that writes uniformly at random, except that it favours ending with this token."""
    config = AutoConfig.for_model(
        "phi", vocab_size=len(tiny.tokenizer()), hidden_size=16, intermediate_size=16, num_hidden_layers=1
    )
    config.update({"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": token})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.lm_head.weight.zero_()
        model.lm_head.bias[[END, OTHER_END]] = -12.0
        model.lm_head.bias[token] = chance_logit
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("policys_ends", [[END], [END, OTHER_END]], ids=["one end", "two ends"])
def test_the_student_learns_to_end_whichever_token_the_teacher_ends_with(tmp_path, policys_ends):
    """The teacher ends with a chance of 35% at each token, and the student starts at 3%."""

    def cut_off(teachers_end):
        policy = loaded(ending_with(tmp_path / "student", END, 1.0), policys_ends)
        method = Distill(teacher=ending_with(tmp_path / "teacher", teachers_end, 4.0))
        settings = tiny.settings(tmp_path, max_steps=20, learning_rate=0.03, per_device_train_batch_size=32)
        trainer = ShapedGRPOTrainer(policy, None, ShapedGRPOConfig(**settings), tiny.prompts(), methods=[method])
        trainer.train()
        return [logged["completions/clipped_ratio"] for logged in trainer.state.log_history[:-1]]

    same = cut_off(END)
    assert same[0] > 0.5 > 0.2 > same[-1]
    assert cut_off(OTHER_END) == pytest.approx(same, abs=0.1)
