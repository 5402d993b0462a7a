"""The troubles that TRL's metrics alone show, on curves that are written by hand and on published runs."""

import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.analysis.histories import rewards, write_state
from trl_shaping.analysis import diagnose

NAN = math.nan
FLAT = {"reward": lambda at: 0.4}
HACK = rewards(accuracy=lambda at: 0.72 - 0.38 * at, length=lambda at: 0.5 + 0.5 * at)


def binary(mean):
    return rewards(accuracy=lambda at: mean) | {"rewards/accuracy/std": lambda at: (mean * (1 - mean)) ** 0.5}


@pytest.mark.parametrize(
    ("trouble", "curves", "words"),
    [
        ("not_finite", {"grad_norm": lambda at: NAN if at > 0.5 or at == 5 / 39 else 1}, "from step 210"),
        ("not_finite", {"kl": lambda at: None if at == 1 else 0.1}, "KL is NaN or infinite in 1 of 40"),
        ("not_finite", {"loss": lambda at: math.inf if 0.5 < at < 0.6 else 0.1}, "from step 210"),
        ("instability", {"kl": lambda at: 1.4e7 if at == 1 else 0.02}, "It reaches 1.4e+07 at step 400"),
        ("instability", {"grad_norm": lambda at: 900 if at > 0.3 else 0.5}, "in 28 of 40 logs, first at step 130"),
        ("collapse", {"reward": lambda at: 0.8 if at < 0.6 else 0.1}, "to 1e-06, and go back to checkpoint-200"),
        ("collapse", {"reward": lambda at: 0.1 if 0.4 < at < 0.6 else 0.8}, "around step 170"),
        ("collapse", {"reward": lambda at: 3.8 if at < 0.6 else 3.1}, "from 3.8"),
        ("reward_hacking", HACK, "Pay length only for correct"),
        ("reward_hacking", rewards(MathAccuracy=lambda at: 0.1, Format=lambda at: 0.1 + 0.8 * at), "Format goes"),
        ("overfitting", {"eval_reward": lambda at: 0.6 - abs(at - 10 / 39)}, "keep checkpoint-100"),
        ("overfitting", {"eval_reward": lambda at: 0.3}, "more prompts"),
        ("level_groups", binary(0.9) | {"frac_reward_zero_std": lambda at: 0.85}, "at least 75% are all right"),
        ("level_groups", binary(0.05) | {"frac_reward_zero_std": lambda at: 0.85}, "easier prompts"),
        ("level_groups", FLAT | {"frac_reward_zero_std": None, "reward_std": lambda at: 0.5 * (at < 0.6)}, "least 80%"),
        ("masked_updates", {"sampling/importance_sampling_ratio/mean": lambda at: 0.1}, "token_truncate"),
        ("masked_updates", {"clip_ratio": lambda at: 0.7}, "Clipping removes about 70%"),
        ("masked_updates", {"sampling/masked_mean": lambda at: 0.7}, "max_staleness"),
        ("no_progress", FLAT | {"kl": lambda at: 2e-4}, "Raise learning_rate from 1e-05 to 0.0001"),
        ("no_progress", {"reward": lambda at: 0.3 + 0.03 * at, "kl": lambda at: 2e-4}, "barely moves"),
        (
            "collapse",
            {"reward": lambda at: 0.3 * (at == 0), "completions/clipped_ratio": lambda at: 0.3 + 0.7 * (at > 0)},
            "step 20",
        ),
        ("no_progress", FLAT, "The policy moves"),
        ("no_progress", FLAT | {"kl": None, "entropy": lambda at: 1}, "no sign of moving"),
        ("dead_reward", rewards(accuracy=lambda at: 0, format=lambda at: 0.1 + at), "accuracy is 0 in all 40 logs"),
        ("dead_reward", rewards(accuracy=lambda at: 0.1 + at, judge=lambda at: None), "judge is None"),
        ("dead_reward", {"reward": lambda at: 0, "reward_std": lambda at: 0}, "reward is 0"),
        ("cut_off", {"completions/clipped_ratio": lambda at: 0.5 * (at < 0.1)}, "taught the policy to be short"),
        ("cut_off", rewards(accuracy=lambda at: 0) | {"completions/clipped_ratio": lambda at: 1}, "100%"),
        ("growing_length", {"completion_length": lambda at: 100 + 80 * at}, "length_penalty"),
        ("entropy_collapse", {"entropy": lambda at: 0.001**at}, "entropy_coef"),
        ("sampler_gap", {"sampling/sampling_logp_difference/mean": lambda at: 0.4 * at}, "vLLM"),
    ],
)
def test_each_trouble_comes_first_with_its_evidence_and_advice(tmp_path, trouble, curves, words):
    first = diagnose(write_state(tmp_path, noise=0.001, **curves)).found[0]
    assert first.name == trouble
    assert words in " ".join([first.evidence, *first.advice])


@pytest.mark.parametrize(
    "curves",
    [
        {},
        {"grad_norm": lambda at: NAN if at < 0.06 or at == 20 / 39 else 1},  # float16 finding its loss scale
        {"grad_norm": lambda at: 20 if round(at * 39) % 4 == 0 else 1e-6},  # most batches are level
        {"kl": lambda at: 0.9 if at > 0.9 else 1e-6},
        {"frac_reward_zero_std": lambda at: 0.9 * at},  # as it learns
        {"eval_reward": lambda at: min(at, 0.3) + 0.1},
        {"completions/mean_length": lambda at: 100 + 60 * (round(at * 39) % 3 == 2)},
        {"sampling/sampling_logp_difference/mean": lambda at: 0.02, "clip_ratio/region_mean": lambda at: 0.2},
        FLAT | {"eval_reward": lambda at: 0.3 + 0.2 * at},
        rewards(accuracy=lambda at: 0.2 + 0.2 * at, format=lambda at: 0.1 + 0.9 * at),
        rewards(accuracy=lambda at: 0.95, brevity=lambda at: 0.1 + 0.5 * at),
        rewards(accuracy=lambda at: min(0.1 + 2 * at, 0.98)) | {"entropy": lambda at: 0.001**at},
    ],
)
def test_what_only_looks_like_a_trouble_is_not_named(tmp_path, curves):
    diagnosis = diagnose(write_state(tmp_path, **curves))
    assert (diagnosis.troubles, diagnosis.headline[:20]) == ([], "No trouble was found")


@pytest.mark.parametrize("count", [6, 12, 40, 300])
def test_noise_alone_seldom_raises_an_alarm(tmp_path, count):
    curves = rewards(accuracy=lambda at: 0.3 + 0.4 * at, format=lambda at: 0.5)
    alarms = [diagnose(write_state(tmp_path, count, seed, noise=0.08, **curves)).troubles for seed in range(40)]
    assert sum(map(bool, alarms)) <= 2


@pytest.mark.parametrize(
    "state",
    [
        {"count": 4},
        {"count": 8, "noise": 0.5, "reward": lambda at: 0.1, "reward_std": None},
        dict.fromkeys(["reward_std", "loss", "grad_norm", "kl", "entropy", "frac_reward_zero_std"]),
    ],
)
def test_a_log_that_shows_too_little_gets_no_all_clear(tmp_path, state):
    text = str(diagnose(write_state(tmp_path, **state)))
    assert text.startswith("Too little could be measured")
    assert "No trouble" not in text


def test_no_method_is_named_where_a_setting_is_the_cause(tmp_path):
    curves = {"completion_length": lambda at: 100 + 80 * at, "completions/clipped_ratio": lambda at: 0.5}
    diagnosis = diagnose(write_state(tmp_path, **curves))
    assert diagnosis.troubles == ["cut_off", "growing_length"]
    assert "length_penalty" not in str(diagnosis)


def test_a_mean_is_an_accuracy_only_if_the_reward_is_0_or_1(tmp_path):
    assert "40% of rollouts are right" in str(diagnose(write_state(tmp_path, noise=0, **binary(0.4))).findings)
    graded = binary(0.4) | {"rewards/accuracy/std": lambda at: 0.2}
    assert "rollouts are right" not in str(diagnose(write_state(tmp_path, **graded)).findings)


def test_the_table_of_rewards_by_hand(tmp_path):
    def accuracy(at):
        return 0.7 if at < 0.5 else 0.3

    def length(at):
        return 1 if at < 0.25 else 2

    curves = rewards(accuracy=accuracy, length=length, dead=lambda at: 0)
    curves["reward"] = lambda at: accuracy(at) + 0.6 * length(at)
    table = diagnose(write_state(tmp_path, noise=0, **curves)).rewards
    assert list(table.loc["accuracy"]) == pytest.approx([1, 0.7, 0.3, -0.4])
    assert list(table.loc["length"]) == pytest.approx([0.6, 1, 2, 0.6])
    assert list(table.loc["dead"]) == pytest.approx([NAN, 0, 0, 0], nan_ok=True)


def test_weights_that_the_log_does_not_settle_are_not_shown(tmp_path):
    twins = rewards(one=lambda at: at, twin=lambda at: at, other=lambda at: at**2)
    assert list(diagnose(write_state(tmp_path, noise=0, **twins)).rewards["weight"]) == pytest.approx(
        [NAN, NAN, 1], nan_ok=True
    )
    with_nones = HACK | {"reward": lambda at: 1}  # the means are then over other rollouts than the total
    assert diagnose(write_state(tmp_path, **with_nones)).rewards["weight"].isna().all()


def test_the_correctness_reward_can_be_named(tmp_path):
    file = write_state(tmp_path, **rewards(solved=HACK["rewards/accuracy/mean"], b=HACK["rewards/length/mean"]))
    assert "reward_hacking" not in diagnose(file).troubles
    assert diagnose(file, correctness_reward="solved").troubles[0] == "reward_hacking"
    with pytest.raises(ValueError, match="Did you mean 'solved'"):
        diagnose(file, correctness_reward="solvd")


def test_a_collapse_that_a_hacked_reward_causes_is_not_blamed_on_the_learning_rate(tmp_path):
    curves = rewards(accuracy=lambda at: 0.8 if at < 0.3 else 0.0, length=lambda at: 0.5 if at < 0.3 else 3.0)
    diagnosis = diagnose(write_state(tmp_path, entropy=lambda at: 1 if at < 0.3 else 0.01, **curves))
    assert diagnosis.troubles == ["reward_hacking", "collapse", "entropy_collapse"]
    assert "learning_rate" not in diagnosis.as_text()


KEYS = "reward reward_std loss kl grad_norm entropy frac_reward_zero_std completion_length completions/clipped_ratio"
KEYS += " eval_reward learning_rate rewards/accuracy/mean rewards/accuracy/std rewards/b clip_ratio"
VALUES = st.sampled_from([0, 1, 0.5, -2, 1e9, None, NAN, math.inf, "NaN"])


@given(st.lists(st.dictionaries(st.sampled_from(KEYS.split()), VALUES, min_size=8), max_size=14))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@pytest.mark.filterwarnings("error")
def test_no_log_breaks_a_rule(tmp_path, logs):
    """The same rules run inside training, where an error would end the run."""
    history = [{"reward": 0, "step": 0}, *(log | {"step": step} for step, log in enumerate(logs, start=1))]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    diagnosis = diagnose(tmp_path)
    assert json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))["troubles"] == diagnosis.troubles


def test_published_runs(data):
    """docs/diagnosis.md gives these counts."""
    labels = json.loads((data / "runs/labels.json").read_text())
    named = {name: diagnose(data / "runs" / name / "trainer_state.json").troubles for name in labels}
    assert [name for name in labels if named[name][:1] != labels[name]["troubles"][:1]] == []
    assert [name for name in labels if set(named[name]) - set(labels[name]["troubles"])] == []
