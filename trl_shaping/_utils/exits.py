"""How a command ends on a fault that is the user's to mend: with one line, and exit code 2."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import InputError
from .files import storage_fault


@contextmanager
def without_traceback() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, InputError) else storage_fault(error)
        if message is None:
            raise
        print(f"trl-shaping: error: {message}", file=sys.stderr)
        raise SystemExit(2) from error
