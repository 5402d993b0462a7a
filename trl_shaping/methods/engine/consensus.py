"""Giving every rank the first rank's results, since a method may draw random numbers or ask a judge."""

import pickle
import zlib

from ..._utils.ranks import from_first_rank, gather, rank, world_size
from ..._utils.tagged_json import from_tagged, to_tagged
from ...rollouts.groups import Groups, Shaped
from .stack import MethodStack


def broadcast_shaped(stack: MethodStack, groups: Groups, shaped: Shaped) -> Shaped:
    """The first rank's `shaped`. Its metrics, columns and state also replace this rank's. All ranks must call this."""
    if world_size() == 1:
        return shaped
    # The columns go to the CPU, or each rank would unpickle them onto the first rank's GPU.
    columns = {name: values.cpu() for name, values in groups.columns.items()}
    shaped, columns, metrics = from_first_rank((shaped, columns, dict(groups.metrics)))
    groups.columns.clear()
    groups.columns.update(columns)
    groups.metrics.clear()
    groups.metrics.update(metrics)
    state = stack.state_dict()
    if not state:
        return shaped
    # The state may be large, so it is sent only if some rank's differs.
    checksums = gather([zlib.crc32(pickle.dumps(state))])
    if len(set(checksums)) > 1:
        first_state = from_first_rank(to_tagged(state) if rank() == 0 else None)
        if rank() != 0:
            stack.load_state_dict(from_tagged(first_state))
    return shaped
