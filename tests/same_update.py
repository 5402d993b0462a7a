"""Training the same run twice, to compare the updates and the work."""

from collections import Counter
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import set_seed

from trl_shaping.trainers.speedups import rebalancing
from trl_shaping.trainers.speedups.flat_row import FlatRow

BOTH = {"skip_zero_advantage": True, "share_prompts": True}
# SGD, because Adam turns rounding in a near-zero gradient into a full step.
SETTINGS = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "gradient_accumulation_steps": 2}


def long_prompts():
    return Dataset.from_dict({"prompt": [f"Q{'long prompt ' * 3}{'x' * (i % 5)}{i}" for i in range(24)]})


def some_equal(prompts, **kwargs):
    """Equal within the group of every other prompt."""
    return [float(i % 3 * (int(prompt[-1]) % 2)) for i, prompt in enumerate(prompts)]


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def trained(trainer_class, model, reward, args, **kwargs):
    set_seed(0)  # for an adapter
    trainer = trainer_class(model, reward, args, **{"train_dataset": long_prompts()} | kwargs)
    before, tokens, passes, trained_on = flat_weights(trainer), [], Counter(), []

    def count(module, inputs):
        tokens.append(inputs[0].numel())
        trained_on.extend([inputs[0].numel()] * torch.is_grad_enabled())
        passes[trainer.state.global_step] += torch.is_grad_enabled()

    trainer.model.get_input_embeddings().register_forward_pre_hook(count)
    with spy(FlatRow, "model_inputs") as packed, spy(rebalancing, "balanced") as rebalanced:
        trainer.train()
    result = {"update": (flat_weights(trainer) - before).tolist(), "logs": trainer.state.log_history[:-1]}
    return result | {
        "tokens": sum(tokens),
        "calls": len(tokens),
        "passes": passes,
        "trained_on": trained_on,
        "packed": packed.call_count,
        "rebalanced": rebalanced.call_count,
    }


def flat_weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


def assert_same_update(ours, stock):
    update, expected = torch.tensor(ours["update"]), torch.tensor(stock["update"])
    assert expected.abs().max() > 1e-4
    assert (update - expected).norm() < 1e-3 * expected.norm()
    norms = [[log["grad_norm"] for log in run["logs"]] for run in (ours, stock)]
    # A step whose true gradient is 0 has only rounding left, which grows with the size of the run's gradients.
    torch.testing.assert_close(*norms, rtol=1e-4, atol=1e-6 * max(1, *norms[1]))
