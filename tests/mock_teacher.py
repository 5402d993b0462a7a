"""An OpenAI-compatible server on loopback, whose replies a test scripts."""

import contextlib
import json
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Call(NamedTuple):
    question: int
    body: dict
    key: str
    time: float


def completion(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return 200, json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


def good(question):
    return completion(f"<think>strong {question}</think><answer>A</answer>")


class MockTeacher(ThreadingHTTPServer):
    """`script(question, attempt)` gives (status, body) or (status, body, headers), or None for a good reply.

    A body may be an iterator, whose pieces are sent as they come.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = lambda question, attempt: None
        self.calls = []
        self.under_way = self.most_at_once = 0
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def asked(self):
        return Counter(call.question for call in self.calls)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = int(re.search(r"q(\d+)\?", body["messages"][-1]["content"])[1])
        with server.lock:
            attempt = server.asked()[question]
            server.calls.append(Call(question, body, self.headers["Authorization"], time.monotonic()))
            server.under_way += 1
            server.most_at_once = max(server.most_at_once, server.under_way)
        status, text, *headers = server.script(question, attempt) or good(question)
        with server.lock:
            server.under_way -= 1
        with contextlib.suppress(OSError):  # the client timed out or was killed
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json"} | dict(*headers)).items():
                self.send_header(name, value)
            if isinstance(text, str):
                self.send_header("Content-Length", len(text.encode()))
            self.end_headers()
            for piece in [text] if isinstance(text, str) else text:
                self.wfile.write(piece.encode())

    def log_message(self, *args):
        pass
