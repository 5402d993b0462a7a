import atexit
import sys


@atexit.register
def end_process_group():
    """For every worker that a test launches. Otherwise gloo's threads may abort a rank as Python shuts down."""
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
