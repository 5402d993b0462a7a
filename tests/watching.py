"""Recording what reaches the loss, and recomputing it from the tokens alone."""

from collections import defaultdict

import pytest

from trl_shaping.experiments.self_check import reference
from trl_shaping.experiments.self_check.reference import plain_pass

from . import tiny


def watch(trainer, top_k=20):
    """A list that gets a record for each rollout of each micro-batch that the trainer computes a loss on."""
    records = []
    compute_loss = trainer.compute_loss

    def recording(model, inputs, *args, **kwargs):
        policy = trainer.accelerator.unwrap_model(trainer.model)
        for i, advantage in enumerate(inputs["advantages"].tolist()):
            prompt = inputs["prompt_ids"][i][inputs["prompt_mask"][i].bool()].tolist()
            completion = inputs["completion_ids"][i].tolist()
            ends = [t for t, token in enumerate(completion) if token in trainer.eos_token_ids]
            completion = completion[: ends[0] + 1] if ends else completion
            text = trainer.processing_class.decode(completion[:-1] if ends else completion)
            records.append(
                {"step": trainer.state.global_step, "training": trainer.model.training, "prompt": prompt}
                | {"completion": completion, "text": text, "advantage": advantage}
                | plain_pass(policy, prompt, completion, trainer.args.temperature, top_k)
            )
        return compute_loss(model, inputs, *args, **kwargs)

    trainer.compute_loss = recording
    return records


def groups_of(records):
    groups = defaultdict(list)
    for record in records:
        groups[record["step"], record["training"], tuple(record["prompt"])].append(record)
    return list(groups.values())


def expected_advantages(group, *, total_steps=None, embedder=None, **vane_settings):
    """With VANE if `embedder` is given, and with EARS if `total_steps` is."""
    rewards = [tiny.score(record["completion"]) for record in group]
    texts = [record["text"] for record in group]
    if embedder == "policy":
        vectors = [record["hidden"] for record in group]
    elif embedder:
        vectors = [tiny.load_embedder(embedder).encode(text).tolist() for text in texts]
    if embedder:
        rewards = reference.vane(rewards, [tiny.parity_answer(text) for text in texts], vectors, **vane_settings)
    if total_steps is None:
        return reference.grpo(rewards)
    alpha = max(0, 0.5 * (1 - 2 * group[0]["step"] / total_steps))
    return reference.ears(rewards, [record["uncertainty"] for record in group], alpha)


def assert_trained_on(records, group_size, **recomputation):
    assert any(abs(record["advantage"]) > 0.1 for record in records)
    for group in groups_of(records):
        assert len(group) == group_size
        expected = expected_advantages(group, **recomputation)
        assert [record["advantage"] for record in group] == pytest.approx(expected, abs=1e-3)
