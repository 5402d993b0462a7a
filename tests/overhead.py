"""Work that libraries repeat at every training, which is nothing in a real run and a quarter of a tiny one."""

import gc
from functools import cache

from accelerate.utils import imports


def skip_repeated_work():
    """Call this once everything is imported."""
    # Every `train()` calls `gc.collect()`, which would spend half a second on the imported modules.
    gc.freeze()
    # accelerate reads a package's metadata from disk each time that it unwraps a model.
    imports._is_package_available = cache(imports._is_package_available)
