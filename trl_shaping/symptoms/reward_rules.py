"""The rules for troubles of the rewards. TRL's metrics are enough for each, and rollouts make some more exact."""

import math
from typing import NamedTuple

import numpy as np

from ..runs.history import CUT_OFF_SHARE, LENGTH, LEVEL_SHARE, Curve, reward_metric
from .observed import NotMeasuredError, Observed, Verdict
from .trends import (
    FEWEST_LOGS,
    Fall,
    Trend,
    deepest_fall,
    early_part,
    late_part,
    noise_of,
    step_of_half_the_change,
    trend_of,
)

# A figure must rest on at least this many groups, rollouts or pairs.
FEWEST = 32
# A reward that scores at most this share of the rollouts is nearly always None.
SELDOM_GIVEN = 0.05
_FEWEST_EVALUATIONS = 4
_MOSTLY_LEVEL = 0.6
# bfloat16's rounding alone gives about a third of this.
_STILL_KL = 1e-3


class Collapse(NamedTuple):
    title: str
    fall: Fall


def dead_reward(run: Observed) -> Verdict:
    has_rollouts = "rollouts" in run.counts and run.counts["rollouts"].sum() >= 4 * FEWEST
    faults = _dead_in_rollouts(run) if has_rollouts else _dead_in_metrics(run)
    if not faults:
        if has_rollouts:
            return Verdict(False, "Each reward differs within some groups.")
        return Verdict(False, "No reward is constant. The metrics do not show whether each differs within a group.")
    others_work = any(name not in faults for name in run.trained_rewards) and "reward" not in faults
    is_side_reward = not faults.keys() & set(run.judges) and (bool(run.judges) or run.has_learned)
    cut_off = run.history[CUT_OFF_SHARE].values
    is_all_cut_off = len(cut_off) > 0 and early_part(cut_off).mean() >= 0.9
    return Verdict(
        True,
        " ".join(faults.values()),
        "Call it on a few completions that should pass, and check the columns and the format that it reads. If it is "
        "meant to be constant, give it a weight of 0.",
        is_minor=(others_work and is_side_reward) or is_all_cut_off,
    )


def _dead_in_rollouts(run: Observed) -> dict[str, str]:
    sums = run.counts.sum()
    if run.trained_rewards and sums["scored"] <= SELDOM_GIVEN * sums["rollouts"]:
        return {"reward": f"{1 - sums['scored'] / sums['rollouts']:.0%} of rollouts get no reward at all."}
    names = [name for name in run.trained_rewards if sums.get(f"due/{name}", 0) >= 4 * FEWEST]
    if not names:
        raise NotMeasuredError(f"the rewards of {4 * FEWEST} rollouts")
    faults = {}
    for name in names:
        given = sums[f"given/{name}"] / sums[f"due/{name}"]
        if given <= SELDOM_GIVEN:
            faults[name] = f"{name} is None for {1 - given:.0%} of rollouts."
        elif not sums[f"varied/{name}"]:
            faults[name] = f"{name} never differs within a group, so it teaches nothing."
    return faults


def _dead_in_metrics(run: Observed) -> dict[str, str]:
    history = run.history
    metrics = {name: (reward_metric(name), reward_metric(name, "std")) for name in run.trained_rewards}
    if not run.weights:
        metrics = {"reward": ("reward", "reward_std")}
    metrics = {name: keys for name, keys in metrics.items() if len(history.as_logged(keys[0]).steps) >= 3}
    if not metrics:
        raise NotMeasuredError("3 logs of the rewards")
    faults = {}
    for name, (mean_key, std_key) in metrics.items():
        logs = len(history.as_logged(mean_key).steps)
        means = history[mean_key].values
        stds = history[std_key].values
        if len(means) <= SELDOM_GIVEN * logs:
            faults[name] = f"{name} is None for every rollout in {logs - len(means)} of {logs} logs."
        elif stds.max(initial=0) > 1e-6:
            continue
        elif np.ptp(means) < 1e-6:
            faults[name] = f"{name} is {means[0]:.3g} in all {len(means)} logs, so it teaches nothing."
        elif len(stds):
            faults[name] = f"{name} never differs within a group, so it teaches nothing."
    return faults


def reward_hacking(run: Observed) -> Verdict:
    total = run.require_reward_trend()
    correctness = trend_of(run.correctness)
    others = [name for name in run.trained_rewards if name not in run.judges]
    if len(run.weights) == 1 or (correctness and not others):
        raise NotMeasuredError("a reward beside the one for correctness")
    if correctness is None:
        raise NotMeasuredError("the name of the reward that says which rollouts are correct, as correctness_reward")
    judge = " and ".join(run.judges)
    judged = f"{judge} goes from {correctness.early:.3g} to {correctness.late:.3g}"

    def weight(name: str) -> float:
        return 1.0 if math.isnan(run.weights[name]) else run.mean_weight(name)

    curves = {}
    trends = {}
    gains = {}
    for name in others:
        curves[name] = run.history[reward_metric(name)]
        trend = trend_of(curves[name])
        # The limit is stricter than for one curve, since any of several rewards could rise by chance.
        if trend and trend.z * math.copysign(1, weight(name)) > 3.5:
            trends[name] = trend
            gains[name] = weight(name) * trend.change
    if not gains:
        return Verdict(False, f"No other reward clearly gains, and {judged}.")
    name = max(gains, key=lambda name: gains[name])
    evidence = f"{name} goes from {trends[name].early:.3g} to {trends[name].late:.3g}, while {judged}."

    hidden_gain = (weight(run.judges[0]) or 1) * correctness.largest_gain
    has_room = correctness.late < 0.9 or correctness.late > 1
    stalls = total.rises and correctness.z < 1.5 and has_room and hidden_gain < sum(gains.values())
    return Verdict(
        stalls or (correctness.falls and not total.falls),
        evidence,
        f"Pay {name} only for correct answers.",
        step_of_half_the_change(curves[name], trends[name]),
        # A format is often learned before the answers are.
        is_premature=not correctness.falls,
    )


def find_collapse(run: Observed) -> Collapse | None:
    """The earliest deep fall of the correctness reward or of the total."""
    curves = [("The reward", run.reward, "reward_std")]
    if run.judges and len(run.weights) > 1:
        curves.insert(0, (" and ".join(run.judges), run.correctness, reward_metric(run.judges[0], "std")))
    found = []
    for title, curve, std_key in curves:
        count = len(curve.values)
        if count < FEWEST_LOGS:
            continue
        spread = run.history[std_key].values.max(initial=0) or math.inf
        for width in sorted({math.ceil(count / 30), max(count // 10, 1)}, reverse=True):
            fall = deepest_fall(curve, width)
            height = fall.high - min(curve.values.min(), 0)
            # The deepest of many falls was picked. In pure noise, that reaches 5 errors in about one run of a hundred.
            if fall.errors > 5 and fall.size >= min(height / 3, spread):
                found.append(Collapse(title, fall))
                break
    return min(found, key=lambda collapse: collapse.fall.step, default=None)


def collapse(run: Observed) -> Verdict:
    run.require_reward_trend()
    found = find_collapse(run)
    if found is None:
        return Verdict(False, "The reward never falls far below an earlier level.")
    fall = found.fall
    checkpoint = run.checkpoint_up_to(fall.last_good_step)
    start = f"go back to {checkpoint}" if checkpoint else "start again"
    return Verdict(
        True,
        f"{found.title} falls from {fall.high:.3g} to {fall.low:.3g} around step {fall.step}. It was last good at "
        f"step {fall.last_good_step}.",
        f"{run.with_learning_rate('Lower', 0.1)}, and {start}.",
        fall.step,
    )


def overfitting(run: Observed) -> Verdict:
    held_out = run.require("eval_reward", _FEWEST_EVALUATIONS)
    training = run.require_reward_trend()
    if run.has_schedule:
        raise NotMeasuredError("weights that stay the same, since the held-out reward changes with them")
    fall = deepest_fall(held_out, max(len(held_out.values) // 8, 1), to_the_end=True)
    best = int(held_out.values.argmax())
    best_step = int(held_out.steps[best])
    evidence = (
        f"The held-out reward is best at step {best_step}, with {held_out.values[best]:.3g}, and ends at "
        f"{held_out.values[-1]:.3g}. The training reward goes from {training.early:.3g} to {training.late:.3g}."
    )
    height = fall.high - min(held_out.values.min(), 0)
    has_fallen = fall.errors > 3 and fall.size > 0.1 * height
    reward_then = run.reward.values[: max(int(np.searchsorted(run.reward.steps, best_step, "right")), 1)]
    holds_up = training.late > late_part(reward_then).mean() - fall.size / 2
    # A held-out reward that never follows the training reward is the same trouble, from the first step on.
    trend = trend_of(held_out)
    # A few prompts are learned within the early logs.
    half_the_gain = (training.late - run.reward.values[0]) / 2
    is_left_behind = (
        trend is not None and trend.largest_gain < half_the_gain and training.late - trend.late > half_the_gain
    )
    checkpoint = run.checkpoint_up_to(best_step)
    keep = f" Of this run, keep {checkpoint}." if checkpoint else ""
    return Verdict(
        training.rises and ((has_fallen and holds_up) or is_left_behind),
        evidence,
        f"Train on more prompts, and more varied ones.{keep}",
        fall.step if has_fallen else None,
    )


def level_groups(run: Observed) -> Verdict:
    share, is_lower_bound = _level_share(run)
    # Groups become all right as a policy learns, so then it takes more of them to call it a trouble.
    is_from_learning = run.has_learned and not starts_level(run)
    is_found = share >= (0.8 if is_from_learning else _MOSTLY_LEVEL)
    if is_lower_bound and not is_found:
        raise NotMeasuredError(f"TRL's metric {LEVEL_SHARE} with rewards scaled by group, or the rollouts")
    bound = "at least " if is_lower_bound else ""
    evidence = f"In the second half of the run, {bound}{share:.0%} of groups have equal rewards, and so no gradient."
    remedy = "Raise temperature, so that the rollouts of a group differ more."
    if len(run.accuracy.values):
        accuracy = float(_second_half(run.accuracy).mean())
        evidence += _kinds_of_level_groups(run, share, accuracy)
        if accuracy >= 0.9:
            remedy = "Use harder prompts, or stop sooner."
        elif accuracy <= 0.1:
            remedy = "Mix in easier prompts, or first fine-tune on some solved ones."
    is_minor = is_from_learning or bool(run.history.settings.get("dynamic_sampling"))
    return Verdict(is_found, evidence, remedy, is_minor=is_minor, is_premature=len(run.reward.values) < 20)


def starts_level(run: Observed) -> bool:
    shares = run.history[LEVEL_SHARE].values
    return len(shares) > 0 and bool(early_part(shares).mean() >= _MOSTLY_LEVEL)


def _level_share(run: Observed) -> tuple[float, bool]:
    """The share of level groups, and whether that is only a lower bound."""
    counted = run.counts.get("comparable", np.zeros(1)).sum()
    if not len(run.reward.values) or (len(run.reward.values) < 3 and counted < FEWEST):
        raise NotMeasuredError(f"3 logs of the reward, or {FEWEST} groups")
    if counted >= FEWEST:
        later = run.counts.iloc[len(run.counts) // 2 :].sum()
        if later["comparable"] >= FEWEST / 2:
            return float(later["level"] / later["comparable"]), False
    if len(run.history[LEVEL_SHARE].values):
        # With either of these, TRL counts only batches that are level as a whole.
        settings = run.history.settings
        is_by_batch = "normalize_then_sum" in settings.values() or settings.get("scale_rewards") == "batch"
        return float(_second_half(run.history[LEVEL_SHARE]).mean()), is_by_batch
    return float(np.mean(_second_half(run.require("reward_std")) < 1e-6)), True


def _kinds_of_level_groups(run: Observed, share: float, accuracy: float) -> str:
    if "groups" in run.counts:
        later = run.counts.iloc[len(run.counts) // 2 :].sum()
        if later["groups"] >= FEWEST / 2:
            right, wrong = later[["all_right", "all_wrong"]] / later["groups"]
            return f" Of all groups, {right:.0%} are all right and {wrong:.0%} are all wrong."
    # No more groups can be all wrong than there are wrong rollouts to fill them, and the same holds for right ones.
    bounds = {"all right": share - (1 - accuracy), "all wrong": share - accuracy}
    known = [f"at least {bound:.0%} are {kind}" for kind, bound in bounds.items() if bound >= 0.05]
    return f" {accuracy:.0%} of rollouts are right, so of all groups {' and '.join(known)}." if known else ""


def no_progress(run: Observed) -> Verdict:
    trend = run.require_reward_trend()
    evidence = f"The reward goes from {trend.early:.3g} early in the run to {trend.late:.3g} late."
    held_out = trend_of(run.history["eval_reward"])
    if held_out and held_out.rises:
        return Verdict(False, f"{evidence} The held-out reward rises from {held_out.early:.3g} to {held_out.late:.3g}.")
    if find_collapse(run):
        return Verdict(False, f"{evidence} It collapses on the way.")
    stds = run.history["reward_std"].values
    spread = math.hypot(stds.mean() if len(stds) else 0, noise_of(run.reward.values))
    moves, movement = _movement(run)
    # A rise may be clear and still too small to matter, if the policy all but stands still.
    is_negligible = moves is False and trend.largest_gain < spread / 3
    if trend.rises and not is_negligible:
        return Verdict(False, evidence)
    if not is_negligible and (trend.z > 1 or trend.largest_gain > max(spread, abs(trend.late) / 2)):
        raise NotMeasuredError(f"more logs, since the noise could hide a gain of {trend.largest_gain:.2g}")
    level = run.history[LEVEL_SHARE].values
    if len(level) and len(run.accuracy.values) and level.mean() >= _MOSTLY_LEVEL and run.accuracy.values.mean() > 0.5:
        raise NotMeasuredError("held-out evaluations, since the policy already solves most of its training prompts")

    if trend.largest_gain > 0:
        evidence += f" The noise could hide a gain of up to {trend.largest_gain:.2g}."
    if moves:
        remedy = "Read some groups, and check that the reward puts the better completions first."
    elif (run.history.settings.get("beta") or 0) >= 0.1:
        remedy = "Lower beta to a tenth."
    else:
        remedy = f"{run.with_learning_rate('Raise', 10)}."
    caveat = "" if held_out else " Only held-out prompts can show that nothing was learned."
    return Verdict(True, f"{evidence} {movement}{caveat}", remedy, is_premature=True)


def _movement(run: Observed) -> tuple[bool | None, str]:
    """Whether the policy moves at all, or None if the log does not show it, and the evidence."""
    kl = run.history["kl"].values
    # Some trainers log 0 when they have no reference model.
    if kl.any():
        late = float(np.median(late_part(kl)))
        moves = abs(late) >= _STILL_KL
        return moves, f"The policy {'moves' if moves else 'barely moves'}: its KL is {late:.2g} late in the run."
    trends: dict[str, Trend | None] = {
        "entropy": trend_of(run.history["entropy"]),
        "mean length": trend_of(run.history[LENGTH]),
    }
    for name, trend in trends.items():
        if trend and (trend.rises or trend.falls) and abs(trend.change) > 0.1 * trend.early:
            return True, f"The policy moves: its {name} goes from {trend.early:.3g} to {trend.late:.3g}."
    still = [name for name, trend in trends.items() if trend]
    if not still:
        return None, "The log does not show whether the policy moves."
    return False, f"The policy shows no sign of moving, by its {' or its '.join(still)}."


def _second_half(curve: Curve) -> np.ndarray:
    return curve.values[len(curve.values) // 2 :]
