"""TRL's async trainer without a GPU, and its rollout loop held to the synchronous trainer.

Stand-ins take the place of the flash-attention kernel and of the weight transfer over NCCL. The rest is TRL's.
"""

from unittest.mock import MagicMock, patch

import pytest
import torch
from datasets import Dataset
from trl.trainer import async_grpo_trainer

from trl_shaping import AsyncShapedGRPOConfig, AsyncShapedGRPOTrainer, ShapedGRPOConfig, ShapedGRPOTrainer

from . import stand_in_flash, tiny

GROUPS, SIZE = 8, 4
TEMPERATURE = 0.8


def install(monkeypatch, served=None):
    transfer = MagicMock(send_weights=served.load_weights if served else list)
    monkeypatch.setattr(async_grpo_trainer, "WeightTransferClient", lambda **_: transfer)
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: 1e12)  # it asks CUDA
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda: stand_in_flash)


def chats():
    return Dataset.from_list([{"prompt": [{"role": "user", "content": f"q{i}"}], "number": i} for i in range(GROUPS)])


def accuracy_reward(completion_ids, number, **kwargs):
    """Prompt 0 is always wrong and prompt 1 always right, so their groups are level."""
    return [float(n if n < 2 else sum(ids) % 2) for ids, n in zip(completion_ids, number, strict=True)]


def format_reward(completion_ids, number, **kwargs):
    return [float(n >= 2 and sum(ids) % 3) for ids, n in zip(completion_ids, number, strict=True)]


def settings(folder, url, **changes):
    shared = {"vllm_server_base_url": url, "max_concurrent_rollouts": SIZE, "token_budget": 64, "dtype": "float32"}
    return tiny.settings(folder, **shared | {"temperature": TEMPERATURE, "reward_weights": [1, 0.1]} | changes)


def build(model, folder, url, methods, **changes):
    args = AsyncShapedGRPOConfig(**settings(folder, url, **changes))
    rewards = [accuracy_reward, format_reward]
    return AsyncShapedGRPOTrainer(model, rewards, args, chats(), methods=methods, answer_extractor=tiny.parity_answer)


def run_loop(trainer):
    """Each prompt's group and its samples. The loop runs in this process, which saves the time of starting one."""
    with patch.object(async_grpo_trainer.AsyncGRPOTrainer, "train"):
        trainer.train()
    worker, scored = trainer.rollout_worker, {}

    class Loop(trainer.loop_cls):
        async def _score_group(self, group):
            scored[group.group_id] = group, await super()._score_group(group)
            if set(scored) >= set(range(GROUPS)):
                self._stop_event.set()
            return scored[group.group_id][1]

    unused = ("rollout_buffer", "heartbeat_value", "failed_event", "exception_info_queue", "metrics_queue")
    shared = {"model_version_value": worker._model_version_value, "token_allowance": worker.token_allowance}
    Loop(**worker._loop_kwargs, **shared, **{name: MagicMock(qsize=int) for name in unused})._run()
    return [scored[number] for number in range(GROUPS)]


def assert_as_the_synchronous_trainer(model, folder, scored, methods):
    """Gives the number of samples of the level groups."""

    def replayed(prompts, trainer):
        rows = [
            (sequence, ids)
            for group, _ in scored
            for (sequence,), ids in zip(group.completions_sequences, group.completions_ids, strict=True)
        ]
        prompt_ids = [sequence.input_ids[: -len(ids)] for sequence, ids in rows]
        return {"prompt_ids": prompt_ids, "completion_ids": [ids for _, ids in rows], "logprobs": None}

    shared = {"max_steps": 1, "temperature": TEMPERATURE, "reward_weights": [1, 0.1], "shuffle_dataset": False}
    args = ShapedGRPOConfig(**tiny.settings(folder, per_device_train_batch_size=GROUPS * SIZE, **shared))
    rewards = [accuracy_reward, format_reward]
    trainer = ShapedGRPOTrainer(
        model, rewards, args, chats(), methods=methods, answer_extractor=tiny.parity_answer, rollout_func=replayed
    )
    trainer.train()
    expected = torch.tensor(list(trainer._logs["advantages"])).view(GROUPS, SIZE)
    assert expected.abs().max() > 0.05
    for (group, samples), advantages in zip(scored, expected.tolist(), strict=True):
        found = [(sample.input_ids[sample.completion_mask == 1].tolist(), sample.advantage) for sample in samples]
        found, wanted = (
            [row for row in rows if row[1]] for rows in (found, zip(group.completions_ids, advantages, strict=True))
        )
        assert [ids for ids, _ in found] == [ids for ids, _ in wanted]
        assert [value for _, value in found] == pytest.approx([value for _, value in wanted], abs=1e-4)
    return sum(len(samples) for _, samples in scored[:2])
