"""Reading a trainer's metrics from `trainer_state.json` or from TensorBoard's event files, also of a running job."""

import json
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from .._utils.errors import InputError
from .folder import RUN_FILE, STATE_FILE, checkpoints, is_replaced, read_record
from .history import History

Warn = Callable[[str], None]
_EVENT_FILES = "events.out.tfevents.*"
# transformers makes a new folder in runs/ each time that a run starts.
_EVENT_FOLDERS = (".", "logs", "runs/*")
_TAG_PREFIXES = {"train": "", "eval": "eval_"}


def is_history_file(path: Path) -> bool:
    """A `trainer_state.json` is known by its content too, since a downloaded copy often has another name."""
    if not path.is_file():
        return False
    if path.name == STATE_FILE or path.match(_EVENT_FILES):
        return True
    with path.open("rb") as file:
        start = file.read(4096)
    return path.suffix.lower() == ".json" and '"log_history"' in start.decode(json.detect_encoding(start), "ignore")


def read_history(path: Path, warn: Warn) -> History:
    """The metrics of one file, or of whichever file in a run's folder reaches the latest step. They may be empty."""
    if path.is_dir():
        history = _latest_state(path, warn)
        is_finished = history.last_step >= history.settings.get("max_steps", float("inf"))
        if not is_finished:
            history = max(history, _read_events(_event_files(path), warn), key=lambda read: read.last_step)
    else:
        history = _read_events([path], warn) if path.match(_EVENT_FILES) else _read_state(path)
        path = path.parent
    run = path.parent if path.match("checkpoint-*") else path
    history.checkpoints = sorted(step for step, folder in checkpoints(run).items() if not is_replaced(folder))
    history.settings |= read_record(run / RUN_FILE).get("config", {})
    return history


def _latest_state(run: Path, warn: Warn) -> History:
    """The folder's own state or that of its latest whole checkpoint, whichever is later."""

    def whole_states(folders: list[Path]) -> Iterator[History]:
        for folder in folders:
            if not (folder / STATE_FILE).exists() or is_replaced(folder):
                continue
            try:
                yield _read_state(folder / STATE_FILE)
            except InputError as error:
                warn(f"{error} It is left out.")

    own = next(whole_states([run]), History())
    later = [folder for step, folder in sorted(checkpoints(run).items(), reverse=True) if step > own.last_step]
    return next(whole_states(later), own)


def _read_state(file: Path) -> History:
    history = History()

    def take_log(mapping: dict[str, Any]) -> dict[str, Any] | None:
        """Each log is dropped as soon as it is parsed, since all of them would take ten times the file's size."""
        if type(mapping.get("step")) not in (int, float):
            return mapping
        history.add(int(mapping["step"]), mapping)
        return None

    try:
        state = json.loads(file.read_bytes(), object_hook=take_log)
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"'{file}' is not whole JSON ({error}). It may still be being written.") from error
    if not isinstance(state, dict) or "log_history" not in state:
        raise InputError(f"'{file}' has no log_history, so it is not a trainer's state.")
    history.settings = {key: state[key] for key in ("max_steps", "save_steps") if isinstance(state.get(key), int)}
    return history


def _event_files(run: Path) -> list[Path]:
    """The run's event files, oldest first. A file's name starts with the time at which it was begun."""
    folders = (*_EVENT_FOLDERS, "*") if run.name == "runs" else _EVENT_FOLDERS
    files: list[Path] = []
    for folder in folders:
        files += run.glob(f"{folder}/{_EVENT_FILES}")
    return sorted(files, key=lambda file: file.name)


def _read_events(files: list[Path], warn: Warn) -> History:
    history = History()
    if not files:
        return history
    if find_spec("tensorboard") is None:
        warn(f"To read '{files[-1]}', run: pip install tensorboard")
        return history
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for file in files:
        is_first_log = True
        # The loader stops at a record that is not whole yet.
        for event in tqdm(LegacyEventFileLoader(str(file)).Load(), "Reading", unit="event", delay=1, leave=False):
            for value in event.summary.value:
                if value.tag == "args/text_summary":
                    history.settings = json.loads(value.tensor.string_val[0])
                mode, _, key = value.tag.partition("/")
                if mode not in _TAG_PREFIXES or not value.HasField("simple_value"):
                    continue
                # A new file means that the run was started again, from this step.
                if is_first_log and mode == "train" and "reward" in history:
                    history.drop_from(event.step)
                    if "reward" not in history:
                        warn(f"'{file}' starts from the beginning, so the event files before it are left out.")
                is_first_log = is_first_log and mode != "train"
                history.add(event.step, {_TAG_PREFIXES[mode] + key: value.simple_value})
    return history
