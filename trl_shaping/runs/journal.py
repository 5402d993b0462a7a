"""Records that are saved as they come: JSON Lines, with a header. A later line replaces one with the same `key`."""

import json
import os
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .._utils.errors import InputError
from .._utils.files import writing_in
from .._utils.secrets import changed_settings, without_secrets
from .versions import require_readable

FORMAT_VERSION = 1
_MORE = "more_in_batch"

Record = dict[str, Any]


class Journal:
    """A thread-safe store. `settings` are those that the records depend on, and a file made with others is refused.

    A record must have each of `fields`, except the `optional` ones, which are None where it lacks them.
    """

    def __init__(
        self, path: Path, settings: dict[str, Any], fields: Collection[str], optional: Collection[str] = ()
    ) -> None:
        self._defaults = dict.fromkeys(optional)
        self._path = path
        self._fields = fields
        self._header = json.loads(json.dumps({"format_version": FORMAT_VERSION, "settings": without_secrets(settings)}))
        self._records: dict[str, Record] = {}
        self._lock = threading.Lock()
        self._whole_bytes = 0
        if path.exists():
            self._read()

    def get(self, key: str) -> Record | None:
        """The `fields` of the record with this key, if there is one."""
        return self._records.get(key)

    def save(self, *records: Record) -> None:
        """The records count only if all of them reach the file, since a sample depends on the rest of its batch."""
        marked = [*(record | {_MORE: True} for record in records[:-1]), *records[-1:]]
        with self._lock, writing_in(self._path.parent):
            # The header is written with the first record, so that settings which gave no record can still be changed.
            lines = marked if self._whole_bytes else [self._header, *marked]
            written = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                # This drops a batch that a kill or a full disk cut short.
                file.truncate(self._whole_bytes)
                file.write(written)
                file.flush()
                os.fsync(file.fileno())
            self._whole_bytes += len(written)
            self._records.update(map(self._entry, records))

    def _entry(self, record: Record) -> tuple[str, Record]:
        return record["key"], {field: (self._defaults | record)[field] for field in self._fields}

    def _read(self) -> None:
        batch: list[tuple[str, Record]] = []
        length = 0
        is_open = False
        with self._path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n") and not _is_json(line):
                    return
                try:
                    if number == 1:
                        header = json.loads(line)
                        require_readable(self._path, header["format_version"], FORMAT_VERSION)
                        require_same_settings(self._path, without_secrets(header["settings"]), self._header["settings"])
                    elif line.strip():
                        record = json.loads(line)
                        batch.append(self._entry(record))
                        is_open = _MORE in record
                except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
                    raise InputError(
                        f"'{self._path}', line {number} is damaged. Mend it, or delete it to have it made again."
                    ) from error
                length += len(line)
                if is_open:
                    continue
                self._records.update(batch)
                self._whole_bytes = length
                batch = []
                # An editor may leave the last line without its line end.
                if not line.endswith(b"\n"):
                    with self._path.open("ab") as end:
                        self._whole_bytes += end.write(b"\n")
                    return


def require_same_settings(path: Path, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    changed = changed_settings(saved, wanted)
    if changed:
        raise InputError(
            f"'{path}' was made with another {' and '.join(changed)}. Restore the settings at the top of that file, "
            "or to start afresh, move it away or choose another output_dir."
        )


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
