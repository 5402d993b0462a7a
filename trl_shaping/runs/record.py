"""`run.json`: the settings and the package versions that a run started with."""

import json
import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .. import __version__
from .._utils.files import write_text_atomically
from .._utils.plain import as_plain
from .._utils.ranks import world_size
from .._utils.secrets import without_secrets
from .folder import RUN_FILE
from .trackers import Trackers

FORMAT_VERSION = 1
_PACKAGES = (
    "torch transformers trl accelerate peft datasets tokenizers sentence-transformers math-verify vllm deepspeed"
)


class RunRecord(TrainerCallback):
    """Writes the file when training begins, and tells the trackers among `callbacks` of the methods.

    Attributes:
        details: What the trainer says of itself, such as its methods.
        job_settings: The settings of the job that are not among the trainer's arguments, such as the data set.
    """

    def __init__(self, trainer_name: str, callbacks: Iterable[TrainerCallback]) -> None:
        self._trainer_name = trainer_name
        self._trackers = Trackers(callbacks, lambda: self.details)
        self.resumed_from: Path | None = None
        self.details: dict[str, Any] = {}
        self.job_settings: dict[str, Any] = {}

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: PreTrainedModel,
        **kwargs: object,
    ) -> None:
        if not state.is_world_process_zero:
            return
        file = Path(args.output_dir) / RUN_FILE
        earlier = []
        with suppress(OSError, ValueError, KeyError):
            last = json.loads(file.read_bytes())
            if self.resumed_from:
                earlier = [*last.pop("earlier_starts"), last]
        record = {
            "format_version": FORMAT_VERSION,
            "trainer": self._trainer_name,
            "model": model.config.name_or_path,
            "processes": world_size(),
            "resumed_from": self.resumed_from,
            **self.details,
            "config": as_plain(self.job_settings | args.to_dict()),
            "trackers": self._trackers.places(),
            "versions": package_versions(),
            "earlier_starts": earlier,
        }
        write_text_atomically(file, json.dumps(without_secrets(record), indent=1, default=str) + "\n")


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "trl-shaping": __version__}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
