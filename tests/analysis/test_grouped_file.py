"""Replay of other trainers' logs, and of any file of grouped rollouts."""

import pandas as pd
import pytest
import torch
from trl import GRPOTrainer

from tests import tiny
from tests.files import write_jsonl
from tests.processes import error_of
from trl_shaping.analysis import replay
from trl_shaping.cli import main
from trl_shaping.experiments.self_check import reference


class TestAFile:
    GROUP = {"question": "q", "answer": "1/2", "response": [f"Answer: {a}" for a in ("1/2", "0.5", "3", "4")]}  # noqa: RUF012

    def test_lists_and_rows_give_the_hand_worked_summary(self, tmp_path):
        rewards, uncertainty = [1, 0.6, 0.3, 0], [4, 3, 2, 1]
        lists = write_jsonl(tmp_path / "lists.jsonl", [self.GROUP | {"score": rewards, "uncertainty": uncertainty}])
        rows = {"prompt": "q", "completion": self.GROUP["response"], "r": rewards, "uncertainty": uncertainty}
        pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
        expected = reference.ears(rewards, uncertainty, 0.5)
        mass = torch.tensor([abs(expected[0]) + abs(expected[1]), *map(abs, expected[2:])])
        k_eff = torch.special.entr(mass / mass.sum()).sum().exp().item()
        for result in (replay(lists), replay(tmp_path / "rows.csv", columns={"reward": "r"})):
            assert list(result.rollouts["advantage/ears"]) == pytest.approx(expected, abs=1e-5)
            assert list(result.summary.loc["ears"]) == pytest.approx([0.25, 0, k_eff, -expected[3]], abs=1e-5)

    def test_groups_of_different_sizes_and_missing_rewards(self, tmp_path):
        rows = [
            self.GROUP | {"score": [True, None, False, False]},
            self.GROUP | {"response": ["a", "b"], "score": [0, 1]},
        ]
        result = replay(write_jsonl(tmp_path / "rows.jsonl", rows)).rollouts.sort_values("group", kind="stable")
        assert list(result["advantage/grpo"]) == pytest.approx(reference.grpo([1, None, 0, 0]) + reference.grpo([0, 1]))

    @pytest.mark.parametrize(
        ("row", "flags", "message"),
        [
            ({}, [], "has no rewards"),
            ({"score": [1, 0]}, [], "row 1 (line 1): there are 4 completion(s) and 2 reward"),
            ({"score": [1, 0, "high", 0]}, [], "must be a finite number, but is 'high'"),
            ({"response": "a", "score": 1}, [], "has one rollout"),
            ({"score": [1, 0, 0, 0]}, ["--method", "ears"], "Add a column 'uncertainty'"),
            ({"score": [1, 0, 0, 0]}, ["--method", "{name: vane, balanse: 1}"], "Did you mean 'balance'?"),
            ({"score": [1, 0, 0, 0]}, ["--columns", "{rewards: score}"], "Did you mean 'reward'?"),
            ({"score": [1, 0, "0,5", 0]}, [], "pass decimal=','"),
            ({"score": [1, 0, 0, 0], "response": None}, [], "no row has a text in 'response'"),
            ({"score": [1, 0, 0, 0]}, ["--columns", "{completion: response.text}"], "has a field 'text'"),
        ],
    )
    def test_a_mistake_is_named(self, tmp_path, capsys, row, flags, message):
        assert message in error_of(
            ["replay", str(write_jsonl(tmp_path / "f.jsonl", [self.GROUP | row])), *flags], capsys
        )

    def test_a_decimal_comma(self, tmp_path):
        (tmp_path / "rows.csv").write_text("prompt;completion;reward;length\nq;a;0,5;1.200\nq;b;1;30\n")
        rollouts = replay(tmp_path / "rows.csv", decimal=",").rollouts
        assert (list(rollouts["reward"]), list(rollouts["length"])) == ([0.5, 1], [1200, 30])

    @pytest.mark.parametrize(
        ("first", "message"), [({"completion": "a"}, "row 2.*has no 'completion'"), ({}, "Set 'completion' in columns")]
    )
    def test_a_missing_completion_is_no_empty_text(self, tmp_path, first, message):
        row = {"prompt": "q", "code": "b", "reward": 1}
        with pytest.raises(ValueError, match=message):
            replay(write_jsonl(tmp_path / "rows.jsonl", [row | first, row]))

    def test_a_stray_row_is_warned_of(self, tmp_path, caplog):
        (tmp_path / "rows.csv").write_text("prompt,completion,reward\nq,a,1\nq,b,0\nr,c,1\n")
        assert len(replay(tmp_path / "rows.csv").rollouts) == 3
        assert "have one rollout, such as that of 'r'" in caplog.text

    def test_published_responses(self, data, tmp_path, capsys):
        methods = ["--method", "grpo", "{name: vane, balance: 1}", "--output", str(tmp_path / "out.parquet")]
        main(["replay", str(data / "outputs/qwen_math_cot_100x8.jsonl"), *methods])
        assert "800 rollouts in 100 groups" in capsys.readouterr().out
        assert pd.read_parquet(tmp_path / "out.parquet").query("`advantage/grpo` != 0")["group"].nunique() == 10


def parity(completion_ids, **kwargs):
    return [float(len(ids) % 2) for ids in completion_ids]


@pytest.mark.parametrize("is_chat", [False, True])
def test_stock_trls_completions_folder_gives_back_its_advantages(build, tmp_path, caplog, is_chat):
    data = tiny.prompts().map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]} if is_chat else row)
    settings = {"log_completions": True, "reward_weights": [1, 0.3]}
    build(GRPOTrainer, rewards=[tiny.token_reward, parity], settings=settings, train_dataset=data).train()
    for source in (tmp_path, tmp_path / "completions"):
        rows = replay(source, columns={"reward": {"token_reward": 1, "parity": 0.3}}).rollouts
        assert list(rows.groupby(["step", "group"]).size()) == [4] * 6
        assert list(rows["advantage/grpo"]) == pytest.approx(list(rows["logged_advantage"]), abs=1e-5)
    assert "are not GRPO's" not in caplog.text
    replay(tmp_path, columns={"reward": ["token_reward", "parity"]})
    assert "are not GRPO's for the rewards that were read" in caplog.text


def test_verls_folder_has_a_file_a_step_with_its_groups_shuffled(tmp_path):
    for step in (2, 10):
        rows = [{"input": p, "output": "x", "gts": "1", "score": s, "step": step} for s in (0, 1) for p in "ab"]
        write_jsonl(tmp_path / f"{step}.jsonl", rows)
    rows = replay(tmp_path).rollouts
    assert list(zip(rows["step"], rows["prompt"], rows["group"], strict=True))[::2] == [
        (2, "a", 0),
        (2, "b", 1),
        (10, "a", 2),
        (10, "b", 3),
    ]


@pytest.mark.parametrize("key", ["prompt", "messages"])
def test_ms_swifts_line_is_a_batch_with_a_column_for_each_reward(tmp_path, key, caplog):
    prompts = [p if key == "prompt" else [{"role": "user", "content": p}] for p in "aabb"]
    line = {"step": ["1"] * 4, key: prompts, "completion": list("wxyz"), "Accuracy": [0, 1, 1, 1], "Format": [1] * 4}
    write_jsonl(tmp_path / "completions.jsonl", [line | {"advantages": [-0.7, 0.7, 0, 0], "solution": list("1122")}])
    rows = replay(tmp_path).rollouts
    assert "sum of the columns Accuracy, Format" in caplog.text
    assert (list(rows["prompt"]), list(rows["gold"]), list(rows["reward"])) == (
        list("aabb"),
        list("1122"),
        [1, 2, 2, 2],
    )
    assert list(rows["advantage/grpo"]) == pytest.approx([*reference.grpo([0, 1]), 0, 0])
