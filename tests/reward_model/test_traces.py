import json
import logging
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import yaml
from datasets import Dataset
from filelock import FileLock

from tests import tiny
from tests.files import read_jsonl, write_jsonl
from tests.mock_teacher import MockTeacher, completion
from tests.processes import ROOT, error_of
from trl_shaping.cli import main
from trl_shaping.reward_model import similarity_targets
from trl_shaping.reward_model.targets import read_targets
from trl_shaping.reward_model.traces.providers import build_provider
from trl_shaping.sampling import engines
from trl_shaping.sampling.replies import Reply

pytestmark = pytest.mark.slow

COUNT = 12
KEY = "sk-test-0123456789abcdef"
SOON = {"retry-after-ms": "1"}


@pytest.fixture
def server():
    with MockTeacher() as server:
        yield server
        server.shutdown()


@pytest.fixture
def command(server, embedder, tmp_path):
    """Two weak traces a question from a file, and as teachers the mock server and a file."""
    rows = [{"prompt": f"q{i}?", "answer": ["A", "C"], "weak": [f"one {i}", f"two {i}"]} for i in range(COUNT)]
    data = str(write_jsonl(tmp_path / "data.jsonl", [row | {"trace": f"filed {i}"} for i, row in enumerate(rows)]))

    def write(endpoint=None, **overrides):
        config = {
            "dataset_name": data,
            "output_dir": str(tmp_path / "out"),
            "weak_traces": {"file": data, "column": "weak"},
            "teachers": [{"base_url": server.url, "model": "mock"} | (endpoint or {}), {"file": data}],
            "embedding_model": embedder,
        }
        (tmp_path / "traces.yaml").write_text(yaml.safe_dump(config | overrides))
        return ["traces", "--config", str(tmp_path / "traces.yaml")]

    return write


def masked(tmp_path):
    """The questions that have no score from the first teacher."""
    rows = read_targets(tmp_path / "out/targets.parquet")
    assert len(rows) == 2 * COUNT
    return {int(row["question"][1:-1]) for row in rows if row["scores"][0] is None}


def problems(tmp_path):
    report = json.loads((tmp_path / "out/report.json").read_text())
    return {int(row["question"][1:-1]): row["outcome"] for row in report["problems"]}


class TestTargets:
    def test_worked_cosines_with_each_text_embedded_once(self):
        vectors, seen = {"w": [3, 4], "v": [0, 2], "x": [1, 0], "y": [0, -5]}, []
        rows = similarity_targets(
            {"p": ["w", "v", "w", " "], "q": ["w"], "unanswered": ["v"]},
            {"first": {"p": "x", "q": "x"}, "second": {"p": "y", "q": ""}},
            lambda texts: seen.extend(texts) or [vectors[text] for text in texts],
        )
        assert list(zip(rows["question"], rows["reasoning"], strict=True)) == [("p", "w"), ("p", "v"), ("q", "w")]
        assert rows["scores"][:] == [pytest.approx([0.6, -0.8]), [0, -1], [pytest.approx(0.6), None]]
        assert (sorted(seen), rows[0]["teachers"]) == (["v", "w", "x", "y"], ["first", "second"])

    def test_the_end_of_a_long_trace_counts(self, embedder):
        start = "abc " * tiny.EMBEDDER_WINDOW
        rows = similarity_targets({"q": [start + "abc " * 30, start + "X?Z " * 30]}, {"t": {"q": start}}, embedder)
        assert rows[0]["scores"][0] > rows[1]["scores"][0] + 1e-3

    def test_the_saved_file_holds_the_cosines_of_the_traces(self, command, embedder, tmp_path):
        main(command())
        rows = Dataset.from_parquet(str(tmp_path / "out/targets.parquet"))
        weak, *strong = tiny.load_embedder(embedder).encode(["two 3", "strong 3", "filed 3"], convert_to_tensor=True)
        cosines = [torch.cosine_similarity(weak, vector, dim=0).item() for vector in strong]
        expected = {"question": "q3?", "reasoning": "two 3", "teachers": ["mock", "data"]}
        assert rows[7] == expected | {"scores": pytest.approx(cosines, abs=1e-5)}


class TestEndpoints:
    def test_what_is_sent(self, command, server):
        main(command({"request": {"temperature": 0.3}}))
        body = next(call.body for call in server.calls if call.question == 2)
        assert (body["model"], body["temperature"]) == ("mock", 0.3)
        assert body["messages"][0]["content"].endswith("\n\nq2?\n\nAnswer key: A, C")

    def test_the_prompt_can_be_replaced(self, command, server):
        main(command(teacher_prompt=r"{question} Use \boxed{} and \text{words}.", max_questions=1))
        [call] = server.calls
        assert call.body["messages"][0]["content"] == rf"q{call.question}? Use \boxed{{}} and \text{{words}}."

    def test_calls_overlap_up_to_the_limit(self, command, server):
        together = threading.Barrier(3, timeout=30)
        server.script = lambda *_: (len(server.calls) > 1 and together.wait(), time.sleep(0.05), None)[-1]
        main(command({"max_concurrency": 3, "max_retries": 0}, max_questions=10))
        assert (server.most_at_once, len(server.calls), together.broken) == (3, 10, False)

    def test_no_teacher_is_paid_for_the_rest_until_each_has_answered_once(self, command, server, tmp_path, capsys):
        gone = (404, '{"error": {"message": "The model `old` does not exist"}}')
        server.script = lambda *_: gone if server.calls[-1].body["model"] == "old" else None
        teachers = [{"base_url": server.url, "model": name} for name in ("new", "old")]
        error = error_of(command(teachers=teachers), capsys)
        assert "old did not answer a trial call" in error
        assert "The model `old` does not exist" in error
        assert [call.body["model"] for call in server.calls] == ["new", "old", "old", "old"]
        assert len(read_jsonl(tmp_path / "out/replies/new.jsonl")) == 1 + 1

    def test_the_model_that_answered_is_stored(self, command, server, tmp_path, capsys):
        body = json.loads(completion("<think>so</think>")[1])
        server.script = lambda question, _: (200, json.dumps(body | {"model": "other" if question else "mock-1"}))
        main(command())
        assert "mock is answered by mock-1" in capsys.readouterr().out
        assert read_jsonl(tmp_path / "out/replies/mock.jsonl")[1]["model"] == "mock-1"
        report = json.loads((tmp_path / "out/report.json").read_text())
        assert report["answered_by"]["mock"] == {"mock-1": 1, "other": COUNT - 1}

    @pytest.mark.parametrize("is_in_choice", [False, True])
    def test_an_error_inside_an_http_200_is_an_error(self, command, server, tmp_path, is_in_choice):
        def hidden(code):
            error = {"error": {"code": code, "message": f"upstream says {code}"}}
            choice = {"message": {"content": "<think>half"}, "finish_reason": "error"} | error
            return 200, json.dumps({"choices": [choice]} if is_in_choice else error), SOON

        faults = {(1, 0): hidden(429), (2, 0): hidden(400), (3, 0): hidden("overloaded"), (3, 1): hidden("overloaded")}
        server.script = lambda *call: faults.get(call)
        main(command({"max_retries": 1}))
        assert [server.asked()[question] for question in (1, 2, 3)] == [2, 1, 2]
        assert problems(tmp_path) == {2: "no reply", 3: "no reply"}
        assert "upstream says 400" in (tmp_path / "out/report.json").read_text()
        assert "half" not in (tmp_path / "out/replies/mock.jsonl").read_text()

    def test_a_failure_that_was_saved_as_a_reply_is_asked_again(self, command, server, tmp_path):
        main(command(max_questions=2))
        log = tmp_path / "out/replies/mock.jsonl"
        log.write_text(log.read_text().replace('"stop"', '"error"', 1))
        main(command(max_questions=2))
        assert (len(server.calls), problems(tmp_path)) == (3, {})

    def test_rate_limits_server_errors_and_time_outs_are_waited_out(self, command, server, tmp_path):
        faults = {0: (429, "{}", {"Retry-After": "1"}), 1: (500, "oops"), 2: (503, "<html>", SOON)}

        def script(question, attempt):
            if (question, attempt) == (3, 0):
                time.sleep(4)
            return faults.get(question) if attempt < 2 else None

        server.script = script
        main(command({"timeout": 2}))
        assert (masked(tmp_path), [server.asked()[question] for question in range(4)]) == (set(), [3, 3, 3, 2])
        first, second, _ = (call.time for call in server.calls if call.question == 0)
        assert second - first >= 1

    def test_a_request_with_no_reply_is_masked_and_asked_again_next_time(self, command, server, tmp_path, capsys):
        faults = [(200, "<html>"), (200, '{"choices": []}'), (200, '{"choices": [{}]}'), (200, "[]"), completion(7)]
        faults += [(429, "{}", SOON), (400, '{"error": {"message": "too long"}}')]
        server.script = lambda question, _: faults[question - 1] if 1 <= question <= len(faults) else None
        main(command({"max_retries": 1}))
        failed = range(1, 8)
        assert problems(tmp_path) == dict.fromkeys(masked(tmp_path), "no reply") == dict.fromkeys(failed, "no reply")
        assert "7 request(s) got no reply" in capsys.readouterr().out
        server.script, server.calls = lambda *_: None, []
        main(command())
        assert (masked(tmp_path), server.asked()) == (set(), dict.fromkeys(failed, 1))

    def test_an_unusable_reply_is_reported_and_paid_for_once(self, command, server, tmp_path):
        replies = [
            (completion(None), "empty"),
            (completion("<think> </think><answer>A</answer>"), "empty"),
            (completion(None, refusal="No."), "refused"),
            (completion("so", "content_filter"), "refused"),
            (completion("I’m sorry, but I can’t help with that."), "refused"),
            (completion("", "length", reasoning_content="half"), "cut off"),
            (completion("<think>half"), "cut off"),
        ]
        server.script = lambda question, attempt: replies[question][0] if question < 7 and attempt == 0 else None
        for _ in range(2):
            main(command())
        assert problems(tmp_path) == {question: outcome for question, (_, outcome) in enumerate(replies)}
        assert (masked(tmp_path), len(server.calls)) == (set(range(7)), COUNT)
        main([*command({"request": {"max_tokens": 9999}}), "--retry_unusable"])
        assert (masked(tmp_path), len(server.calls)) == (set(), COUNT + 7)

    @pytest.mark.parametrize(
        "reply",
        [
            completion("A", reasoning_content="one 0"),
            completion("<think>one 0</think>A", reasoning="The answer key says A."),
            completion([{"type": "text", "text": "one 0 <answer>A</answer>"}], None),
        ],
    )
    def test_where_the_reasoning_is_found(self, command, server, tmp_path, reply):
        server.script = lambda *_: reply
        main(command())
        first, second = read_targets(tmp_path / "out/targets.parquet")["scores"][:2]
        assert first[0] == pytest.approx(1, abs=1e-6) != second[0]

    def test_a_server_that_keeps_failing_is_left_alone(self, command, server, tmp_path, capsys):
        server.script = lambda question, _: (401, '{"error": "expired"}') if question > 1 else None
        error = error_of(command({"max_concurrency": 1, "max_failures": 3}), capsys)
        assert "Gave up on mock, which keeps failing. HTTP 401: expired" in error
        assert (len(server.calls), len(read_jsonl(tmp_path / "out/replies/mock.jsonl"))) == (5, 1 + 2)
        assert not (tmp_path / "out/targets.parquet").exists()

    def test_settings_that_got_no_reply_can_be_corrected(self, command, server, tmp_path, capsys):
        server.script = lambda *_: (
            (400, '{"error": "no such temperature"}') if "temperature" in server.calls[-1].body else None
        )
        assert "for the rest. HTTP 400: no such temp" in error_of(command({"request": {"temperature": 9}}), capsys)
        main(command())
        assert masked(tmp_path) == set()

    def test_teachers_are_not_asked_about_a_question_with_no_weak_trace(self, command, server, tmp_path):
        weak = [{"question": "q1?", "text": "so"}, {"question": "q2?", "text": "so", "finish_reason": "length"}]
        main(command(weak_traces={"file": str(write_jsonl(tmp_path / "weak.jsonl", weak))}))
        assert (server.asked(), problems(tmp_path)[2]) == ({1: 1}, "cut off")


class TestKeys:
    def test_a_key_reaches_the_server_and_no_file_or_log(self, command, server, tmp_path, monkeypatch, capsys, caplog):
        monkeypatch.setenv("TEACHER_KEY", KEY + "\n")
        caplog.set_level(logging.INFO)
        echoes = [(401, json.dumps({"error": f"Bad key {KEY}"})), (200, KEY), completion(f"Your key is {KEY}")]
        server.script = lambda question, _: echoes[question] if question < 3 else None
        main(command({"api_key_env": "TEACHER_KEY"}))
        assert {call.key for call in server.calls} == {f"Bearer {KEY}"}
        files = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
        assert b"Bad key [key]" in files
        assert KEY not in "".join([*capsys.readouterr(), caplog.text, files.decode(errors="ignore")])

    def test_the_openai_key_is_not_sent_to_other_servers(self, command, server, monkeypatch):
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        main(command())
        assert {call.key for call in server.calls} == {"Bearer none"}

    @pytest.mark.parametrize("setting", ["api_key", "api_key_env", "key"])
    def test_a_key_in_the_config_is_refused_and_not_shown(self, command, capsys, setting):
        assert KEY not in error_of(command({setting: KEY}), capsys)


class TestResuming:
    @pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
    def test_nothing_is_lost_or_repeated(self, command, server, tmp_path, stop):
        stuck, released = threading.Barrier(3, timeout=120), threading.Event()

        def script(question, attempt):
            if question in (5, 6) and attempt == 0:  # both workers end up here, having saved the first five
                stuck.wait()
                released.wait(60)

        server.script = script
        arguments = command({"max_concurrency": 2})
        # A test run in the background inherits an ignored SIGINT.
        start = "import signal; signal.signal(2, signal.default_int_handler); from trl_shaping.cli import main; main()"
        with subprocess.Popen([sys.executable, "-c", start, *arguments], stderr=subprocess.PIPE, text=True) as process:
            stuck.wait()
            process.send_signal(stop)
            next((line for line in process.stderr if "Stopping once" in line), None)
            released.set()
            process.communicate()
        log = tmp_path / "out/replies/mock.jsonl"
        saved = {int(row["question"][1:-1]) for row in read_jsonl(log)[1:]}
        assert saved == set(range(5 if stop == signal.SIGKILL else 7))
        with log.open("a") as file:
            file.write('{"key": "a line that a kill cut sh')

        server.script, server.calls = lambda *_: None, []
        main(arguments)
        assert server.asked() == dict.fromkeys(set(range(COUNT)) - saved, 1)
        assert sorted(row["question"] for row in read_jsonl(log)[1:]) == sorted(f"q{i}?" for i in range(COUNT))
        main([*arguments, "--output_dir", str(tmp_path / "whole")])
        assert read_targets(tmp_path / "out/targets.parquet")[:] == read_targets(tmp_path / "whole/targets.parquet")[:]

    def test_more_questions_cost_only_the_new_ones(self, command, server):
        for count in (3, 7):
            main(command(max_questions=count))
        assert list(server.asked().values()) == [1] * 7

    def test_replies_made_with_other_settings_are_not_mixed_in(self, command, server, capsys):
        main(command({"name": "t"}, max_questions=2))
        assert "another model." in error_of(command({"name": "t", "model": "other"}), capsys)
        assert "another teacher_prompt." in error_of(command({"name": "t"}, teacher_prompt="So: {question}"), capsys)
        assert len(server.calls) == 2

    @pytest.mark.parametrize(
        ("old", "new", "message"),
        [('"text"', "text", "line 2 is damaged"), ('"format_version": 1', '"format_version": 2', "Upgrade")],
    )
    def test_a_log_that_cannot_be_read_is_left_as_it_is(self, command, tmp_path, capsys, old, new, message):
        main(command(max_questions=2))
        log = tmp_path / "out/replies/mock.jsonl"
        log.write_text(edited := log.read_text().replace(old, new))
        assert message in error_of(command(), capsys)
        assert log.read_text() == edited

    def test_a_last_line_with_no_line_end_is_kept(self, command, server, tmp_path):
        main(command(max_questions=2))
        log = tmp_path / "out/replies/mock.jsonl"
        log.write_text(log.read_text().rstrip())
        main(command())
        assert (len(server.calls), len(read_jsonl(log))) == (COUNT, 1 + COUNT)

    def test_two_runs_do_not_share_a_folder(self, command, tmp_path):
        with FileLock(tmp_path / "out/.lock"):
            done = subprocess.run([sys.executable, "-m", "trl_shaping", *command()], capture_output=True, text=True)
        assert "Another run is writing" in done.stderr


class TestLocalModels:
    def test_as_the_policy_and_as_a_teacher(self, command, model, tmp_path, monkeypatch):
        local = {"model_name_or_path": model, "max_new_tokens": 20, "batch_size": 5}
        for count in (2, 3):
            main(command(weak_traces=local, traces_per_question=count, teachers=[local | {"name": "t"}]))
        weak = read_jsonl(tmp_path / "out/replies/weak.jsonl")[1:]
        assert len({row["key"] for row in weak}) == len(weak) == 3 * COUNT
        assert {row["finish_reason"] for row in weak} == {"stop", "length"}
        assert len({row["text"] for row in weak}) > 2.5 * COUNT
        finished = {Reply(row["text"]).trace for row in weak if row["finish_reason"] == "stop"}
        assert set(read_targets(tmp_path / "out/targets.parquet")["reasoning"]) <= finished
        monkeypatch.setattr(
            engines.TransformersEngine, "__init__", lambda *args, **kwargs: pytest.fail("a model was loaded")
        )
        main(command(weak_traces=local, traces_per_question=3, teachers=[local | {"name": "t"}]))


@pytest.mark.parametrize(
    ("endpoint", "overrides", "message"),
    [
        ({"max_concurency": 2}, {}, "Did you mean 'max_concurrency'?"),
        ({"max_concurrency": 0}, {}, "max_concurrency must be a whole number above 0"),
        ({"api_key_env": "NO_SUCH_KEY"}, {}, "NO_SUCH_KEY is not set"),
        ({"request": {"stream": True}}, {}, "without model, messages, stream"),
        ({"name": "Data"}, {}, "its own name"),
        ({"file": "x.jsonl"}, {}, "one of base_url, model_name_or_path and file"),
        ({}, {"teachers": []}, "teachers is not set"),
        ({}, {"teacher_prompt": "So {question} {answr}"}, "Did you mean 'answer'?"),
        ({}, {"teacher_prompt": "Think."}, "must contain {question}"),
        ({}, {"embedding_model": "/no/such/model"}, "Cannot load the embedding model"),
        ({}, {"weak_traces": {"model_name_or_path": "/no/such/model"}}, "Cannot load the model"),
        ({}, {"weak_traces": {"file": "missing.jsonl"}}, "There is no file"),
        ({}, {"dataset_name": "number_sets"}, "is among the data set's"),
    ],
)
def test_a_mistake_stops_the_run_before_any_call(command, server, capsys, endpoint, overrides, message):
    assert message in error_of(command(endpoint, **overrides), capsys)
    assert server.calls == []


def test_the_papers_config_has_four_endpoints_with_keys_from_the_environment():
    entries = yaml.safe_load((ROOT / "configs/process_reward/2_traces.yaml").read_text())["teachers"]
    assert [build_provider("teacher", entry)[1].api_key_env[-8:] for entry in entries] == ["_API_KEY"] * 4
