"""The `preview` job."""

import math
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase
from trl import ModelConfig

from .._utils.errors import InputError, require_positive
from .._utils.mistakes import Mistakes
from .._utils.settings import Config, build_settings, read_settings, setting
from ..answers.parts import with_tool_use
from ..answers.transcript import rebuild_completion
from ..functional import has_signal
from ..rewards.cheap_replies import cheap_replies
from ..rollouts.correctness import is_pass_or_fail
from ..rollouts.record import Rollouts, groups_of
from ..rollouts.scoring import Scoring
from ..symptoms.reward_table import signal_counts, signal_table
from ..tasks.splits import MixedDataArguments
from ..trainers.configs import AllMethodsConfig
from ..trainers.sampler import ONLY_SAMPLING, RolloutSampler
from .preview_result import Preview, ShownRollout
from .running import BatchArguments, FolderArguments, trainer_arguments, with_cpu_defaults
from .training import ShapingArguments, shaping_inputs


@dataclass
class PreviewArguments:
    num_prompts: int = setting(16, "How many prompts to sample a group for. The other keys are those of `train`.")


SETTINGS = (
    PreviewArguments,
    ShapingArguments,
    MixedDataArguments,
    BatchArguments,
    FolderArguments,
    ModelConfig,
    AllMethodsConfig,
)


def preview(config: Config = None, **keys: object) -> Preview:
    """Sample from a config's starting policy, and say what its rewards would pay. It trains and saves nothing.

    It also scores cheap replies, such as an empty one or only the tags, beside the policy's own.

    Args:
        config: A YAML file for `train`, or a mapping of its keys.
        **keys: `num_prompts`, and the keys of `train`. They win over the config.

    Examples:
        >>> preview("base.yaml").winning_replies
        ['only the tags']
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("preview runs in one process, so start it without a launcher.")
    mistakes = Mistakes()
    values = with_cpu_defaults(read_settings(SETTINGS, config, keys, mistakes))
    mistakes.raise_any()
    with tempfile.TemporaryDirectory() as folder:
        sampler, count, batch_size = _sampler(values, folder)
        rows = list(islice(sampler.train_dataset.shuffle(seed=sampler.args.seed), count))
        batches = []
        cheap: dict[str, list[dict[str, float]]] = defaultdict(list)
        for start in tqdm(range(0, len(rows), batch_size), "Sampling", unit="batch", delay=1, leave=False):
            batches.append(sampler.sample(rows[start : start + batch_size], sampler.args.num_generations))
            if sampler.rollout_func is None:
                _score_cheap_replies(sampler, batches[-1], cheap)
    return _summary(batches, sampler.scoring, cheap)


def _sampler(values: dict[str, Any], folder: str) -> tuple[RolloutSampler, int, int]:
    """The sampler, the number of prompts, and how many of them one device generates for at once."""
    group_size = values.get("num_generations", AllMethodsConfig.num_generations)
    rollouts = values.get("per_device_train_batch_size", 8) * values.get("gradient_accumulation_steps", 1)
    values = values | ONLY_SAMPLING | {"output_dir": folder, "per_device_train_batch_size": group_size}
    own, shaping, data, *_, model, args = build_settings(SETTINGS, values)
    require_positive(int, num_prompts=own.num_prompts)
    inputs = shaping_inputs(shaping, data, model, args)
    if not (inputs["reward_funcs"] or shaping.environment_factory):
        raise InputError("reward_funcs is not set, so there is nothing to preview.")
    inputs |= {"methods": [], "callbacks": []}
    # With no data, the environment's `reset` gives the prompts.
    if inputs["train_dataset"] is None:
        inputs["train_dataset"] = Dataset.from_dict({"prompt": [[{"role": "user", "content": ""}]] * own.num_prompts})
    with warnings.catch_warnings():
        # No method runs here, so a warning about their unused settings would mislead.
        warnings.filterwarnings("ignore", "Not used, because")
        sampler = RolloutSampler(**inputs, **trainer_arguments(model, args))
    return sampler, own.num_prompts, max(rollouts // group_size, 1)


def _score_cheap_replies(sampler: RolloutSampler, batch: Rollouts, scores: dict[str, list[dict[str, float]]]) -> None:
    """Scores them inside the policy's groups, since a judge compares a group's members with each other."""
    tokenizer: PreTrainedTokenizerBase = getattr(sampler.processing_class, "tokenizer", sampler.processing_class)
    limit = sampler.args.max_completion_length or 256
    size = batch.group_size
    replies = [cheap_replies(prompt, limit) for prompt in batch.prompts[::size]]
    first_turns: list[Sequence[int]] = []
    for group, by_name in enumerate(replies):
        first_turns += [rollout.turns[0][1] for rollout in batch.tokens[group * size : (group + 1) * size]]
        for text in by_name.values():
            ids = [*tokenizer.encode(text or "", add_special_tokens=False), tokenizer.eos_token_id]
            first_turns.append(ids[:limit])

    groups = groups_of(sampler.sample(batch.rows[::size], size + len(replies[0]), first_turns))
    total = sampler.scoring.total(groups.rewards_by_function)
    for group, by_name in enumerate(replies):
        for place, (name, text) in enumerate(by_name.items(), start=size):
            if text is not None:
                row = {"reward": total[group, place].item(), "policy": total[group, :size].nanmean().item()}
                row |= {f"rewards/{key}": part[group, place].item() for key, part in groups.rewards_by_function.items()}
                scores[name].append(row)


def _summary(batches: Sequence[Rollouts], scoring: Scoring, cheap: Mapping[str, list[dict[str, float]]]) -> Preview:
    by_function = {
        name: torch.cat([groups_of(batch).rewards_by_function[name] for batch in batches]) for name in scoring.weights
    }
    total = scoring.total(by_function)
    values = {name: part.numpy() for name, part in by_function.items()}
    correct = np.full(total.shape, np.nan)
    rule = scoring.correctness
    if rule:
        scores = rule.scores(values)
        if not rule.is_assumed or is_pass_or_fail(np.unique(scores[~np.isnan(scores)]).tolist(), rule.threshold):
            correct = rule.verdicts(values)

    rows = {}
    for name, part in by_function.items():
        share_of_none = part.isnan().float().mean().item()
        rows[name] = {"weight": scoring.weights[name], "mean": part.nanmean().item(), "share_of_none": share_of_none}
    signal = signal_table(signal_counts(values, scoring.weights, correct), scoring.weights)
    shown = [rollout for rollout in _as_shown(batches, total.flatten().tolist()) if not math.isnan(rollout.reward)]
    cheap_means = {name: pd.DataFrame(scores).mean() for name, scores in cheap.items()}
    return Preview(
        rollouts=total.numel(),
        rewards=pd.DataFrame(rows).T.join(signal).rename_axis("reward"),
        cut_off=float(np.mean([is_cut_off for batch in batches for is_cut_off in batch.is_cut_off])),
        level=(~has_signal(total)).float().mean().item(),
        best=max(shown, key=lambda rollout: rollout.reward, default=None),
        worst=min(reversed(shown), key=lambda rollout: rollout.reward, default=None),
        cheap_replies=pd.DataFrame(cheap_means).T.rename_axis("cheap reply"),
    )


def _as_shown(batches: Sequence[Rollouts], rewards: Sequence[float]) -> list[ShownRollout]:
    prompts = []
    texts = []
    for batch in batches:
        prompts += batch.prompt_texts
        for text, completion in zip(batch.texts, batch.completions, strict=True):
            # For an episode, only the messages hold the tools' results.
            is_episode = not isinstance(completion, str) and len(completion) > 1
            texts.append(with_tool_use(rebuild_completion(None, completion)) if is_episode else str(text))
    return list(map(ShownRollout, prompts, texts, rewards))
