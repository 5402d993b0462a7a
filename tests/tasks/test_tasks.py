import re
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest

from tests.files import write_jsonl
from trl_shaping.cli import main
from trl_shaping.experiments.finetuning import with_targets
from trl_shaping.rewards import math_correctness_reward, set_correctness_reward, think_answer_format_reward
from trl_shaping.tasks import load_task, mctaco
from trl_shaping.tasks.catalogue import TASKS
from trl_shaping.tasks.prompts import CHOICE_INSTRUCTION


def texts(rows):
    return [prompt[0]["content"] for prompt in rows["prompt"]]


def options(prompt):
    return dict(re.findall(r"^([A-E])\. (.*)$", prompt, re.MULTILINE))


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
            monkeypatch.setattr(mctaco, "URL", f"http://127.0.0.1:{server.server_port}")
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
        monkeypatch.setitem(TASKS, "gsm8k", replace(TASKS["gsm8k"], hub=(str(tmp_path / "gsm8k"), "main", None)))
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


class TestPublishedSets:
    @pytest.mark.parametrize(
        ("task", "split", "count"),
        [("mmlu_multi", "train", 2000), ("mmlu_multi", "test", 1000), ("arc_challenge", None, 1172)],
    )
    def test_real_choice_sets(self, data, task, split, count):
        rows = load_task(task, split, data)
        assert len(rows) == count
        assert all(
            set(gold.split(", ")) <= set(options(text)) for text, gold in zip(texts(rows), rows["answer"], strict=True)
        )
        assert_targets_earn_full_reward(rows, set_correctness_reward)

    def test_real_mmlu_multi_splits_are_disjoint_and_seeded(self, data):
        train, test = (set(texts(load_task("mmlu_multi", split, data))) for split in ("train", "test"))
        assert not train & test
        assert {len(options(text)) for text in train | test} == {4}
        assert test != set(texts(load_task("mmlu_multi", "test", data, seed=1)))

    def test_real_mmlu_pro(self, data):
        rows = load_task("mmlu_pro", "test", data / "eval")
        assert (len(rows), set(rows["answer"])) == (12_032, set("ABCDEFGHIJ"))

    @pytest.mark.parametrize("copy", ["eval", "eval/luffy_valid.all.parquet"])
    @pytest.mark.parametrize(
        ("task", "count"),
        [("aime24", 30), ("aime25", 30), ("amc", 83), ("math500", 500), ("minerva", 272), ("olympiadbench", 675)],
    )
    def test_real_maths_sets_accept_their_own_golds(self, data, copy, task, count):
        rows = load_task(task, "test", data / copy)[:]
        boxed = [f"So it is $\\boxed{{{gold}}}$." for gold in rows["answer"]]
        assert len(boxed) == count
        assert sum(math_correctness_reward(rows["prompt"], boxed, answer=rows["answer"])) >= 0.995 * count

    @pytest.mark.parametrize(
        ("task", "row", "gold"),
        [
            ("aime24", {"problem": "Q?", "solution": "So 25.", "answer": "025"}, "025"),
            ("aime25", {"problem": "Q?", "answer": 70}, "70"),
            ("amc", {"problem": "Q?", "answer": 142.0}, "142"),
            ("math500", {"problem": "Q?", "solution": "\\boxed{1}", "answer": "\\$5"}, "\\$5"),
            ("minerva", {"question": "Q?", "answer": "4.5e33"}, "4.5e33"),
            ("olympiadbench", {"question": "Q?", "solution": ["So"], "final_answer": ["$1$,$2$"]}, "1,2"),
            (
                "arc_challenge",
                {"question": "Q?", "choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"},
                "B",
            ),
            ("mmlu_pro", {"question": "Q?", "options": ["x", "None"], "answer": "B", "answer_index": 0}, "B"),
            ("dapo_math", {"prompt": "Q?", "solution": "3"}, "3"),
        ],
    )
    def test_the_hubs_layouts(self, tmp_path, monkeypatch, caplog, task, row, gold):
        _, config, split = TASKS[task].hub
        datasets.Dataset.from_list([row]).to_parquet(tmp_path / "rows.parquet")
        files = f"- config_name: {config or 'default'}\n  data_files:\n  - {{split: {split}, path: rows.parquet}}"
        (tmp_path / "README.md").write_text(f"---\nconfigs:\n{files}\n---\n")
        monkeypatch.setitem(TASKS, task, replace(TASKS[task], hub=(str(tmp_path), config, split)))
        rows = load_task(task)
        assert (rows["answer"][:], texts(rows)[0][:3]) == ([gold], "Q?\n")
        assert "has 1 rows here" in caplog.text

    def test_another_tasks_file_is_not_taken_from_a_folder(self, tmp_path):
        write_jsonl(tmp_path / "gsm8k_test.jsonl", [{"question": "Q?", "answer": "#### 1"}])
        with pytest.raises(ValueError, match="holds no file of math500"):
            load_task("math500", path=tmp_path)


class TestPrompts:
    @pytest.mark.parametrize(
        ("style", "prompt"),
        [
            ({"template": "Q: {question}\nA:", "chat": False}, "Q: Which?\nA. x\nB. y\nA:"),
            ({"template": "{options}\n{question} \\boxed{}", "chat": False}, "A. x\nB. y\nWhich? \\boxed{}"),
            (
                {"chat": False, "system_prompt": "Hi."},
                f"Hi.\n\nUser: Which?\nA. x\nB. y\n\n{CHOICE_INSTRUCTION}\nAssistant:",
            ),
            (
                {"template": "{question}", "system_prompt": "Hi."},
                [{"role": "system", "content": "Hi."}, {"role": "user", "content": "Which?\nA. x\nB. y"}],
            ),
        ],
    )
    def test_styles(self, tmp_path, style, prompt):
        file = write_jsonl(tmp_path / "own.jsonl", [{"question": "Which?", "options": ["x", "y"], "answer": "A"}])
        assert load_task(file, **style)[0]["prompt"] == prompt

    def test_a_ready_prompt_changes_only_when_asked(self, tmp_path):
        chat = [{"role": "user", "content": "q"}]
        as_text, as_chat = (write_jsonl(tmp_path / f"{i}.jsonl", [{"prompt": p}]) for i, p in enumerate(["q", chat]))
        assert load_task(as_text)[0]["prompt"] == load_task(as_text, chat=False)[0]["prompt"] == "q"
        assert load_task(as_text, chat=True)[0]["prompt"] == load_task(as_chat)[0]["prompt"] == chat
        assert load_task(as_chat, chat=False)[0]["prompt"] == "User: q\nAssistant:"

    def test_a_misspelt_field_is_named(self):
        with pytest.raises(ValueError, match="Did you mean 'question'"):
            load_task("number_sets", template="{qestion}")


def test_the_data_command_shows_counts_and_prompts(capsys):
    main(["data", "number_sets", "--show", "2", "--options", "{system_prompt: Hi.}"])
    shown = capsys.readouterr().out
    assert "train: 8,000 rows, 8,000 distinct prompts" in shown
    assert "test: 500 rows" in shown
    assert (shown.count("[system] Hi.\n[user] Which numbers"), shown.count("[answer] ")) == (2, 2)
