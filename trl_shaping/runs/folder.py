"""Where things are in a run's folder. This imports no torch, so that a run can be read at once."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

RUN_FILE = "run.json"
STATE_FILE = "trainer_state.json"
REPLACED_MARK = "replaced_by_a_later_run"


def checkpoints(run: Path) -> dict[int, Path]:
    """The run's checkpoints by their step."""
    by_step = {}
    for path in run.glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-(\d+)", path.name)
        if match and path.is_dir():
            by_step[int(match[1])] = path
    return by_step


def is_replaced(folder: Path) -> bool:
    """Whether the folder holds the work of an earlier run, which a later one is overwriting."""
    return (folder / REPLACED_MARK).exists()


def read_record(file: Path) -> dict[str, Any]:
    """The mapping in a JSON file. It is empty if the file is missing or is being written."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}
