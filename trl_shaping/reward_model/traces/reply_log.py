"""A model's replies on disk: JSON Lines, with a header and then one reply a line. A later line replaces an earlier."""

import json
import os
import threading
from pathlib import Path
from typing import Any

from ..._names import InputError
from ..._versions import require_readable
from .replies import Reply, Request

FORMAT_VERSION = 1


class ReplyLog:
    """Thread-safe. `settings` are those that the replies depend on, and a log made with others is refused."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self._path = path
        self._header = json.loads(json.dumps({"format_version": FORMAT_VERSION, "settings": settings}))
        self._replies: dict[str, Reply] = {}
        self._lock = threading.Lock()
        self._whole_bytes = 0
        if path.exists():
            self._read()

    def get(self, request: Request) -> Reply | None:
        return self._replies.get(request.key)

    def save(self, request: Request, reply: Reply) -> None:
        record = {"key": request.key, "question": request.question, **reply._asdict()}
        with self._lock:
            # The header waits for a reply, so that settings which got none can be corrected.
            records = [record] if self._whole_bytes else [self._header, record]
            lines = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in records).encode()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.truncate(self._whole_bytes)  # drops a line that a kill or a full disk cut short
                file.write(lines)
                file.flush()
                os.fsync(file.fileno())
            self._whole_bytes += len(lines)
            self._replies[request.key] = reply

    def _read(self) -> None:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n") and not _is_json(line):
                    return
                try:
                    self._take(line)
                except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
                    raise InputError(
                        f"'{self._path}', line {number} is damaged. Mend it, or delete it to ask for that reply again."
                    ) from error
                self._whole_bytes += len(line)
                if not line.endswith(b"\n"):  # as an editor may leave it
                    with self._path.open("ab") as end:
                        self._whole_bytes += end.write(b"\n")
                    return

    def _take(self, line: bytes) -> None:
        if self._whole_bytes == 0:
            self._check_header(json.loads(line))
        elif line.strip():
            record = json.loads(line)
            self._replies[record["key"]] = Reply(*(record[field] for field in Reply._fields))

    def _check_header(self, header: dict[str, Any]) -> None:
        require_readable(self._path, header["format_version"], FORMAT_VERSION)
        saved, wanted = header["settings"], self._header["settings"]
        changed = sorted(name for name in {*saved, *wanted} if saved.get(name) != wanted.get(name))
        if changed:
            raise InputError(
                f"The replies in '{self._path}' were made with another {' and '.join(changed)}. Restore the setting "
                "from the file's first line, or move the file away to ask again."
            )


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
