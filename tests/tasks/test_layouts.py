"""The layouts of public data sets, and the containers that they come in."""

import datetime
import json
import shlex
from collections import Counter

import openpyxl
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

from tests.files import CASES, write_jsonl
from trl_shaping.cli import main
from trl_shaping.tasks import load_task
from trl_shaping.tasks.prompts import question_of

EXPECTED = json.loads((CASES / "files/expected.json").read_text())
ROWS = [{"question": "What is 6 times 7?", "answer": "42"}, {"question": "Agent's number?", "answer": "007"}]


def loaded(source, *args, **options):
    return [
        {"question": question_of(r["prompt"]), "answer": r.get("answer")} for r in load_task(source, *args, **options)
    ]


@pytest.mark.parametrize("name", EXPECTED)
def test_cases(name, tmp_path):
    expected, file = EXPECTED[name], CASES / "files" / name
    command = shlex.split(expected.get("command", "").replace("OUT", str(tmp_path)))
    if command == ["replay"]:
        main([*command, str(file), "--output", str(tmp_path / "out.parquet")])
        rows = pd.read_parquet(tmp_path / "out.parquet")
        count, gold = len(rows), None if pd.isna(rows["gold"][0]) else rows["gold"][0]
        assert rows["group"].nunique() == expected["groups"]
        assert (rows[rows.groupby("group")["reward"].transform("std") == 0]["advantage/grpo"] == 0).all()
    elif command:
        main([*command, str(file)])
        results = json.loads((tmp_path / "results.json").read_text())
        count, gold = len(results["questions"][file.stem]), results["questions"][file.stem][0]["gold"]
        assert results["tasks"][file.stem]["metrics"]["pass@1"]["value"] == expected["pass_at_1"]
    else:
        rows = loaded(file)
        count, question, gold = len(rows), *rows[0].values()
        assert all(text in question for text in expected.get("first_prompt_contains", ()))
        assert not any(text in question for text in expected.get("first_prompt_lacks", ()))
        gold = "argon" if f"\n{gold}. argon" in question else gold
    assert (count, gold) == (expected["rows"], expected["first_gold"])


@pytest.mark.parametrize(
    "wrong",
    [
        {"Incorrect Answer 1": "x", "Incorrect Answer 2": "y", "Incorrect Answer 3": "z"},
        {"distractor1": "x", "distractor2": "y", "distractor3": "z", "distractor4": None},
        {"incorrect_answers": ["x", "y", "z", "right"]},
    ],
)
def test_the_right_answer_is_shuffled_among_the_wrong_ones(tmp_path, wrong):
    file = write_jsonl(
        tmp_path / "quiz.jsonl", [{"question": f"q{i}", "correct_answer": "right"} | wrong for i in range(200)]
    )
    rows = loaded(file)
    assert all(f"\n{row['answer']}. right" in row["question"] and row["question"].count("\n") == 4 for row in rows)
    assert min(Counter(row["answer"] for row in rows)[letter] for letter in "ABCD") > 30
    assert rows == loaded(file)
    assert loaded(file, columns={"options": None})[0] == {"question": "q0", "answer": "right"}


@pytest.mark.parametrize("label", ["{}){}", "({}){}", "{}. {}", "{}.{}", "{}: {}", "[{}] {}", "{} ) {}", "{}、{}"])
def test_options_are_not_labelled_twice(tmp_path, label):
    options = [label.format(letter, text) for letter, text in zip("ABC", ("12", "x", "-4"), strict=True)]
    for gold in ("B", "x", options[1]):
        file = write_jsonl(tmp_path / "quiz.jsonl", [{"question": "q", "options": options, "answer": gold}])
        assert loaded(file) == [{"question": "q\nA. 12\nB. x\nC. -4", "answer": "B"}]


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (["1) x", "2) y"], ["x", "y"]),
        *(
            (text, text)
            for text in (
                ["1.5", "2.5"],
                ["1:2", "2:3"],
                ["A.D. 5", "B.C. 5"],
                ["A - B", "B - A"],
                ["(1) only", "(2) only"],
                ["(a)(b)", "(b)(c)"],
            )
        ),
    ],
)
def test_numbers_are_labels_too_but_a_value_is_not_cut(tmp_path, options, shown):
    file = write_jsonl(tmp_path / "quiz.jsonl", [{"question": "q", "options": options, "answer": "B"}])
    assert loaded(file)[0]["question"] == "q\nA. {}\nB. {}".format(*shown)


def test_a_long_column_that_is_in_no_prompt_is_named(tmp_path, caplog):
    story = "A shelf in the cellar holds 48 jars in 6 equal rows."
    row = {"question": "How many?", "answer": 8, "scene": story, "topic": "sharing", "solution": story}
    load_task(file := write_jsonl(tmp_path / "own.jsonl", [row | {"joined": f"{story} How many?"}]))
    assert "in no prompt: scene, joined." in caplog.text
    caplog.clear()
    assert loaded(file, columns={"context": "scene"})[0]["question"] == f"{story}\nHow many?"
    assert not caplog.text


@pytest.mark.parametrize("total", ["Total,9", "Average,3.0\nSum:,9", 'Grand total (all),"9,00"', "Yhteensä,9"])
def test_a_total_row_is_left_out_with_a_warning(tmp_path, caplog, total):
    (tmp_path / "own.csv").write_text(f"question,answer\nOne and one?,2\nOne and two?,3\nTwo and two?,4\n{total}\n")
    assert [row["answer"] for row in loaded(tmp_path / "own.csv")] == ["2", "3", "4"]
    assert "line 5 is a total row" in caplog.text


def test_a_last_question_whose_answer_happens_to_be_the_sum_stays(tmp_path):
    (tmp_path / "own.csv").write_text("level,question,answer\n1,a?,2\n1,b?,3\n1,c?,4\nAverage,Three threes?,9\n")
    assert len(loaded(tmp_path / "own.csv")) == 4


def test_a_chats_last_reply_is_not_in_its_prompt(tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "It is 7."}]
    (row,) = load_task(write_jsonl(tmp_path / "own.jsonl", [{"messages": chat, "answer": 7}]))
    assert (row["prompt"], row["completion"], row["answer"]) == (chat[:1], chat[1:], "7")


def test_saved_data_sets_and_arrow_files(tmp_path):
    rows = Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one")
    DatasetDict(train=rows.select([0]), test=rows.select([1])).save_to_disk(tmp_path / "two")
    pd.DataFrame(ROWS).to_feather(tmp_path / "random [access].arrow")
    for source in ("one", "one/data-00000-of-00001.arrow", "random [access].arrow"):
        assert loaded(tmp_path / source) == ROWS
    assert loaded(tmp_path / "two", "test") == loaded("math500", None, tmp_path / "two") == ROWS[1:]
    with pytest.raises(ValueError, match="has no split 'validation'"):
        load_task(tmp_path / "two", "validation")


class TestWorkbooks:
    @pytest.fixture
    def read(self, tmp_path):
        def read(*sheets):
            book = openpyxl.Workbook()
            for rows in sheets:
                sheet = book.create_sheet()
                for row in rows:
                    sheet.append(row)
            book.save(tmp_path / "own.xlsx")
            return loaded(tmp_path / "own.xlsx")

        return read

    def test_a_sheet_as_people_keep_it(self, read):
        rows = [
            ["Week 3"],
            [],
            [None, "Question", "Answer"],
            [None, ROWS[0]["question"], 42.0],
            [],
            [None, *ROWS[1].values()],
        ]
        assert read([["Notes on the quiz"]], [*rows, [None, "Total", 49]]) == ROWS

    def test_numbers_are_as_shown_and_a_date_is_warned_of(self, read, caplog):
        values = [0.1 + 0.2, 10**12, datetime.datetime(2026, 1, 2)]
        rows = read([["question", "answer"], *(["Which?", value] for value in values)])
        assert [row["answer"] for row in rows] == ["0.3", "1000000000000", "2026-01-02"]
        assert "line 4 holds a date" in caplog.text

    @pytest.mark.parametrize(
        ("sheets", "message"),
        [
            ([[["question"], ["a"]], [["question"], ["b"]]], "several sheets: Sheet1, Sheet2"),
            ([[["question", "answer"], ["q", "=1+1"]]], r"row 1 \(line 2\): the answer is empty"),
            ([[["question", "answer"], ["q", "#REF!"]]], "which a spreadsheet has put"),
            ([[["q", 1]]], "no header"),
            ([], "no rows"),
        ],
    )
    def test_what_is_broken_or_ambiguous_is_named(self, read, sheets, message):
        with pytest.raises(ValueError, match=message):
            read(*sheets)


def test_nemo_gyms_options_load_from_parquet_which_fills_them_with_nulls(tmp_path):
    file = CASES / "files/gym_one_key_options.jsonl"
    pd.read_json(file, lines=True).to_parquet(tmp_path / "gym.parquet")
    assert loaded(tmp_path / "gym.parquet") == loaded(file)


def test_of_a_responses_api_rollout_only_the_last_message_is_the_reply(tmp_path):
    def message(text):
        return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}

    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": r"\boxed{1}"}]}
    result = {"type": "function_call_output", "output": r"\boxed{1}"}
    outputs = [[message(r"\boxed{1}"), result, message("No idea.")], [thought], [thought, message(r"\boxed{1}")]]
    request = {"instructions": "Be brief.", "input": "What is 1?"}
    rows = [{"responses_create_params": request, "response": {"output": o}, "expected_answer": "1"} for o in outputs]
    (file := tmp_path / "gym.jsonl").write_text("\n".join(map(json.dumps, rows)))
    main(["eval", "--completions", str(file), "--output_dir", str(tmp_path / "out")])
    (question,) = json.loads((tmp_path / "out/results.json").read_text())["questions"]["gym"]
    assert question["correct"] == [False, False, True]
    assert [message["content"] for message in load_task(file)[0]["prompt"]] == ["Be brief.", "What is 1?"]
