"""Tiny real models, data and settings."""

import random
import string
from functools import cache
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt and open_think %}<think>\n{% endif %}"
)
EMBEDDER_WINDOW = 32
TEACHERS = ["long", "short", "vowel", "sometimes"]
# Its last two layers reuse the keys and values of the first two.
GEMMA_4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
GEMMA_4 |= {
    "sliding_window": 4,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 128,
}


def tokenizer(special_tags=True):
    """One token a character, with the tags as special tokens, which TRL's `completions` drop."""
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<end>", "<unk>", *TAGS, *string.printable[:97]])}
    characters = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    characters.decoder = decoders.Fuse()
    (characters.add_special_tokens if special_tags else characters.add_tokens)(TAGS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters,
        pad_token="<pad>",
        eos_token="<end>",
        unk_token="<unk>",
        chat_template=CHAT_TEMPLATE,
    )


def save_policy(folder, architecture="llama", **settings):
    tok = tokenizer()
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(tok),
        intermediate_size=64,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=tok.eos_token_id,
        pad_token_id=tok.pad_token_id,
        # Large weights, so that entropy differs between tokens.
        **{
            "hidden_size": 32,
            "head_dim": 16,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "initializer_range": 0.3,
        }
        | settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Digits end a completion too, so that lengths differ.
    model.generation_config.eos_token_id = [tok.eos_token_id, *tok.convert_tokens_to_ids(list("6789"))]
    model.save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)


def save_backbone(folder, architecture):
    """GPT-2 has absolute positions. DistilBERT reads both ways, and its classifier adds a layer under the heads."""
    if architecture == "llama":
        return save_policy(folder)
    tok = tokenizer()
    sizes = {"hidden_size": 32, "hidden_dim": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": tok.eos_token_id, "pad_token_id": tok.pad_token_id}
    config = transformers.AutoConfig.for_model(architecture, vocab_size=len(tok), initializer_range=0.3, **sizes, **ids)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)


def save_embedder(folder):
    characters = string.printable[:94]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *characters, *(f"##{c}" for c in characters)]
    pieces = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, max_input_chars_per_word=10**6))
    pieces.normalizer = normalizers.BertNormalizer(lowercase=False)
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pieces.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, pad_token="[PAD]", unk_token="[UNK]", model_max_length=EMBEDDER_WINDOW
    ).save_pretrained(folder / "bert")
    config = transformers.BertConfig(
        vocab_size=len(tokens), hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder / "bert")
    SentenceTransformer(str(folder / "bert"), device="cpu").save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")


@cache
def load_embedder(path):
    return SentenceTransformer(path, device="cpu")


def prompts(count=24):
    return Dataset.from_dict({"prompt": [f"q{'x' * (i % 5)}{i}?" for i in range(count)]})


def settings(output_dir, **overrides):
    return {
        "output_dir": str(output_dir),
        "use_cpu": True,
        "bf16": False,
        "max_steps": 3,
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 10,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | overrides


def reward_settings(output_dir, **overrides):
    values = settings(output_dir, **overrides)
    return {key: value for key, value in values.items() if key not in ("num_generations", "max_completion_length")}


def targets(count=16, seed=0):
    """Two traces a question, with scores that can be learned from the trace."""
    rng, rows = random.Random(seed), []
    for i in range(count):
        length, letter = rng.choice([2, 20]), rng.choice("ax")
        scores = [length / 20, 1 - length / 20, float(letter == "a"), float(letter == "x") if i % 3 else None]
        rows.append({"question": f"q{i // 2}", "reasoning": letter * length, "scores": scores, "teachers": TEACHERS})
    return Dataset.from_list(rows)


def score(ids):
    return None if sum(ids) % 11 == 0 else float(sum(ids) % 3)


def token_reward(completion_ids, **kwargs):
    """Arbitrary but repeatable, and sometimes None."""
    return [score(ids) for ids in completion_ids]


def parity_answer(text):
    return sum(map(ord, text)) % 3


def scripted(texts):
    """A `rollout_func` that writes `texts` over and over, in the order of the global batch."""

    def rollout(prompts, trainer):
        tok = trainer.processing_class
        rendered = [
            p
            if isinstance(p, str)
            else tok.apply_chat_template(p, tokenize=False, add_generation_prompt=True, **trainer.chat_template_kwargs)
            for p in prompts
        ]
        first = trainer.accelerator.process_index * len(prompts)
        written = [texts[(first + i) % len(texts)] + tok.eos_token for i in range(len(prompts))]
        return {"prompt_ids": tok(rendered)["input_ids"], "completion_ids": tok(written)["input_ids"], "logprobs": None}

    return rollout


def tool_user(model):
    """The policy and a tokenizer with Qwen3's chat template, whose tool calls TRL can parse."""
    tok = tokenizer()
    tok.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tok.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    policy = transformers.AutoModelForCausalLM.from_pretrained(model)
    policy.resize_token_embeddings(len(tok), mean_resizing=False)
    policy.generation_config.eos_token_id = tok.eos_token_id
    return policy, tok


def script_turns(trainer, turns):
    """The policy writes each next list of `turns`. TRL parses those texts and runs the tools that they call."""
    tok = trainer.processing_class
    trainer._generate_single_turn = lambda *a, **k: (
        tok([text + tok.eos_token for text in next(turns)])["input_ids"],
        None,
        None,
    )
