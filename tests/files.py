import json
from pathlib import Path

import pytest


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def write_jsonl(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def cases(name):
    return [pytest.param(case, id=case["id"]) for case in read_jsonl(Path(__file__).parent / "cases" / name)]
