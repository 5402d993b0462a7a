"""One writer to a folder. The system holds each lock for its process, so a lock ends with a run that is killed."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .._utils.errors import InputError
from .._utils.files import require_writable
from .._utils.ranks import gather, rank

logger = logging.getLogger(__name__)

# `push_to_hub` skips a file whose name starts with an underscore.
TRAINING_LOCK = "_training.lock"


@contextmanager
def write_lock(
    folder: Path, name: str = ".lock", remedy: str = "This command runs as one process.", nests: bool = False
) -> Iterator[None]:
    """Refuses to start if another process is writing to the folder.

    With `nests`, the thread that holds the lock may take it again.
    """
    require_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(folder.resolve() / name, timeout=0, is_singleton=nests, fallback_to_soft=False))
        except Timeout as error:
            raise InputError(f"Another run is writing to '{folder}'. {remedy}") from error
        # Some clusters' file systems have no locks.
        except OSError as error:
            logger.warning("Cannot lock '%s' (%s). Start only one run in it.", folder, error.strerror)
        yield


@contextmanager
def training_lock(folder: Path) -> Iterator[None]:
    """The first rank holds the lock for all, and all raise if it cannot. Every rank must call this."""
    remedy = "Wait for it to end, or choose another output_dir."
    with ExitStack() as held:
        faults = []
        try:
            if rank() == 0:
                held.enter_context(write_lock(folder, TRAINING_LOCK, remedy, nests=True))
        except InputError as error:
            faults.append(str(error))
        faults = gather(faults)
        if faults:
            raise InputError(faults[0])
        yield
