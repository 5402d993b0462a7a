"""No part of a URL's secrets is stored or printed, and a server is sent only what the config names."""

import base64
import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import tiny
from tests.files import write_jsonl
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import diagnose, write_report
from trl_shaping.cli import main
from trl_shaping.experiments import train
from trl_shaping.rewards import JudgeReward
from trl_shaping.sampling.vllm_server import VLLMServerEngine

CANARY = "CANARY0123456789"
URLS = [f"http://{CANARY}@HOST/v1", f"http://me:{CANARY}@HOST/v1", f"http://HOST/v1?subscription-key={CANARY}&v=1"]


@pytest.fixture
def server():
    """It answers with its `status`, and in an error it echoes the request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append((self.path, self.headers))
            reply = {"choices": [{"message": {"content": '{"scores": {"1": 1}}'}, "finish_reason": "stop"}]}
            echo = {"error": f"no route {self.path} for {self.headers['Authorization']}"}
            self.send_response(200 if self.path.endswith("health") else server.status)
            self.end_headers()
            self.wfile.write(json.dumps(reply if server.status == 200 else echo).encode())

        do_GET = do_POST

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.host = [], 200, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def judge(url, **settings):
    return JudgeReward("m", url, **settings)(prompts=["q"], completions=["a"])


def assert_hidden(error):
    printed = "".join(traceback.format_exception(error.value))
    encoded = [base64.b64encode(text.encode()).decode() for text in (f"{CANARY}:", f"me:{CANARY}")]
    assert [secret for secret in (CANARY, *encoded) if secret in printed] == []


@pytest.mark.parametrize("url", URLS)
def test_no_file_of_a_run_holds_it(server, config_file, tmp_path, url):
    entry = {"name": "JudgeReward", "model": "m", "base_url": url.replace("HOST", server.host)}
    train(config_file(reward_funcs=[entry], max_steps=1))
    write_report(tmp_path / "out", tmp_path / "out/report.html")
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert [file.name for file in files if CANARY.encode() in file.read_bytes()] == []
    assert server.host in (tmp_path / "out/run.json").read_text()


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("client", ["judge", "sampler", "teacher"])
def test_no_error_holds_it(server, build, caplog, url, client):
    server.status, url = 404, url.replace("HOST", server.host)
    calls = {
        "judge": lambda: judge(url, max_failures=1),
        "sampler": lambda: VLLMServerEngine(url, "m", None),
        "teacher": lambda: build(ShapedGRPOTrainer, methods=[{"name": "distill", "teacher": url}]),
    }
    with pytest.raises(Exception, match="404") as error:
        calls[client]()
    assert_hidden(error)
    assert CANARY not in caplog.text


def test_the_server_gets_the_urls_user_part_and_query(server):
    assert judge(f"http://me:p%40ss@{server.host}/v1?api-version=1") == [1]
    ((path, headers),) = server.requests
    assert (path, headers["Authorization"]) == ("/v1/chat/completions?api-version=1", "Basic bWU6cEBzcw==")


def test_openais_variables_are_not_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {CANARY}\nX-Other: {CANARY}")
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, CANARY)
    monkeypatch.setenv("OPENAI_API_KEY", "the-named-key")
    for _ in range(2):  # the second finds the variables as they were
        judge(f"http://{server.host}/v1", api_key_env="OPENAI_API_KEY")
    judge(f"http://{server.host}/v1")
    server.status = 404
    with pytest.raises(ValueError, match="Cannot reach"):
        VLLMServerEngine(f"http://{server.host}", "m", None)
    keys = [headers["Authorization"] for _, headers in server.requests]
    assert keys == ["Bearer the-named-key"] * 2 + ["Bearer none"] * 2
    assert not any(CANARY in str(headers) for _, headers in server.requests)


def test_names_from_the_data_reach_no_terminal_as_escape_codes(build, tmp_path, capsys, caplog):
    name = "\x1b[2J\x9b0mgone"
    data = tiny.prompts(8).add_column("kind", ["plain", name] * 4)
    settings = {"source_column": "kind", "log_rollouts": True, "max_steps": 4}
    build(ShapedGRPOTrainer, ShapedGRPOConfig, settings=settings, train_dataset=data).train()
    print(diagnose(tmp_path))
    with pytest.raises(ValueError, match="gone") as error:
        build(
            ShapedGRPOTrainer,
            ShapedGRPOConfig,
            [{"name": tiny.token_reward, "sources": ["x"]}],
            settings,
            train_dataset=data,
        )
    print(error.value)
    (tmp_path / "own.csv").write_text(f"{name}\nquestion,answer,{name}\n{name}?,{name},{'a b c d e f ' * 9}")
    main(["data", str(tmp_path / "own.csv")])
    main(["data", str(write_jsonl(tmp_path / "own.jsonl", [{"prompt": "q", name: "long text here " * 20}]))])
    output = "".join(capsys.readouterr()) + "".join(caplog.messages)
    assert r"In the source \x1b[2J" in output
    assert not {"\x1b", "\x9b"} & set(output)
