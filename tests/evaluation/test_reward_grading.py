import json

import pytest

from tests.files import write_jsonl
from trl_shaping.cli import main
from trl_shaping.evaluation import compare, evaluate


def passed_share(completions, tests, **kwargs):
    return [sum(test in text for test in cases) / len(cases) for text, cases in zip(completions, tests, strict=True)]


async def passed_share_later(completions, tests, **kwargs):
    return passed_share(completions, tests)


@pytest.fixture
def outputs(tmp_path):
    rows = [("p", "a b", ["a", "b"]), ("p", "a", ["a", "b"]), ("q", "c", ["d"]), ("q", "c", ["c", "d"])]
    return write_jsonl(tmp_path / "code.jsonl", [{"prompt": p, "completion": c, "tests": t} for p, c, t in rows])


def values(table):
    return dict(zip(table["metric"], table["value"], strict=True))


@pytest.mark.parametrize("grader", [passed_share, passed_share_later, f"{__name__}.passed_share"])
def test_a_reward_function_grades_with_the_datas_columns_and_no_gold(outputs, tmp_path, grader):
    table = evaluate(completions=outputs, grader=grader, output_dir=tmp_path / "out")
    assert values(table) == {"avg@2": 0.25, "pass@1": 0.25, "pass@2": 0.5, "reward": 0.5}
    questions = json.loads((tmp_path / "out/results.json").read_text())["questions"]["code"]
    assert [question["rewards"] for question in questions] == [[1, 0.5], [0, 0.5]]


def test_a_threshold_and_a_comparison_of_rewards_on_any_scale(outputs, tmp_path, capsys):
    flags = ["--completions", str(outputs), "--grader", f"{__name__}.passed_share", "--correct_threshold", "0.5"]
    main(["eval", *flags, "--output_dir", str(tmp_path / "a")])
    assert "avg@2         75.0" in (printed := capsys.readouterr().out)
    assert "reward         0.5" in printed
    scaled = evaluate(
        completions=outputs, grader=lambda **row: [-10 * x for x in passed_share(**row)], output_dir=tmp_path / "b"
    )
    assert list(scaled.set_index("metric").loc["reward", ["value", "low", "high"]]) == [-5, -7.5, -2.5]
    assert compare([tmp_path / "a", scaled], metrics="reward")["difference"][1] == -5.5


def test_a_models_chat_samples_are_given_as_trl_gives_them(model, tmp_path):
    seen = {}

    def grader(prompts, completions, tests, log_metric, **kwargs):
        seen.update(prompts=prompts, completions=completions, tests=tests)
        return [None, *[1] * (len(prompts) - 1)]

    task = write_jsonl(tmp_path / "task.jsonl", [{"question": f"q{i}", "tests": i} for i in range(2)])
    entry = {"name": task, "grader": grader, "num_samples": 2}
    table = evaluate(model_name_or_path=model, tasks=entry, max_new_tokens=3, output_dir=tmp_path / "out")
    assert (seen["tests"], seen["completions"][0][0]["role"], seen["prompts"][0][0]["role"]) == (
        [0, 0, 1, 1],
        "assistant",
        "user",
    )
    assert (values(table)["avg@2"], table.attrs["tasks"]["task"]["grader_failures"]) == (0.75, 1)


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        (None, "give a reward function as the grader"),
        (lambda completions, test, **_: [], "Is 'tests' meant to be 'test'"),
        ("tests.tiny.token_reward", "needs completion_ids"),
        (lambda completions, **_: completions, "'<lambda>' must return a list"),
        (lambda completions, **_: [None] * len(completions), "None for every completion"),
    ],
)
def test_a_mistake_is_named(outputs, tmp_path, grader, message):
    with pytest.raises(ValueError, match=message):
        evaluate(completions=outputs, grader=grader, output_dir=tmp_path / "out")
