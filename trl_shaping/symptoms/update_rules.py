"""The rules for troubles of the update and of sampling. TRL's metrics are enough for each."""

from contextlib import suppress

import numpy as np

from ..runs.history import CLIPPED_SHARE, CUT_OFF_SHARE, IMPORTANCE_RATIO, LENGTH, MASKED_SHARE, SAMPLER_GAP, Curve
from .observed import NotMeasuredError, Observed, Verdict
from .reward_rules import collapse, find_collapse, starts_level
from .trends import FEWEST_LOGS, late_part, step_of_half_the_change, trend_of

_TITLES = {"loss": "loss", "grad_norm": "gradient norm", "kl": "KL"}
# float16's loss scale halves at each overflow, so it has settled by then.
_LOSS_SCALE_STEPS = 32
# By metric: the least value that counts as a spike, and the quantile that is the usual level.
# A batch of level groups has almost no gradient, so the median of the norms can be far below a normal step's.
_SPIKES = {"kl": (3.0, 0.5), "grad_norm": (1.0, 0.9)}
_SPIKE_FACTOR = 100


def not_finite(run: Observed) -> Verdict:
    logged = [name for name in _TITLES if name in run.history]
    if not logged:
        raise NotMeasuredError("TRL's metric loss, grad_norm or kl")
    faults = []
    for name in logged:
        steps, values = run.history.as_logged(name)
        is_bad = ~np.isfinite(values)
        # float16 overflows at the start and now and then, and those steps are skipped.
        if name == "grad_norm":
            if not is_bad.all() and steps[max(int(is_bad.argmin()) - 1, 0)] <= _LOSS_SCALE_STEPS:
                is_bad[: is_bad.argmin()] = False
            is_fault = is_bad[-2:].sum() == 2 or is_bad.sum() >= max(3, 0.1 * len(is_bad))
        else:
            is_fault = is_bad[-1] or is_bad.sum() >= 2
        if is_fault:
            # If it lasts to the end, an earlier stray overflow is not its beginning.
            lasting = np.logical_and.accumulate(is_bad[::-1])[::-1]
            first = steps[lasting if lasting.sum() > is_bad.sum() / 2 else is_bad][0]
            faults.append((int(first), name, int(is_bad.sum()), len(is_bad)))
    if not faults:
        return Verdict(False, f"Apart from stray overflows, these stay finite: {', '.join(logged)}.")
    step, name, count, total = min(faults)
    return Verdict(
        True,
        f"The {_TITLES[name]} is NaN or infinite in {count} of {total} logs, from step {step}.",
        f"Train in bfloat16 or float32, and not in float16. If you do already: {run.with_learning_rate('lower', 0.1)}.",
        step,
        is_premature=all(fault[1] == "grad_norm" for fault in faults) and run.history.last_step <= _LOSS_SCALE_STEPS,
    )


def instability(run: Observed) -> Verdict:
    curves = {name: run.history[name] for name in _SPIKES if len(run.history[name].values) >= FEWEST_LOGS}
    if not curves:
        raise NotMeasuredError(f"{FEWEST_LOGS} logs of TRL's metric kl or grad_norm")
    sentences = []
    first_steps = []
    for name, (steps, values) in curves.items():
        floor, quantile = _SPIKES[name]
        # The start counts too, since a blow-up that lasts would otherwise be the usual level.
        levels = [np.quantile(part, quantile, method="lower") for part in (values, values[: len(values) // 5 + 2])]
        limit = max(floor, _SPIKE_FACTOR * min([level for level in levels if level > 0], default=values.max()))
        is_spike = values > limit
        if is_spike.sum() >= 2 or values.max() > 10 * limit:
            first_steps.append(int(steps[is_spike][0]))
            sentences.append(
                f"The {_TITLES[name]} is over {_SPIKE_FACTOR} times its usual level in {is_spike.sum()} of "
                f"{len(values)} logs, first at step {first_steps[-1]}. It reaches {values.max():.3g} at step "
                f"{steps[values.argmax()]}."
            )
    if not sentences:
        peaks = [f"The {_TITLES[name]} is at most {curve.values.max():.3g}." for name, curve in curves.items()]
        return Verdict(False, " ".join(peaks))
    remedy = f"{run.with_learning_rate('Lower', 0.1)}."
    is_minor = run.has_learned and find_collapse(run) is None
    return Verdict(True, " ".join(sentences), remedy, min(first_steps), is_minor)


def sampler_gap(run: Observed) -> Verdict:
    gap = _worst_mean(run.require(SAMPLER_GAP))
    return Verdict(
        gap >= 0.04,
        f"The sampler's log-prob of a token is {gap:.3f} from the policy's, on average.",
        "Give vLLM the policy's precision, with no quantisation, and check that the weights reach it.",
    )


def masked_updates(run: Observed) -> Verdict:
    history = run.history
    # Whatever removes gradient is listed with the share that it removes and with its remedy.
    shares = {}
    if len(history[IMPORTANCE_RATIO].values):
        steps, ratios = history[IMPORTANCE_RATIO]
        shares["Importance ratios against the sampler remove"] = (
            _worst_mean(Curve(steps, (1 - ratios).clip(0))),
            'Set vllm_importance_sampling_mode to "token_truncate".',
        )
    if len(history[MASKED_SHARE].values):
        shares["Masking tokens that are too far off-policy removes"] = (
            _worst_mean(history[MASKED_SHARE]),
            "Lower max_staleness.",
        )
    if len(history[CLIPPED_SHARE].values):
        shares["Clipping removes"] = (
            _worst_mean(history[CLIPPED_SHARE]),
            "Update once on each batch, with num_iterations 1 and the default steps_per_generation. Or raise epsilon.",
        )
    if not shares:
        raise NotMeasuredError(f"TRL's metric {CLIPPED_SHARE} or {IMPORTANCE_RATIO}")
    cause = max(shares, key=lambda name: shares[name][0])
    share, remedy = shares[cause]
    return Verdict(share >= 0.5, f"{cause} about {share:.0%} of the tokens' weight in the loss.", remedy)


def cut_off(run: Observed) -> Verdict:
    """The policy soon learns to stay under the limit, and then the late rollouts no longer show why it is short."""
    curve = run.require(CUT_OFF_SHARE)
    remedy = "Double max_completion_length."
    trend = trend_of(curve)
    if trend is None:
        share = float(curve.values.mean())
        return Verdict(share >= 0.2, f"{share:.0%} of rollouts are cut off by max_completion_length.", remedy)
    evidence = (
        f"{trend.early:.0%} of rollouts early in the run, and {trend.late:.0%} late, are cut off by "
        "max_completion_length."
    )
    if trend.early >= 0.2 > trend.late:
        evidence += " That may have taught the policy to be short."
    # One or two early logs can be high by chance.
    is_found = trend.late >= 0.2 or (trend.early >= 0.2 and (trend.falls or curve.values.mean() >= 0.2))
    first = curve.values[0]
    if trend.late - first < 0.1:
        return Verdict(is_found, evidence, remedy)
    step = int(curve.steps[np.argmax(curve.values > (first + trend.late) / 2)])
    # A policy that has broken down often rambles, and then a higher limit is no cure.
    breakdowns = []
    for rule in (collapse, entropy_collapse):
        with suppress(NotMeasuredError):
            breakdowns.append(rule(run))
    # The steps come from smoothed curves.
    latest = step + curve.steps[-1] / 20
    is_minor = any(earlier.is_found and (earlier.step or 0) <= latest for earlier in breakdowns)
    return Verdict(is_found, evidence, remedy, step, is_minor)


def entropy_collapse(run: Observed) -> Verdict:
    """A policy that has solved its task is rightly sure of itself."""
    curve = run.require("entropy", FEWEST_LOGS)
    trend = trend_of(curve)
    assert trend is not None
    # The entropy can be gone within the early logs.
    start = max(trend.early, float(curve.values[:2].mean()))
    evidence = f"The entropy goes from {start:.3g} early in the run to {trend.late:.3g} late."
    is_solved = False
    if len(run.accuracy.values):
        accuracy = late_part(run.accuracy.values).mean()
        evidence += f" By then {accuracy:.0%} of rollouts are right."
        is_solved = accuracy >= 0.9
    elif len(run.correctness.values):
        is_solved = late_part(run.correctness.values).mean() >= 0.9 and run.has_learned
    return Verdict(
        trend.falls and trend.late < 0.1 * start and not is_solved,
        evidence,
        f"Raise entropy_coef, to 0.01 if it is lower. If that is not enough: {run.with_learning_rate('lower', 0.3)}.",
        int(curve.steps[np.argmax(curve.values <= (curve.values[0] + trend.late) / 2)]),
        # The rollouts were alike before the entropy fell.
        is_minor=starts_level(run),
    )


def growing_length(run: Observed) -> Verdict:
    curve = run.require(LENGTH, FEWEST_LOGS)
    trend = trend_of(curve)
    assert trend is not None
    # A policy that learns often needs a little more room.
    least_growth = 0.2 if run.has_learned else 0.15
    return Verdict(
        trend.rises and trend.change > least_growth * trend.early,
        f"Completions go from {trend.early:,.1f} tokens early in the run to {trend.late:,.1f} late.",
        step=step_of_half_the_change(curve, trend),
        is_minor=True,
        is_premature=True,
    )


def _worst_mean(curve: Curve) -> float:
    """Over the first fifth, the last fifth or the whole run, whichever is highest."""
    return float(max(part.mean() for part in (curve.values, late_part(curve.values), late_part(curve.values[::-1]))))
