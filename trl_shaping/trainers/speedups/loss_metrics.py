"""TRL's metrics of the loss, where rollouts took no pass or changed places. docs/reference/metrics.md has the rules.

TRL logs a mean over micro-batches, in which an empty one counts as 0. A skipped row shows no entropy and ratios of 1.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor
from trl import GRPOConfig

from ..logs.batch_metrics import Metrics
from ..loss_inputs import LossInputs, loss_mask

# We add this key to TRL's batch. It has NaN where generation did not give the entropy.
ROLLOUT_ENTROPY = "shaping/rollout_entropy"
_CLIPPING = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean", "cispo_clip_ratio")
_PHI = "vespo/phi_seq_mean"
_SAMPLING_GAP = "sampling/sampling_logp_difference/mean"


class _Entry(NamedTuple):
    """A micro-batch's value, and the number of tokens or rollouts that it covers."""

    value: float
    weight: float


class StepMetrics:
    """Corrects the metrics of the micro-batches of one optimiser step. Every rank must make the same calls."""

    def __init__(
        self, trl_micro_batches: Sequence[Mapping[str, Any]], accelerator: Accelerator, is_rebalanced: bool
    ) -> None:
        self._accelerator = accelerator
        self._is_rebalanced = is_rebalanced
        # It is read along with the first micro-batch's figures, to save a wait for the device.
        self._unread_entropy = [_sampled_entropy(trl_micro_batches, accelerator)] if trl_micro_batches else []
        self._sampled_entropy = math.nan
        self._has_skipped = False
        self._entries: dict[str, list[_Entry]] = defaultdict(list)
        self._written: Counter[str] = Counter()

    def correct(
        self, metrics: Metrics, logged: Collection[str], loss: LossInputs, level: str, args: GRPOConfig
    ) -> None:
        """`logged` names what TRL has just added to, and `level` is its `importance_sampling_level`."""
        is_live = loss.mask.new_ones(len(loss.mask)) if loss.is_live is None else loss.is_live
        mask = loss.mask & is_live[:, None]
        has_skipped = loss.is_live is not None
        sums = [(mask * (loss.entropies if loss.entropies is not None and has_skipped else 0.0)).sum(), mask.sum()]
        sums += [loss.mask.sum(), is_live.float().mean(), mask.new_full((), has_skipped)]
        means = self._accelerator.reduce(torch.stack(sums).float(), "mean")
        figures = torch.cat([means, *self._unread_entropy]).tolist()
        entropy, live_tokens, tokens, live_share, skipping_ranks, *unread = figures
        if unread:
            self._sampled_entropy = unread[0]
            self._unread_entropy = []
        if not (skipping_ranks or self._is_rebalanced):
            return
        self._has_skipped |= live_tokens < tokens

        weights = {"kl": tokens, "entropy": tokens, "clip_ratio/low_min": tokens, "clip_ratio/high_max": tokens}
        weights |= dict.fromkeys(_CLIPPING, tokens if level == "token" else 1)
        entries = {name: _Entry(metrics[name][-1], weight) for name, weight in weights.items() if name in logged}
        # A skipped rollout has a ratio of 1, and so a weight of 1.
        if _PHI in logged:
            entries[_PHI] = _Entry(1 + _ratio(metrics[_PHI][-1] - 1, live_share), live_share)
        is_diluted = live_tokens < tokens and "old_per_token_logps" not in loss.inputs
        if _SAMPLING_GAP in logged and (is_diluted or self._is_rebalanced):
            entries |= _sampling_entries(loss, is_live, args, self._accelerator)
        elif _SAMPLING_GAP in logged:
            entries |= {name: _Entry(metrics[name][-1], 1) for name in logged if name.startswith("sampling/")}
        if skipping_ranks:
            metrics["shaping/skipped_rollouts"].append(1 - live_share)
            entries["shaping/live_entropy"] = _Entry(_ratio(entropy, live_tokens), live_tokens)

        for name, entry in entries.items():
            self._entries[name].append(entry)
            value = self._combined(name)
            stale = self._written[name] + (name in logged)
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
        # In TRL's own micro-batches we take the mean of their means, as TRL does.
        if not self._is_rebalanced:
            return _ratio(sum(entry.value for entry in known), len(known))
        extreme = {"min": min, "max": max}.get(name[-3:])
        if extreme:
            return extreme((entry.value for entry in known if entry.weight), default=math.nan)
        return _ratio(sum(entry.value * entry.weight for entry in known), sum(entry.weight for entry in known))


def _ratio(amount: float, count: float) -> float:
    return amount / count if count else math.nan


def _sampled_entropy(micro_batches: Sequence[Mapping[str, Any]], accelerator: Accelerator) -> Tensor:
    """The `entropy` that TRL would log for these micro-batches with the weights that sampled them, shaped [1]."""
    sums = []
    for batch in micro_batches:
        tokens = loss_mask(batch).sum(1).float()
        entropy = (batch.get(ROLLOUT_ENTROPY, math.nan) * tokens).where(tokens > 0, 0).sum()
        sums.append(torch.stack([entropy, tokens.sum()]))
    entropy, tokens = accelerator.reduce(torch.stack(sums), "sum").T
    mean: Tensor = (entropy / tokens.clamp(min=1)).mean(0, keepdim=True)
    return mean


def _sampling_entries(
    loss: LossInputs, is_live: Tensor, args: GRPOConfig, accelerator: Accelerator
) -> dict[str, _Entry]:
    """TRL's figures for the gap between vLLM and the policy, over the rollouts whose log-probs are known."""
    logps = loss.inputs.get("old_per_token_logps")
    rows = torch.ones_like(is_live)
    if logps is None:
        logps = loss.logps
        rows = is_live
    mask = loss.mask & rows[:, None]
    gaps = (logps - loss.inputs["sampling_per_token_logps"]).where(mask, math.nan)
    level, _, remedy = args.vllm_importance_sampling_mode.partition("_")
    if level == "sequence":
        raw = gaps.nansum(1).exp()
        is_counted = rows
    else:
        raw = gaps.nan_to_num().exp()
        is_counted = mask
    bounded = raw.clamp(args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max)
    used = bounded if remedy == "truncate" else raw.where(raw == bounded, 0)
    samples = [(gaps.abs(), ~gaps.isnan()), (used, is_counted), (raw, is_counted), (raw != bounded, is_counted)]
    gap, used_ratio, raw_ratio, modified = _summaries(samples, accelerator)
    del gap["min"]
    named = {
        "sampling_logp_difference": gap,
        "importance_sampling_ratio": used_ratio,
        "raw_importance_sampling_ratio": raw_ratio,
    }
    entries = {}
    for name, summary in named.items():
        for key, entry in summary.items():
            entries[f"sampling/{name}/{key}"] = entry
    entries["sampling/frac_modified_importance_sampling_ratio"] = modified["mean"]
    return entries


def _summaries(samples: Sequence[tuple[Tensor, Tensor]], accelerator: Accelerator) -> list[dict[str, _Entry]]:
    """For each pair of values and their mask, the mean, least and most over all ranks, or NaN if no rank has any."""
    local = []
    for given, mask in samples:
        values = given.float()
        extremes = [values.where(mask, math.inf).min(), values.where(mask, -math.inf).max()]
        local.append(torch.stack([mask.sum().float(), values.where(mask, 0).sum(), *extremes]))
    summaries = []
    for by_rank in accelerator.gather(torch.stack(local)[None]).transpose(0, 1).tolist():
        counts, sums, least, most = zip(*by_rank, strict=True)
        count = sum(counts)
        figures = {"mean": _ratio(sum(sums), count), "min": min(least), "max": max(most)}
        summaries.append({key: _Entry(value if count else math.nan, count) for key, value in figures.items()})
    return summaries
