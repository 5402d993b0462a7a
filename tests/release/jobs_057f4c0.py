"""Small jobs that store the first formats. `python -m tests.release.jobs_057f4c0 FOLDER` runs them."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import torch
import transformers

from tests import tiny
from tests.files import write_jsonl
from trl_shaping import EARSConfig, EARSTrainer
from trl_shaping.cli import main
from trl_shaping.methods import VANE
from trl_shaping.rewards import GatedProcessReward

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "logging_steps": 2}
SWEEP = {
    "output_dir": "sweep",
    "seeds": [1],
    "train": tiny.settings("unused", **SAVING)
    | {"model_name_or_path": "model", "dataset_name": "task.jsonl", "reward_funcs": ["tests.tiny.token_reward"]},
    "eval": {"tasks": ["task.jsonl"], "num_samples": 2, "max_new_tokens": 4},
    "options": {"method": {"grpo": {"command": "none"}, "ears": {"method": "ears"}}},
    "grid": {"method": ["grpo", "ears"]},
}
TRACES = [
    *("traces", "--dataset_name", "task.jsonl", "--output_dir", "traces", "--traces_per_question", "2"),
    *("--weak_traces", "{model_name_or_path: model, max_new_tokens: 40}", "--teachers", "{file: task.jsonl}"),
]


def scripted_trainer():
    """Its rollouts are written in advance, so that its weights do not depend on how the CPU draws random numbers."""
    settings = tiny.settings("scripted", **SAVING, adam_epsilon=1e-2, ears_decay=0, log_rollouts=True)
    return EARSTrainer(
        "model",
        tiny.token_reward,
        EARSConfig(**settings),
        tiny.prompts(),
        methods=[VANE(embedding_model="policy")],
        answer_extractor=tiny.parity_answer,
        rollout_func=tiny.scripted(["ab", "c", "def", "gh", "ijkl"]),
    )


def head_scores():
    return GatedProcessReward("reward-model").head_scores(["q0", "q1"], ["so", "and then"])


def write(embedder):
    tokenizer = tiny.tokenizer()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes, **ids)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list("6789"))]
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    write_jsonl(Path("task.jsonl"), [{"prompt": f"q{i}", "answer": "A", "reasoning": "so " * i} for i in range(1, 5)])

    scripted_trainer().train()
    Path("sweep.json").write_text(json.dumps(SWEEP))
    main(["sweep", "--config", "sweep.json"])
    main([*TRACES, "--embedding_model", embedder])
    sources = ["--model_name_or_path", "model", "--dataset_name", "traces", "--test_split_size", "0"]
    main(["reward-model", *sources, "--output_dir", "reward-model", "--max_steps", "2", "--save_strategy", "no"])
    Path("head_scores.json").write_text(json.dumps(head_scores().tolist()))

    shutil.move("scripted/checkpoint-2/model.safetensors", "scripted_weights.safetensors")
    for folder in ("scripted/checkpoint-2", "sweep/ears/seed-1/checkpoint-2", "embedder"):
        shutil.rmtree(folder)
    for pattern in ("README.md", "*.log", ".*lock"):
        for file in Path().rglob(pattern):
            file.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write(tiny.save_embedder(Path("embedder")))
