"""Scripted episodes of several turns, and stock TRL with per-token advantages that are worked out in plain Python."""

import random
import statistics
from collections import defaultdict

import torch
from datasets import Dataset
from trl import GRPOTrainer

from trl_shaping.experiments.self_check import reference

SIZE = 4


def data(count=12):
    return Dataset.from_dict({"prompt": [f"a long question {'x' * (i % 3)}{i}" for i in range(count)]})


def episode(prompt, number):
    """Its turns as (observation, text, reward). Every third prompt has no reward at all."""
    draw = random.Random(f"{prompt} {number}")
    observations = [prompt, *draw.choices(["[a]", "[bb]"], k=draw.randrange(4))]
    pays = int(prompt.split()[-1].lstrip("x")) % 3 > 0
    return [(seen, "y" * draw.randint(1, 5), draw.choice([0, 0.5, 1]) * pays) for seen in observations]


def rollout(prompts, trainer):
    first, encode = trainer.accelerator.process_index * len(prompts), trainer.processing_class.encode
    played = [episode(prompt, (first + i) % SIZE) for i, prompt in enumerate(prompts)]
    pieces = [[(text, is_turn) for turn in turns for is_turn, text in enumerate(turn[:2])][1:] for turns in played]
    return {
        "prompt_ids": list(map(encode, prompts)),
        "completion_ids": [[token for text, _ in row for token in encode(text)] for row in pieces],
        "env_mask": [[is_turn for text, is_turn in row for _ in text] for row in pieces],
        "scores": [[reward for *_, reward in turns] for turns in played],
        "logprobs": None,
    }


def turn_reward(scores, **kwargs):
    return scores


def total_reward(scores, **kwargs):
    return list(map(sum, scores))


def gigpo_by_hand(prompt, gamma=0.95):
    """For each rollout of the prompt's group, each turn's advantage."""
    group = [episode(prompt, number) for number in range(SIZE)]
    returns = [[sum(gamma**k * turn[2] for k, turn in enumerate(e[t:])) for t in range(len(e))] for e in group]
    sets = defaultdict(list)
    for turns, values in zip(group, returns, strict=True):
        for turn, value in zip(turns, values, strict=True):
            sets[turn[0]].append(value)

    def term(observation, value):
        others = sets[observation]
        return (value - statistics.fmean(others)) / (statistics.stdev(others) + 1e-4) if len(others) > 1 else 0

    plain = reference.grpo([sum(turn[2] for turn in turns) for turns in group])
    return [
        [advantage + term(turn[0], value) for turn, value in zip(turns, values, strict=True)]
        for advantage, turns, values in zip(plain, group, returns, strict=True)
    ]


def stock_with(token_advantages):
    """`token_advantages(trainer, prompt, number, batch, row)` gives the advantage of each completion token."""

    class Stock(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch, first = super()._generate_and_score_completions(inputs), self.accelerator.process_index * len(inputs)
            advantages = torch.zeros(batch["completion_ids"].shape)
            for row, example in enumerate(inputs):
                values = token_advantages(self, example["prompt"], (first + row) % SIZE, batch, row)
                advantages[row, : len(values)] = torch.as_tensor(values)
            return batch | {"advantages": advantages}

        def _compute_loss(self, model, inputs):
            width = inputs["completion_ids"].size(1)
            return super()._compute_loss(model, inputs | {"advantages": inputs["advantages"][:, :width]})

    return Stock


def gigpo_tokens(trainer, prompt, number, batch, row):
    turns = zip(episode(prompt, number), gigpo_by_hand(prompt)[number], strict=True)
    return [value for (seen, text, _), a in turns for value in [0] * len(seen) + [a] * len(text)][len(prompt) :]


def distill_tokens(teacher, weight):
    @torch.no_grad()
    def tokens(trainer, prompt, number, batch, row):
        prompt, completion = (batch[f"{p}_ids"][row][batch[f"{p}_mask"][row].bool()] for p in ("prompt", "completion"))
        logps = []
        for model in (teacher, trainer.model):
            logits = model(torch.cat([prompt, completion])[None]).logits[0, len(prompt) - 1 : -1]
            whole = (logits / trainer.temperature).log_softmax(-1)
            is_end = torch.isin(completion, torch.tensor(trainer.eos_token_ids))
            any_end = whole[:, trainer.eos_token_ids].logsumexp(1)
            logps.append(any_end.where(is_end, whole.gather(1, completion[:, None])[:, 0]))
        return batch["advantages"][row] + weight * (logps[0] - logps[1])

    return tokens
