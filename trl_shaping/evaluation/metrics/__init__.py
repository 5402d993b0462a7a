"""`evaluate` modules. Each file stands alone, so `evaluate.load` also takes its path."""

from typing import Any

from ..._utils.errors import require_known
from .pass_at_k import PassAtK
from .set_match import SetMatch

_METRICS = {"pass_at_k": PassAtK, "set_match": SetMatch}


def load_metric(name: str, **kwargs: object) -> Any:
    """Load one of our metrics as a module of the `evaluate` library, with no download.

    Args:
        name: "set_match" or "pass_at_k".
        **kwargs: The arguments of `evaluate.Metric`.
    """
    require_known("metric", name, _METRICS)
    return _METRICS[name](**{"keep_in_memory": kwargs.get("num_process", 1) == 1} | kwargs)
