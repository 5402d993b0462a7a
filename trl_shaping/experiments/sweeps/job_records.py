"""What a job's folder says of it: its settings without secrets, the user's code, and whether it finished."""

import json
from typing import Any

from ..._utils.errors import InputError
from ..._utils.files import holds, write_text_atomically
from ..._utils.plain import as_plain
from ..._utils.secrets import changed_settings, redact, without_secrets
from ..._utils.yaml_text import write_config
from ...runs.sweep_plan import Job
from ...runs.versions import require_readable
from .user_code import module_checksums

FORMAT_VERSION = 1
RECORD = "sweep_job.json"
CONFIG = "sweep_job.yaml"
LOG = "sweep_job.log"
_SAVED_WORK = ("checkpoint-*", "*.safetensors")
# Another local copy of the same data gives the same run.
_MAY_DIFFER = ("dataset_path",)


def is_job_done(job: Job) -> bool:
    """Raises `InputError` if the folder holds work that was made with other settings, or not by a sweep."""
    file = job.folder / RECORD
    if not file.exists():
        if any(not path.name.startswith(".") for path in job.folder.glob("*")):
            raise InputError("its folder is not empty, and no sweep made it")
        return False
    try:
        record = json.loads(file.read_bytes())
        require_readable(file, record["format_version"], FORMAT_VERSION)
        # A record from commit 057f4c0 may hold secrets.
        stored = without_secrets(record["config"]) | {"command": record["command"]}
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"'{file}' cannot be read: {error}") from error
    wanted = stored_config(job) | {"command": job.command}
    changed = [key for key in changed_settings(stored, wanted) if key not in _MAY_DIFFER]
    code = module_checksums(as_plain(job.config))
    edited = [name for name, checksum in record.get("modules", {}).items() if code.get(name) != checksum]
    if edited and not changed:
        changed = [f"version of the module {name}" for name in edited]
    # A job that failed before it saved anything may be tried again with other settings.
    if changed and (record["finished"] or holds(job.folder, _SAVED_WORK)):
        raise InputError(f"its folder was made with another {', '.join(changed)}. Remove it, or change output_dir")
    return bool(record["finished"])


def stored_config(job: Job) -> dict[str, Any]:
    return dict(without_secrets(as_plain(job.config)))


def redact_log(job: Job) -> str:
    """Hides the job's secrets in its log, in place since a process may still have it open, and gives the log."""
    log = job.folder / LOG
    written = log.read_text("utf-8", errors="replace")
    output = redact(written, as_plain(job.config))
    if output != written:
        log.write_text(output, "utf-8")
    return output


def write_job_record(job: Job, modules: dict[str, int], is_done: bool) -> None:
    """`modules` are the checksums of the user's code as it was when the job began."""
    config = stored_config(job)
    record = {
        "format_version": FORMAT_VERSION,
        "command": job.command,
        "config": config,
        "modules": modules,
        "finished": is_done,
    }
    write_text_atomically(job.folder / RECORD, json.dumps(record, indent=1) + "\n")
    write_config(job.folder / CONFIG, config)
