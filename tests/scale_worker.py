"""One rank of `test_scale.py`. It runs the scenarios that it is given, and writes down what happened."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import set_seed

from trl_shaping import EARSConfig, EARSTrainer, ProcessRewardConfig, ProcessRewardTrainer
from trl_shaping._utils.ranks import rank
from trl_shaping.embeddings import SentenceEmbedder
from trl_shaping.methods import VANE, Distill
from trl_shaping.rewards import GatedProcessReward, set_correctness_reward
from trl_shaping.runs.checkpoints import saving_whole
from trl_shaping.trainers.speedups import attention, rebalancing
from trl_shaping.trainers.speedups.flat_row import FlatRow

from . import cpu_sharding, stand_in_vllm, tiny
from .overhead import skip_repeated_work
from .same_update import spy

RANKS = int(os.environ.get("WORLD_SIZE", 1))
IS_ZERO = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
IS_SHARDED = IS_ZERO or os.environ.get("ACCELERATE_USE_FSDP") == "true"
# Three groups of four, so that groups span 2 and 4 ranks. The last has equal rewards, which leaves rank 3 idle.
ANSWERS = ["A", "B", "A", "AB", "A", "C", "A", "A", "B", "C", "D", "B"]
TEXTS = [f"<think>{'xa'[i % 2] * (i + 1)}</think><answer>{answer}</answer>" for i, answer in enumerate(ANSWERS)]


def lora():
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


def wrapper(trainer):
    model = trainer.model_wrapped
    if hasattr(model, "zero_optimization_stage"):
        return f"ZeRO-{int(model.zero_optimization_stage())}"
    has_shards = any(isinstance(weight, DTensor) for weight in model.parameters())
    return "FSDP2" if isinstance(model, FSDPModule) and has_shards else type(model).__name__


def main(model, embedder, reward_model, folder, device, scenarios):
    if device == "cpu" and IS_SHARDED:
        cpu_sharding.allow()
    stand_in_vllm.install(pytest.MonkeyPatch(), served=None)
    shared = {"use_cpu": device == "cpu" and not IS_SHARDED, "optim": "sgd", "learning_rate": 0.02, "max_steps": 2}

    def finish(name, trainer, **result):
        with saving_whole(trainer):
            trainer.save_model()
        result |= {"world_size": trainer.accelerator.num_processes, "wrapper": wrapper(trainer)}
        (folder / f"{name}-{trainer.accelerator.process_index}.json").write_text(json.dumps(result))

    def grpo(name, rewards, embedding_model, settings=None, data=None, resume=None, more_methods=(), **kwargs):
        if name not in scenarios:
            return
        sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4 // RANKS, "ears_decay": 0}
        args = EARSConfig(**tiny.settings(folder / name, **shared | sizes | (settings or {})))
        set_seed(0)  # for the adapter
        trainer = EARSTrainer(
            model,
            rewards,
            args,
            data
            or Dataset.from_dict({"prompt": [f"{'a long question ' * 4}{i}" for i in range(6)], "answer": ["A"] * 6}),
            methods=[VANE(embedding_model=embedding_model), *more_methods],
            **kwargs,
        )
        rows, make_batch = [], trainer._generate_and_score_completions

        def recording(inputs):
            batch = make_batch(inputs)
            for i, row in enumerate(inputs):
                completion = batch["completion_ids"][i][batch["completion_mask"][i].bool()].tolist()
                rows.append([trainer.state.global_step, row["prompt"], completion, batch["advantages"][i].item()])
            return batch

        trainer._generate_and_score_completions = recording  # no speed-up depends on who defines this method
        passes = []
        backbone = trainer._causal_lm.base_model
        backbone.register_forward_pre_hook(lambda *_: passes.append(1) if torch.is_grad_enabled() else None)
        with (
            spy(SentenceEmbedder, "__call__") as embed,
            spy(FlatRow, "model_inputs") as pack,
            spy(rebalancing, "all_to_all") as regroup,
            spy(sys.modules["deepspeed"].zero.GatheredParameters, "__enter__") if IS_ZERO else nullcontext() as gather,
        ):
            trainer.train(resume_from_checkpoint=resume)
        embedded = [text for call in embed.call_args_list for text in call.args[1]]
        gathered = [len(getattr(call.args[0], "params", ())) for call in gather.call_args_list] if gather else []
        skipped = sum(log.get("shaping/skipped_rollouts", 0) for log in trainer.state.log_history)
        work = {"packed": pack.call_count, "regrouped": regroup.call_count, "skipped": skipped}
        teacher = trainer._teacher.model.modules() if trainer._teacher else ()
        counts = {"passes": len(passes), "teacher_units": sum(isinstance(part, FSDPModule) for part in teacher)}
        finish(name, trainer, rows=rows, embedded=embedded, work=work, gathered=gathered, **counts)

    for name, peft_config in (("full", None), ("lora", lora())):
        rewards = [set_correctness_reward, GatedProcessReward(reward_model)]
        fixed = {"rollout_func": tiny.scripted(TEXTS), "peft_config": peft_config}
        grpo(f"fixed_{name}", rewards, embedder, {"beta": 0.04}, **fixed)
        # One process, which the others are compared with, takes TRL's path.
        speedups = {"skip_zero_advantage": RANKS > 1, "share_prompts": RANKS > 1, "num_iterations": 2, "max_steps": 3}
        grpo(f"policy_{name}", rewards, "policy", speedups, **fixed)

        sampled = {"answer_extractor": tiny.parity_answer, "peft_config": peft_config}
        saving = {
            "save_strategy": "steps",
            "save_steps": 1,
            "optim": "adamw_torch",
            "learning_rate": 1e-3,
        }
        synced = {} if peft_config else {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1}
        grpo(f"sampled_{name}", tiny.token_reward, "policy", saving | synced, **sampled)
        grpo(
            f"vllm_{name}", tiny.token_reward, "policy", saving | {"use_vllm": True, "vllm_mode": "colocate"}, **sampled
        )
        checkpoint = str(folder / f"sampled_{name}/checkpoint-1")
        grpo(f"resumed_{name}", tiny.token_reward, "policy", saving | synced, resume=checkpoint, **sampled)

        if f"reward_model_{name}" not in scenarios:
            continue
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // RANKS}
        args = ProcessRewardConfig(**tiny.reward_settings(folder / f"reward_model_{name}", **shared | sizes))
        trainer = ProcessRewardTrainer(model, args, tiny.targets(), tiny.targets(7, seed=1), peft_config=peft_config)
        trainer.train()
        finish(f"reward_model_{name}", trainer, metrics=trainer.evaluate())

    grpo("distill", rewards, "policy", more_methods=[Distill(teacher=model)], rollout_func=tiny.scripted(TEXTS))

    one_row = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 12 // RANKS, "max_steps": 2}
    grpo("one_row", rewards, "policy", speedups | one_row | {"num_iterations": 1}, rollout_func=tiny.scripted(TEXTS))

    attend = attention.Rectangles.attend
    faults = {"crash": lambda *_: 1 / 0, "wrong_on_one_rank": lambda *args: attend(*args) * (1 + (rank() == 1))}
    for name, fault in faults.items():
        with patch.object(attention.Rectangles, "attend", fault):
            grpo(name, rewards, "policy", speedups, rollout_func=tiny.scripted(TEXTS))

    stream = tiny.prompts().to_iterable_dataset(num_shards=4)
    grpo("stream", tiny.token_reward, embedder, {"shuffle_dataset": False}, stream, answer_extractor=tiny.parity_answer)


if __name__ == "__main__":
    skip_repeated_work()
    main(*sys.argv[1:4], Path(sys.argv[4]), sys.argv[5], sys.argv[6:])
