"""A user's file gives the rows of a clean one, or a message with the file, the row and the cause."""

import csv
import gzip
import io
import json

import openpyxl
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from tests.files import write_jsonl
from trl_shaping.tasks import load_task
from trl_shaping.tasks.prompts import question_of

HEADER = ["question", "A", "B", "C", "answer"]
ROWS = [['Which "café", if any?\nPick.', "None", "NA", "025", "A, C"], ["Next; then?", "1,5", "–x", "", "B"]]
EXPECTED = [('Which "café", if any?\nPick.\nA. None\nB. NA\nC. 025', "A, C"), ("Next; then?\nA. 1,5\nB. –x", "B")]


def as_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="own.csv", **options):
        if isinstance(content, list):
            content, name = "\n".join(map(json.dumps, content)), "own.jsonl"
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(question_of(row["prompt"]), row.get("answer")) for row in load_task(tmp_path / name, **options)]

    return read


CSV_FORMS = {
    "clean": as_csv(),
    "byte-order mark": as_csv().encode("utf-8-sig"),
    "utf-16": as_csv(delimiter="\t").encode("utf-16"),
    "utf-16 with no mark": as_csv().encode("utf-16-be"),
    "windows": as_csv().replace("\n", "\r\n"),
    "utf-32 with no mark": as_csv().encode("utf-32-le"),
    "old mac": as_csv().replace("\n", "\r"),
    "semicolons": as_csv(delimiter=";"),
    "separator line": "sep=;\n" + as_csv(delimiter=";"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "header case": as_csv([[" Question ", "Option A", "option_b", "OptionC", "Correct Answer"], *ROWS]),
    "title": as_csv([["Questions, week 3"], ["Question", "", ""], [], HEADER, *ROWS]),
    "empty rows": as_csv([HEADER, [], ROWS[0], [""] * 5, [" "], ROWS[1], []]),
    "empty columns": as_csv([["", *row, "", ""] for row in (HEADER, *ROWS)]),
    "an index": as_csv([[index, *row] for index, row in zip(("", 0, 1), (HEADER, *ROWS), strict=True)]),
    "other order": as_csv([row[::-1] for row in (HEADER, *ROWS)]),
    "guarded zeros": as_csv().replace("025", '="025"'),
    "listed as json": as_csv([["question", "options", "answer"], *([r[0], json.dumps(r[1:4]), r[4]] for r in ROWS)]),
    "listed as python": as_csv([["question", "choices", "answer"], *([r[0], repr(r[1:4]), r[4]] for r in ROWS)]),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_csv_as_people_save_it(read, form):
    assert read(CSV_FORMS[form]) == EXPECTED


def test_other_file_types_give_the_same_rows(read, tmp_path):
    records = [{"question": row[0], "options": list(filter(None, row[1:4])), "answer": row[4]} for row in ROWS]
    Dataset.from_list(records).to_parquet(tmp_path / "rows.parquet")
    files = {
        "own.tsv": as_csv(delimiter="\t"),
        "own.csv.gz": gzip.compress(as_csv().encode()),
        "own.parquet": (tmp_path / "rows.parquet").read_bytes(),
        "array.json": json.dumps(records, indent=2),
        "wrapped.json": json.dumps({"version": 1, "data": records}),
        "pretty.jsonl": "\r\n\r\n".join(json.dumps(record, indent=2) for record in records).encode("utf-16"),
        "case.jsonl": json.dumps(records[0]) + json.dumps({key.title(): v for key, v in records[1].items()}),
    }
    assert {name: read(content, name) for name, content in files.items()} == dict.fromkeys(files, EXPECTED)


def test_a_repository_of_csv_files_keeps_its_text(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text(f"question,answer\n{split}?,025\nOther?,None\n")
    rows = load_task(tmp_path, "test")
    assert (question_of(rows[0]["prompt"]), rows["answer"][:]) == ("test?", ["025", "None"])


@given(rows=st.lists(st.lists(st.text('a,;"\t\né ').map("x{}x".format), min_size=2, max_size=2), min_size=1))
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, rows):
    file = tmp_path_factory.getbasetemp() / "written.csv"
    for delimiter in ",;":
        file.write_text(as_csv([["prompt", "answer"], *rows], delimiter=delimiter), encoding="utf-8")
        assert [[row["prompt"], row["answer"]] for row in load_task(file)] == rows


def test_a_tsv_with_no_quoting_keeps_its_quotation_marks(read):
    assert read('question\tanswer\n"Open\t1\nShut"\t2\n', "own.tsv") == [('"Open', "1"), ('Shut"', "2")]


class TestGolds:
    @pytest.mark.parametrize(
        "gold", ["AC", "ca", "a, c", '["A","C"]', "['C', 'A']", ["A", "C"], "A; C", ["x", "z"], [0, 2], "1, 3"]
    )
    def test_spellings_of_an_option_set(self, read, gold):
        assert read([{"question": "q", "options": ["x", "y", "z"], "answer": gold}])[0][1] == "A, C"

    def test_ready_prompts_have_their_option_sets_spelt_alike(self, read):
        rows = [{"prompt": "q", "answer": gold} for gold in ("AC", "a, c", '["A","C"]', ["A", "C"])]
        assert read(rows) == [("q", "A, C")] * 4
        assert read(rows[:2], answer_format="text") == [("q", "AC"), ("q", "a, c")]

    def test_open_answers_become_bare_text(self, read):
        golds = [
            "025",
            17,
            142.0,
            "2020-01-01",
            0.1234567890123456,
            10**23,
            [1, "x"],
            r"So \boxed{2}.",
            "So\n#### 3",
            "a",
        ]
        expected = ["025", "17", "142", "2020-01-01", "0.1234567890123456", str(10**23), "1, x", "2", "3", "a"]
        assert [gold for _, gold in read([{"prompt": "q", "answer": gold} for gold in golds])] == expected

    @pytest.mark.parametrize(("answer_format", "gold"), [("index0", "B"), ("index1", "A"), ("text", "C")])
    def test_an_ambiguous_number_needs_a_format(self, read, answer_format, gold):
        rows = [{"question": "q", "choices": [7, 8, 1], "answer": 1}]
        with pytest.raises(ValueError, match=r"row 1 .*could be .*Pass answer_format"):
            read(rows)
        assert read(rows, answer_format=answer_format)[0][1] == gold

    def test_a_decimal_comma_must_be_declared(self, read):
        with pytest.raises(ValueError, match=r"row 1 .*decimal comma"):
            read("question;answer\nq;1,234")
        assert [read("question;answer\nq;1,234", decimal=mark)[0][1] for mark in ",."] == ["1.234", "1,234"]

    def test_raw_golds_and_other_columns_are_kept(self, tmp_path):
        rows = [
            {"prompt": "q ", "answer": gold, "myDay": "2020-01-01", "id": i}
            for gold, i in [({"n": 1}, "07"), (None, 8)]
        ]
        loaded = load_task(write_jsonl(tmp_path / "own.jsonl", rows), answer_format="raw")
        assert loaded.to_list() == [rows[0], rows[1] | {"id": "8"}]


class TestLayouts:
    def test_verl(self, read):
        assert read([{"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": "025"}}]) == [
            ("q", "025")
        ]

    def test_a_chat_in_a_csv_cell(self, tmp_path):
        chat = [{"role": "user", "content": "q"}]
        (tmp_path / "own.csv").write_text(as_csv([["prompt"], [json.dumps(chat)], [repr(chat)]]))
        assert load_task(tmp_path / "own.csv")["prompt"][:] == [chat, chat]

    def test_a_context_and_options_reach_the_prompt_once(self, read):
        row = {"passage": "Once.", "question": "q", "options": ["A. x", "B) y"], "answer": "y"}
        assert read([row]) == [("Once.\nq\nA. x\nB. y", "B")]
        assert read([{"prompt": "q", "options": {"B": "y", "A": "x"}}]) == [("q\nA. x\nB. y", None)]
        assert read([{"prompt": "x or y?", "options": ["x", "y"]}]) == [("x or y?", None)]

    def test_a_mapping(self, read):
        columns = {"question": "Frage", "options": ["Links", "Rechts"], "answer": "Lösung"}
        assert read("Test\nFrage;Rechts;Links;Lösung\nq;y;x;b", columns=columns) == [("q\nA. x\nB. y", "B")]
        assert read([{"question": "q", "gold": {"value": 3}}], columns={"answer": "gold.value"}) == [("q", "3")]

    @pytest.mark.parametrize(
        ("question", "encoding"), [("Сколько?", "cp1251"), ("Ile żab?", "cp1250"), ("Öl?", "cp1252")]
    )
    def test_an_encoding_that_is_not_unicode_must_be_named(self, read, question, encoding):
        content = f"question,answer\n{question},1".encode(encoding)
        with pytest.raises(ValueError, match=r"line 2: the text is not utf-8.*encoding='cp1252'"):
            read(content)
        assert read(content, encoding=encoding) == [(question, "1")]


CHOICES = "question,A,B,C,answer\nq,x,y,z,A\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("own.csv", "", "no rows"),
        ("own.csv", "question,answer\n\n", "no rows"),
        ("own.csv", "q1,1\nq2,2", "no header"),
        ("own.csv", "questoin,answer\nq,1", "Is 'questoin' meant to be 'question'"),
        ("own.csv", "question,answer,Answer\nq,1,2", "'answer' twice"),
        ("own.csv", "question,problem,answer\nq,p,1", "either 'question' or 'problem'"),
        ("own.csv", "question,label\nq,1", "If 'label' holds the golds"),
        ("own.csv", "question,A,B,D,answer\nq,x,y,z,A", "option columns are unclear"),
        ("own.csv", "question,answer\nq,1\nso, what,2", "line 3: the value '2' is under no header"),
        ("own.csv", 'question,answer\nq,1\n"open,2\nq,3', "line 3: a quotation mark"),
        ("own.csv", "question,answer\nq,1\n\nNext", r"row 2 \(line 4\): the answer is empty"),
        ("own.csv", "question,answer\nq,1\nquestion,answer", "line 3: the header is repeated"),
        ("own.csv", "question,answer\n,1", "the question is empty"),
        ("own.csv", "question,answer\nq,#NAME?", "which a spreadsheet has put"),
        ("own.csv", "question,answer\né,1\n".encode() + b"\xe9,2", "line 3: the text is not utf-8"),
        ("own.csv", CHOICES + "q,x,y,,C", "row 2 .*'C' is not among the row's 2 options"),
        ("own.csv", CHOICES + "q,x,,z,A", "row 2 .*option B is empty"),
        ("own.csv", CHOICES + "q,,,,A", "row 2 .*no options"),
        ("own.csv", "question,A,B,answer\nq,B,A,A", "could be A or B"),
        ("own.csv", "question,options,answer\nq,x|y,A", "must be a list"),
        ("own.csv", "question,options,answer\nq,\"['x' 'y', 'z']\",A", "must be a list"),
        ("own.csv", "question\n" + "x" * 1_000_001, "line 2: a field has over 1,000,000"),
        ("own.jsonl", json.dumps({"prompt": "x" * 1_000_001}), "row 1 .*a field has over 1,000,000"),
        ("own.jsonl", '{"prompt": "q", "x": ' + "[" * 40 + "]" * 40 + "}", "nested over 32"),
        ("own.csv", "question" + ",x" * 1000, "over 1,000 columns"),
        ("own.jsonl", "".join(f'{{"k{i}": 1}}' for i in range(1001)), "row 1001: there are over 1,000"),
        ("own.jsonl", "[" * 1_000_000, "nested over 32"),
        ("own.jsonl", '{"promt": "q"}', "Is 'promt' meant to be 'prompt'"),
        ("own.jsonl", '{"prompt": "q"}\n{"prompt": ', "line 2 is not JSON"),
        ("own.jsonl", '{"prompt": "q"}\n7', "row 2 .*not a JSON object"),
        ("own.jsonl", '{"prompt": "q", "prompt": "r"}', "'prompt' twice"),
        ("own.jsonl", '{"prompt": "q"}\n{"topic": "A"}', "row 2 .*the prompt is empty"),
        ("own.jsonl", '{"prompt": "q"}\n{"prompt": [{"role": "user", "content": "q"}]}', "row 2 .*all strings"),
        ("own.jsonl", '{"prompt": "q", "answer": NaN}', "the answer is empty"),
        ("own.parquet", "not Parquet", "Cannot read"),
        ("own.xlsx", "PK", "as an Excel workbook"),
        ("own.xls", "old", "Save it as CSV"),
        ("own.arrow", "not Arrow", "Cannot read"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_broken_or_ambiguous_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read(content, name)
    assert name in str(error.value)


class TestTotals:
    QUIZ = "question,answer\nOne and one?,2\nOne and two?,3\nTwo and two?,4\n"

    @pytest.mark.parametrize(
        "rows", ["average,7\ntotal,5", "sum,8", "total,9\nLast?,1", "Nonagon sides,9", "Total sides,9"]
    )
    def test_a_word_alone_or_a_sum_alone_drops_no_row(self, read, rows):
        assert read(self.QUIZ + rows)[3:] == [tuple(row.split(",")) for row in rows.split("\n")]

    def test_a_row_with_no_answer_is_named(self, read):
        with pytest.raises(ValueError, match=r"line 5.*the answer is empty"):
            read(self.QUIZ + "Total,")

    def test_a_total_under_one_column_needs_its_word_and_its_sum(self, read):
        def with_last_row(label, total):
            return read(as_csv([[*HEADER, "points"], *([*row, "8"] for row in ROWS), [label, "", "", "", "", total]]))

        assert with_last_row("Summe", "16") == EXPECTED
        for label, total in [("Summe", "17"), ("Bonus", "16")]:
            with pytest.raises(ValueError, match="line 5"):
                with_last_row(label, total)


class TestChats:
    @pytest.mark.parametrize("role", ["User", " user ", "USER"])
    def test_a_role_is_normalised(self, tmp_path, role):
        file = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": [{"role": role, "content": "Why?"}]}])
        assert load_task(file)[0]["prompt"] == [{"role": "user", "content": "Why?"}]

    @pytest.mark.parametrize(
        ("chat", "message"),
        [
            ([{"role": "usr", "content": "Why?"}], "Unknown role 'usr'. Did you mean 'user'"),
            ([{"role": None, "content": "Why?"}], "Unknown role"),
            ([{"role": "system", "content": "Be brief."}, {"role": "user", "content": " "}], "the prompt is empty"),
            ([{"role": "user", "content": None}], "the prompt is empty"),
            ([{"role": "user", "content": [{"type": "text", "text": ""}]}], "the prompt is empty"),
        ],
    )
    def test_a_chat_that_would_lose_its_question_is_refused(self, read, chat, message):
        with pytest.raises(ValueError, match=f"row 1.*{message}"):
            read([{"prompt": chat}])


class TestNumbers:
    def test_a_point_between_thousands_goes_with_a_decimal_comma(self, read):
        golds = {"3.000": "3000", "-1.234.567": "-1234567", "1.234,5": "1234.5", "0.125": "0.125", "2.5": "2.5"}
        text = "question;answer\n" + "".join(f"Why?;{gold}\n" for gold in golds)
        assert [gold for _, gold in read(text, decimal=",")] == list(golds.values())
        assert read([{"question": "Why?", "answer": 3.125}], decimal=",") == [("Why?", "3.125")]

    def test_a_workbooks_text_is_read_as_a_csv_files_and_its_numbers_stay(self, read):
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in (["question", "answer"], ["Why?", "0,5"], ["How?", 3.125], ["Who?", "3.125"]):
            book.active.append(row)
        book.save(file)
        with pytest.raises(ValueError, match="may have a decimal comma"):
            read(file.getvalue(), "own.xlsx")
        assert [gold for _, gold in read(file.getvalue(), "own.xlsx", decimal=",")] == ["0.5", "3.125", "3125"]

    @pytest.mark.parametrize("gold", ["Infinity", "-Infinity", "1e999", "[1, Infinity]"])
    def test_an_infinite_gold_is_refused(self, read, gold):
        with pytest.raises(ValueError, match=r"row 1.*not a finite number"):
            read(f'{{"question": "Why?", "answer": {gold}}}', "own.jsonl")
