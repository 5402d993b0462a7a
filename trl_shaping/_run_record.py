"""`run.json`: the settings and the package versions that a run started with."""

import json
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from . import __version__
from ._checkpoints import ResumesWhole
from ._files import written_whole

RUN_FILE = "run.json"
FORMAT_VERSION = 1
_PACKAGES = (
    "torch transformers trl accelerate peft datasets tokenizers sentence-transformers math-verify vllm deepspeed"
)
_SECRET = re.compile(r"(^|_)(api_?key|secret|password)$|^(hub_|hf_|auth_|access_|use_auth_)?token$", re.IGNORECASE)


class RecordsRun(ResumesWhole):
    _command_settings: dict[str, Any] | None = None  # those that the command line has beside the trainer's

    def _before_training(self, checkpoint: Path | None) -> None:
        super()._before_training(checkpoint)
        if not self.is_world_process_zero():
            return
        file = Path(self.args.output_dir) / RUN_FILE
        earlier = []
        with suppress(OSError, ValueError, KeyError):
            last = json.loads(file.read_bytes())
            earlier = [*last.pop("earlier_starts"), last] if checkpoint else []
        record = {
            "format_version": FORMAT_VERSION,
            "trainer": type(self).__name__,
            "model": self.model.config.name_or_path,
            "processes": self.accelerator.num_processes,
            "resumed_from": checkpoint,
            **self._run_details(),
            "config": (self._command_settings or {}) | self.args.to_dict(),
            "versions": _versions(),
            "earlier_starts": earlier,
        }
        file.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(file) as unfinished:
            unfinished.write_text(json.dumps(_without_secrets(record), indent=1, default=str) + "\n")

    def _run_details(self) -> dict[str, Any]:
        return {}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "trl-shaping": __version__}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(k): "[hidden]" if v and _SECRET.search(str(k)) else _without_secrets(v) for k, v in value.items()}
    return list(map(_without_secrets, value)) if isinstance(value, list | tuple) else value
