"""Python runs this as it starts in each process that a test launches.

With the default settings, the garbage collector takes a third of the time to import torch and TRL, and to exit.
"""

import atexit
import gc

gc.set_threshold(100_000, 100, 100)
atexit.register(gc.freeze)
