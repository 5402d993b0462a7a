"""One rank of `test_two_ranks.py`. It trains each scenario and writes down what reached the loss."""

import json
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from trl_shaping import EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.methods import VANE
from trl_shaping.rewards import VANEReward, math_correctness_reward

from . import stand_in_vllm, tiny
from .same_update import BOTH, SETTINGS, some_equal, trained
from .watching import watch

# Three groups of two over two ranks. Only the first has signal, so rank 1 has nothing to embed or compare.
IDLE_RANK_TEXTS = ["Answer: x+x", "Answer: 3x", "no", "no", "Answer: 2x", "Answer: x+x"]

SPEEDUP_RUNS = {"full": {"num_iterations": 2, "max_steps": 6}, "lora": {"loss_type": "grpo"}, "kl": {"beta": 0.04}}


def main(model, embedder, folder):
    def run(name, trainer_class, reward=tiny.token_reward, settings=None, dataset=None, **kwargs):
        # Six rows a rank and groups of four: the middle group is split.
        split = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
        args = ShapedGRPOConfig(**tiny.settings(folder / name, **split | (settings or {})))
        trainer = trainer_class(model, reward, args, dataset or tiny.prompts(), tiny.prompts(3), **kwargs)
        records = watch(trainer)
        trainer.train()
        result = {
            "world_size": trainer.accelerator.num_processes,
            "wrapper": type(trainer.model_wrapped).__name__,
            "logged": list(trainer._logs["advantages"]),
            "log": trainer.state.log_history[0],
            "weights": torch.cat([p.flatten() for p in trainer.model.parameters()]).tolist(),
        }
        if dataset is None:
            trainer.evaluate()
        (folder / f"{name}-{trainer.accelerator.process_index}.json").write_text(
            json.dumps(result | {"records": records})
        )

    for name, changes in SPEEDUP_RUNS.items():
        settings = tiny.settings(
            folder / name, **SETTINGS | {"per_device_train_batch_size": 3, "loss_type": "dapo"} | changes
        )
        adapter = (
            {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)} if name == "lora" else {}
        )
        stock = trained(GRPOTrainer, model, some_equal, args := GRPOConfig(**settings), **adapter)
        ours = trained(ShapedGRPOTrainer, model, some_equal, ShapedGRPOConfig(**settings | BOTH), **adapter)
        result = {"world_size": args.world_size, "ours": ours, "stock": stock}
        (folder / f"speedups_{name}-{args.process_index}.json").write_text(json.dumps(result))

    # Ministral 3 scales a query by its position from 16,384 on, and here from 4 on. Rank 1's prompts are longer.
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 4}
    rope["llama_4_scaling_beta"] = 1.0
    with args.main_process_first():  # only the first rank saves
        policy = tiny.save_policy(folder / "ministral", "ministral3", rope_parameters=rope)
    settings = tiny.settings(folder / "positions", **SETTINGS, per_device_train_batch_size=4, shuffle_dataset=False)
    # A prompt that ends in 1 is live. The first step moves only long prompts, and the second mixes in short ones.
    data = Dataset.from_dict({"prompt": [f"{'long prompt ' * (1 + i % 4)}{end}" for i, end in enumerate("00111101")]})
    stock, ours = (
        trained(kind, policy, some_equal, GRPOConfig(**settings), train_dataset=data)
        for kind in (GRPOTrainer, ShapedGRPOTrainer)
    )
    result = {"world_size": args.world_size, "ours": ours, "stock": stock}
    (folder / f"speedups_positions-{args.process_index}.json").write_text(json.dumps(result))

    extractor = {"answer_extractor": tiny.parity_answer}
    run("stock", GRPOTrainer)
    run("no_method", ShapedGRPOTrainer, settings={"skip_zero_advantage": False})
    run("ears", EARSTrainer)
    run("ears_fallback", EARSTrainer, settings={"generation_kwargs": {"prefill_chunk_size": 2}})
    served = stand_in_vllm.LLM(model, logprobs_mode="processed_logprobs")
    stand_in_vllm.install(pytest.MonkeyPatch(), served)
    run("vllm_colocate", EARSTrainer, settings={"use_vllm": True, "vllm_mode": "colocate"})
    with stand_in_vllm.serving(served) as url:
        run("vllm_server", EARSTrainer, settings={"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url})
    run("vane", ShapedGRPOTrainer, methods=[VANE(embedding_model=embedder)], **extractor)
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    run("both_lora", EARSTrainer, methods=[VANE(embedding_model="policy")], peft_config=lora, **extractor)
    reward = VANEReward(tiny.token_reward, embedding_model=embedder, **extractor)
    run("vane_reward", GRPOTrainer, reward)
    run(
        "idle_rank",
        ShapedGRPOTrainer,
        math_correctness_reward,
        {"num_generations": 2, "gradient_accumulation_steps": 1, "max_steps": 1},
        Dataset.from_dict({"prompt": ["a", "b", "c"], "answer": ["2x"] * 3}),
        methods=[VANE(embedding_model="policy")],
        rollout_func=tiny.scripted(IDLE_RANK_TEXTS),
    )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
