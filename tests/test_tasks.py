import re
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest

from trl_shaping.cli.sft import with_targets
from trl_shaping.rewards import math_correctness_reward, set_correctness_reward, think_answer_format_reward
from trl_shaping.tasks import load_task, maths, mctaco

from .files import write_jsonl


def texts(rows):
    return [prompt[0]["content"] for prompt in rows["prompt"]]


def options(prompt):
    return dict(re.findall(r"^([A-D])\. (.*)$", prompt, re.MULTILINE))


def assert_targets_earn_full_reward(rows, correctness_reward):
    rows = with_targets(rows)[:]
    assert set(correctness_reward(rows["prompt"], rows["completion"], answer=rows["answer"])) == {1}
    assert set(think_answer_format_reward(rows["prompt"], rows["completion"])) == {1}


class TestNumberSets:
    def test_splits_are_disjoint_and_repeatable(self):
        train, test = texts(load_task("number_sets")), texts(load_task("number_sets", "test"))
        assert (len(set(train)), len(set(test)), len(set(train) & set(test))) == (8000, 500, 0)
        assert test == texts(load_task("number_sets", "test")) != texts(load_task("number_sets", "test", seed=1))

    def test_golds_and_traces_are_true(self):
        rows = load_task("number_sets", "test", chat=False)
        primes = [row for row in rows if "prime" in row["prompt"]]
        assert primes
        for row in primes:
            numbers = options(row["prompt"])
            true = [letter for letter, number in numbers.items() if int(number) in (2, 3, 5, 7, 11, 13, 17, 19)]
            assert row["answer"] == ", ".join(true)
            assert re.findall(r"(\d+) yes", row["reasoning"]) == [numbers[letter] for letter in true]
        assert_targets_earn_full_reward(rows, set_correctness_reward)


class TestMCTACO:
    @pytest.fixture
    def folder(self, tmp_path):
        for name, passages in zip(mctaco.FILES, (range(5), range(5, 10)), strict=True):
            lines = [
                f'"Passage {p}\tWhen?\t{"right" if i < 2 else "wrong"} {i}\t{"yes" if i < 2 else "no"}\tTime\n'
                for p in passages
                for i in range(13)
            ]
            (tmp_path / name).write_text("".join(lines))
        return tmp_path

    def test_fours_are_disjoint_and_their_golds_follow_the_options(self, folder):
        rows = datasets.concatenate_datasets([load_task("mctaco", split, folder) for split in ("train", "test")])
        assert len(rows) == 20  # two correct candidates a question allow two fours, not three
        used = Counter((text.split("\n")[0], option) for text in texts(rows) for option in options(text).values())
        assert set(used.values()) == {1}
        for text, gold in zip(texts(rows), rows["answer"], strict=True):
            assert text.startswith('"Passage')
            assert gold == ", ".join(letter for letter, option in options(text).items() if "right" in option) != ""

    def test_downloads_from_its_source(self, folder, monkeypatch, tmp_path_factory):
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            monkeypatch.setattr(mctaco, "SOURCE", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path_factory.mktemp("downloads"))
            try:
                assert load_task("mctaco")[:] == load_task("mctaco", path=folder)[:]
            finally:
                server.shutdown()

    def test_a_broken_line_is_named(self, folder):
        (folder / mctaco.FILES[0]).write_text("a\tb\tc\tyes\td\na\tb\tc\tmaybe\td\n")
        with pytest.raises(ValueError, match=r"dev_3783\.tsv', line 2"):
            load_task("mctaco", path=folder)

    @pytest.mark.parametrize(("split_by", "shared_passages"), [("passage", False), ("item", True)])
    def test_real_files(self, data, split_by, shared_passages):
        train, test = (
            load_task("mctaco", s, data / "multi_answer/mctaco", split_by=split_by) for s in ("train", "test")
        )
        assert (len(train), len(test)) == (1664, 378)
        passages = [{text.split("\n")[0] for text in texts(rows)} for rows in (train, test)]
        assert bool(passages[0] & passages[1]) == shared_passages
        positions = Counter("".join(train["answer"]))
        assert min(positions[letter] for letter in "ABCD") > 0.85 * max(positions[letter] for letter in "ABCD")
        assert_targets_earn_full_reward(test, set_correctness_reward)


class TestMaths:
    def test_dapo_drops_copies_and_conflicts(self, tmp_path, caplog):
        rows = [
            {"prompt": [{"role": "user", "content": problem}], "reward_model": {"ground_truth": gold}}
            for problem, gold in [("p", "1"), ("p", "1"), ("q", "2"), ("q", "3"), ("r", "025")]
        ]
        assert load_task("dapo_math", path=write_jsonl(tmp_path / "dapo.jsonl", rows))["answer"][:] == ["1", "025"]
        assert "left out 1 problems" in caplog.text

    def test_gsm8k_takes_its_split_from_a_folder_or_the_hub_layout(self, tmp_path, monkeypatch):
        write_jsonl(tmp_path / "gsm8k/train.jsonl", [{"question": "a", "answer": "So <<1+1=2>>2.\n#### 1,200"}])
        write_jsonl(tmp_path / "gsm8k/test.jsonl", [{"question": "b", "answer": "No.\n#### -3"}])
        train = load_task("gsm8k", path=tmp_path / "gsm8k")
        assert (train[0]["answer"], train[0]["reasoning"]) == ("1200", "So 2.")
        card = "configs:\n- config_name: main\n  data_files:\n  - {split: test, path: test.jsonl}"
        (tmp_path / "gsm8k/README.md").write_text(f"---\n{card}\n---\n")
        monkeypatch.setattr(maths, "GSM8K_HUB_ID", str(tmp_path / "gsm8k"))
        assert load_task("gsm8k", "test")["answer"][:] == load_task("gsm8k", "test", tmp_path)["answer"][:] == ["-3"]

    def test_real_dapo(self, data):
        rows = load_task("dapo_math", path=data / "train")
        assert (len(rows), len(set(texts(rows)))) == (17_391, 17_248)  # some differ only in outer white space
        assert all(re.fullmatch(r"-?\d+", gold) for gold in rows["answer"])
        assert not any("$Answer" in text or "Remember to put" in text for text in texts(rows))

    def test_real_gsm8k(self, data):
        rows = load_task("gsm8k", "test", data / "eval/gsm8k_test.jsonl")
        assert len(rows) == 1319
        assert all(re.fullmatch(r"-?\d+", gold) for gold in rows["answer"])
        assert_targets_earn_full_reward(rows, math_correctness_reward)


def test_a_file_in_trls_layout_keeps_its_values(tmp_path):
    golds = ["025", 17, ["A", "C"], "2020-01-01", "17", 0.1234567890123456, 10**23]
    rows = [{"prompt": f"q{i}", "answer": gold, "day": "2020-01-01"} for i, gold in enumerate(golds)]
    loaded = load_task(write_jsonl(tmp_path / "own.jsonl", rows))
    assert loaded["day"][:] == ["2020-01-01"] * len(rows)
    assert loaded["answer"][:] == ["025", "17", "A, C", "2020-01-01", "17", "0.1234567890123456", str(10**23)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "mc_taco"}, "Did you mean 'mctaco'"),
        ({"task": "mctaco", "split": "tset"}, "Did you mean 'test'"),
        ({"task": "mctaco", "splitby": "item"}, "Did you mean 'split_by'"),
        ({"task": "gsm8k", "path": "/no/such/file"}, "no file or folder"),
        ({"task": "dapo_math", "split": "test"}, "has no split 'test'"),
        ({"task": "missing.jsonl"}, "no file or folder"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        load_task(**arguments)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"promt": "q"}', "Is 'promt' meant to be 'prompt'"),
        ('{"prompt": "q"}\n{"prompt": ', "line 2 is not JSON"),
        ('{"prompt": "q"}\n{"answer": "A"}', "row 2: the prompt is empty"),
        ('{"prompt": "q"}\n{"prompt": [{"role": "user", "content": "q"}]}', "row 2: the prompt"),
        ("", "no rows"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "own.jsonl").write_text(content)
    with pytest.raises(ValueError, match=message):
        load_task(tmp_path / "own.jsonl")
