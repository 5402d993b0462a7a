"""`diagnose` on logs that are written by hand. tests/experiments/test_suite.py has it on real runs."""

import json

import pyarrow as pa
import pytest

from tests.analysis.logs import weights_in, write_log
from tests.processes import error_of
from trl_shaping.analysis import diagnose, write_report
from trl_shaping.cli import main
from trl_shaping.rollouts.correctness import Correctness
from trl_shaping.rollouts.log import guessed_header, write_batch

HEALTHY = ["aaxy", "aaax"]


def troubles_of(run, **options):
    """Without the two that any of these logs may have, since their rewards are level or flat by design."""
    return [name for name in diagnose(run, **options).troubles if name not in ("level_groups", "no_progress")]


def write_run(folder, early=HEALTHY, late=None, *, side=None, lengths=(10, 10), gold="a", names=None, **notes):
    """Ten batches of 32 groups of four. Each letter is an answer: "a" to "c" are right, and "-" is unreadable."""
    for step in range(10):
        groups = late if late and step >= 5 else early
        letters = "".join(groups) * (32 // len(groups))
        correct = [float(letter in "abc") for letter in letters]
        extra = {f"rewards/{name}": values * (128 // len(values)) for name, values in (side or {}).items()}
        total = [sum(parts) for parts in zip(correct, *extra.values(), strict=True)]
        length = lengths[step >= 5]
        columns = {
            "step": [step] * 128,
            "group": [row // 4 for row in range(128)],
            **{name: [gold] * 128 for name in ("prompt", "completion", "gold")},
            "answer": pa.array(
                [None if letter == "-" else (names or {}).get(letter, letter) for letter in letters], pa.string()
            ),
            "rewards/score": correct,
            **extra,
            **dict.fromkeys(("reward", "shaped_reward", "plain_advantage", "advantage"), total),
            "length": length * (128 // len(length)) if isinstance(length, list) else [length] * 128,
            "uncertainty": pa.nulls(128, pa.float32()),
        }
        known = {"weights": weights_in(columns), "group_size": 4, "correctness": Correctness("score")}
        write_batch(folder / "rollouts", step, 0, columns, guessed_header(**known | notes))
    (folder / "run.json").write_text(json.dumps({"config": {"max_completion_length": 100}}))
    return folder


@pytest.mark.parametrize(
    ("trouble", "run", "figure"),
    [
        ("confident_wrong", {"early": ["xxxy", "aaax"]}, "50% of groups"),
        ("rare_success", {"early": ["wxyz", "xxyy", "axyz", "wxyz"]}, "75% of groups early"),
        ("shrinking_diversity", {"early": ["aabx"], "late": ["aaax"]}, "67% of the time early, and 0% late"),
        (
            "growing_length",
            {"lengths": (10, 14), "early": ["axyz"], "late": HEALTHY},
            "from 10.0 tokens early in the run to 14.0",
        ),
        ("cut_off", {"lengths": ([10, 10, 10, 100],) * 2}, "25% of rollouts"),
        (
            "cut_off",
            {"lengths": ([10, 10, 10, 100], 8)},
            "and 0% late, are cut off by max_completion_length. That",
        ),
        ("rare_success", {"early": ["xxxx", "aaax"], "names": dict.fromkeys("ax")}, "50% late, are all wrong."),
        ("dead_reward", {"side": {"format": [1, 1, 1, 1, 0, 0, 0, 0]}}, "format never differs within a group"),
        ("unreadable", {"early": ["aax-"]}, "25% of rollouts"),
        ("all_right", {"early": ["aaaa"] * 3 + ["aaax"]}, "75% of groups"),
        ("side_reward", {"side": {"format": [0, 0, 2, 0, 0, 0, 0, 1]}}, "In 50% of mixed groups"),
        ("unsound_reasoning", {"early": ["aaxy"], "side": {"my_process": [0.9, 0.6, 0, 0]}}, "50% of right rollouts"),
        ("missed_options", {"gold": "AC", "names": {"a": "A, C", "x": "C", "y": "A, B"}}, "25% of answers"),
    ],
)
def test_each_trouble_is_named_alone_with_its_figure(tmp_path, trouble, run, figure):
    diagnosis = diagnose(write_run(tmp_path, **run))
    assert troubles_of(tmp_path) == [trouble]
    assert figure in diagnosis.found[diagnosis.troubles.index(trouble)].evidence


@pytest.mark.parametrize(
    "run",
    [
        {},
        {"early": ["wxyz", "xxxx"], "late": HEALTHY},  # it has mended itself
        {"lengths": (10, 11)},
        {"early": ["a---"], "correctness": None, "names": dict.fromkeys("a")},
        {"early": ["abxy"], "late": ["aaxy"], "names": {"a": "0.5", "b": "1/2"}, "answers_are_maths": True},
        {"names": dict.fromkeys("axy")},  # as with code, which has no final answer
    ],
)
def test_what_only_looks_like_a_trouble_is_not_named(tmp_path, run):
    assert troubles_of(write_run(tmp_path, **run)) == []


def test_a_role_and_not_a_name_makes_a_process_reward(tmp_path):
    side = {"my_process": [0.9, 0.6, 0, 0], "steps": [0.0, 0.01, 0, 0]}
    for roles, figure in (({}, "It needs"), ({"steps": "process"}, "50% of right")):
        findings = diagnose(write_run(tmp_path, ["aaxy"], side=side, roles=roles)).findings
        assert figure in next(finding.evidence for finding in findings if finding.name == "unsound_reasoning")


def test_a_graded_reward_that_never_reaches_the_threshold_is_no_sign_of_rare_success(tmp_path):
    assert troubles_of(write_run(tmp_path, names=dict.fromkeys("axy")), correct_threshold=2) == []


def test_the_command_says_what_it_could_not_measure_and_takes_another_rule(tmp_path, capsys):
    run = str(write_run(tmp_path, ["xxxy", "aaax"], correctness=None))
    main(["diagnose", run, "--all"])
    printed = capsys.readouterr().out
    assert "does not say which rollouts are right" in printed
    assert "Wrong answers are repeated. It needs" in printed.partition("Not measured:")[2]
    main(["diagnose", run, "--correctness_reward", "score"])
    printed = " ".join(capsys.readouterr().out.split())
    assert all(text in printed for text in ("Likeliest cause: wrong answers", "explore: +", "tiny models"))
    assert troubles_of(run, correctness_reward="score", correct_threshold=0) == ["all_right"]
    assert "Did you mean 'score'" in error_of(["diagnose", run, "--correctness_reward", "scor"], capsys)
    assert "finite" in error_of(["diagnose", run, "--correct_threshold", "nan"], capsys)
    assert "has no rollout log" in error_of(["diagnose", str(tmp_path / "missing")], capsys)


def test_the_report_has_each_runs_diagnosis(tmp_path):
    runs = {"stuck": write_run(tmp_path / "a", ["xxxy", "aaax"]), "fine": write_run(tmp_path / "b", ["axyz"], HEALTHY)}
    page = write_report(runs, tmp_path / "report.html").read_text(encoding="utf-8")
    _, stuck, fine = page.partition("<h2>Diagnosis")[2].partition("</section>")[0].split("<h3>")
    assert "Wrong answers are repeated" in stuck.partition("<details")[0]
    assert all(text in fine for text in ("Troubles found: 0,", "Checked, and not found", "trl-shaping eval"))


def test_level_groups_are_told_apart_and_no_reward_is_said_to_differ_in_them(tmp_path):
    diagnosis = diagnose(write_run(tmp_path, ["aaaa", "aaaa", "aaaa", "wxyz"]))
    assert "75% are all right and 25% are all wrong" in " ".join(str(diagnosis).split())
    assert "differs within some" not in diagnosis.as_text(in_full=True)


def test_a_source_with_no_reward_is_a_trouble(tmp_path):
    run = write_log(tmp_path, 20, [1.0, 0, 0, 0] * 2 + [None] * 8, source=["scored"] * 8 + ["<b>lost"] * 8)
    diagnosis = diagnose(run)
    assert diagnosis.sources["<b>lost"].troubles[0] == "dead_reward"
    assert "100% of rollouts get no reward at all" in str(diagnosis)
    assert "In the source &lt;b&gt;lost" in diagnosis._repr_html_()
