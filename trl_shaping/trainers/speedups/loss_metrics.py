"""TRL's metrics of the loss, where rollouts took no pass or changed places. docs/reference/metrics.md has the rules.

TRL logs a mean over micro-batches, in which an empty one counts as 0. A skipped row shows no entropy and ratios of 1.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._utils.ranks import gather
from ..logs.batch_metrics import Metrics
from ..loss_inputs import LossInputs, loss_mask

ROLLOUT_ENTROPY = "shaping/rollout_entropy"  # a key of TRL's batch, with NaN where generation did not give it
_CLIPPING = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")
_PHI, _SAMPLING_GAP = "vespo/phi_seq_mean", "sampling/sampling_logp_difference/mean"


class _Entry(NamedTuple):
    """A micro-batch's value, and the number of tokens or rollouts that it covers."""

    value: float
    weight: float


class StepMetrics:
    """Corrects the metrics of the micro-batches of one optimiser step. Every rank must make the same calls."""

    def __init__(self, trl_micro_batches: Sequence[Mapping[str, Any]], accelerator: Any, is_rebalanced: bool) -> None:
        self._accelerator, self._is_rebalanced = accelerator, is_rebalanced
        self._sampled_entropy = _sampled_entropy(trl_micro_batches, accelerator) if trl_micro_batches else math.nan
        self._has_skipped = False
        self._entries: dict[str, list[_Entry]] = defaultdict(list)
        self._written: Counter[str] = Counter()

    def correct(self, metrics: Metrics, logged: Collection[str], loss: LossInputs, level: str, args: Any) -> None:
        """`logged` names what TRL has just added to, and `level` is its `importance_sampling_level`."""
        is_live = loss.mask.new_ones(len(loss.mask)) if loss.is_live is None else loss.is_live
        mask = loss.mask & is_live[:, None]
        has_skipped = loss.is_live is not None
        sums = [(mask * (loss.entropies if loss.entropies is not None and has_skipped else 0.0)).sum(), mask.sum()]
        sums += [loss.mask.sum(), is_live.float().mean(), mask.new_tensor(has_skipped)]
        means = self._accelerator.reduce(torch.stack(sums).float(), "mean").tolist()
        entropy, live_tokens, tokens, live_share, skipping_ranks = means
        if not (skipping_ranks or self._is_rebalanced):
            return
        self._has_skipped |= live_tokens < tokens

        weights = {"kl": tokens, "entropy": tokens, "clip_ratio/low_min": tokens, "clip_ratio/high_max": tokens}
        weights |= dict.fromkeys(_CLIPPING, tokens if level == "token" else 1)
        entries = {name: _Entry(metrics[name][-1], weight) for name, weight in weights.items() if name in logged}
        if _PHI in logged:  # the weight of a ratio of 1 is 1
            entries[_PHI] = _Entry(1 + _ratio(metrics[_PHI][-1] - 1, live_share), live_share)
        is_diluted = live_tokens < tokens and "old_per_token_logps" not in loss.inputs
        if _SAMPLING_GAP in logged and (is_diluted or self._is_rebalanced):
            entries |= _sampling_entries(loss, is_live, args)
        elif _SAMPLING_GAP in logged:
            entries |= {name: _Entry(metrics[name][-1], 1) for name in logged if name.startswith("sampling/")}
        if skipping_ranks:
            metrics["shaping/skipped_rollouts"].append(1 - live_share)
            entries["shaping/live_entropy"] = _Entry(_ratio(entropy, live_tokens), live_tokens)

        for name, entry in entries.items():
            self._entries[name].append(entry)
            value, stale = self._combined(name), self._written[name] + (name in logged)
            self._written[name] = 0 if math.isnan(value) else len(self._entries[name])
            metrics[name][max(len(metrics[name]) - stale, 0) :] = [value] * self._written[name]
            if not metrics[name]:
                del metrics[name]

    def _combined(self, name: str) -> float:
        """The step's value so far."""
        is_sampled = self._has_skipped or (self._is_rebalanced and not math.isnan(self._sampled_entropy))
        if name == "entropy" and is_sampled:
            return self._sampled_entropy
        known = [entry for entry in self._entries[name] if not math.isnan(entry.value)]
        if not self._is_rebalanced:  # as TRL does
            return _ratio(sum(entry.value for entry in known), len(known))
        if extreme := {"min": min, "max": max}.get(name[-3:]):
            return extreme((entry.value for entry in known if entry.weight), default=math.nan)
        return _ratio(sum(entry.value * entry.weight for entry in known), sum(entry.weight for entry in known))


def _ratio(amount: float, count: float) -> float:
    return amount / count if count else math.nan


def _sampled_entropy(micro_batches: Sequence[Mapping[str, Any]], accelerator: Any) -> float:
    """The `entropy` that TRL would log for these micro-batches, with the weights that sampled them."""
    sums = []
    for batch in micro_batches:
        tokens = loss_mask(batch).sum(1).float()
        entropy = (batch.get(ROLLOUT_ENTROPY, math.nan) * tokens).where(tokens > 0, 0).sum()
        sums.append(torch.stack([entropy, tokens.sum()]))
    entropy, tokens = accelerator.reduce(torch.stack(sums), "sum").T
    return float((entropy / tokens.clamp(min=1)).mean())


def _sampling_entries(loss: LossInputs, is_live: Tensor, args: Any) -> dict[str, _Entry]:
    """TRL's figures for the gap between vLLM and the policy, over the rollouts whose log-probs are known."""
    logps = loss.inputs.get("old_per_token_logps")
    logps, rows = (loss.logps, is_live) if logps is None else (logps, torch.ones_like(is_live))
    mask = loss.mask & rows[:, None]
    gaps = (logps - loss.inputs["sampling_per_token_logps"]).where(mask, math.nan)
    level, _, remedy = args.vllm_importance_sampling_mode.partition("_")
    raw = (gaps.nansum(1)[rows] if level == "sequence" else gaps.nan_to_num()[mask]).exp()
    low, high = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    bounded = raw.clamp(low or 0, high)
    used = bounded if remedy == "truncate" else raw.where(raw == bounded, 0)
    gap, used, raw, modified = _summaries([gaps[~gaps.isnan()].abs(), used, raw, (raw != bounded).float()])
    del gap["min"]
    named = {"sampling_logp_difference": gap, "importance_sampling_ratio": used, "raw_importance_sampling_ratio": raw}
    found = {f"sampling/{name}/{key}": entry for name, summary in named.items() for key, entry in summary.items()}
    return found | {"sampling/frac_modified_importance_sampling_ratio": modified["mean"]}


def _summaries(samples: Sequence[Tensor]) -> list[Any]:
    """The mean, least and most of each over all ranks, or NaN if it is empty on all."""
    local = [[*torch.stack([v.sum(), v.min(), v.max()]).tolist(), len(v)] if len(v) else None for v in samples]
    summaries = []
    for ranks in zip(*gather([local]), strict=True):
        sums, least, most, counts = zip(*list(filter(None, ranks)) or [[math.nan] * 3 + [0]], strict=True)
        values = {"mean": _ratio(sum(sums), sum(counts)), "min": min(least), "max": max(most)}
        summaries.append({key: _Entry(value, sum(counts)) for key, value in values.items()})
    return summaries
