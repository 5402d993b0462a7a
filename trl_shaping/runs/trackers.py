"""What experiment trackers are told: a run's methods and name at its start, and its held-out scores afterwards."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from transformers import TrainerCallback, TrainingArguments
from transformers.integrations import MLflowCallback, TensorBoardCallback, WandbCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from .._utils.patching import patched
from .._utils.secrets import hidden_from_readers

logger = logging.getLogger(__name__)

# For each tracker, this holds what finds the run there again.
Places = Mapping[str, Mapping[str, Any]]


class Trackers:
    """A trainer's tracker callbacks. `details` gives what the trainer says of itself, such as its methods."""

    def __init__(self, callbacks: Iterable[TrainerCallback], details: Callable[[], Mapping[str, Any]]) -> None:
        tracker_classes = tuple(INTEGRATION_TO_CALLBACK.values())
        self._callbacks: list[TrainerCallback] = [
            callback for callback in callbacks if isinstance(callback, tracker_classes)
        ]
        self._details = details
        for callback in self._callbacks:
            callback.on_train_begin = partial(self._begin, callback.on_train_begin)

    def places(self) -> Places:
        """Where each tracker keeps the run.

        Only the first rank knows, once training has begun. No server's address is kept, since it may hold a password.
        """
        places: dict[str, dict[str, Any]] = {}
        for callback in self._callbacks:
            if isinstance(callback, TensorBoardCallback) and callback.tb_writer:
                places["tensorboard"] = {"log_dir": str(callback.tb_writer.get_logdir())}
            elif isinstance(callback, MLflowCallback) and (run := callback._ml_flow.active_run()):
                places["mlflow"] = {"run_id": run.info.run_id}
            elif isinstance(callback, WandbCallback) and (run := callback._wandb.run):
                places["wandb"] = {"id": run.id, "project": run.project, "entity": run.entity or None}
        return places

    def _begin(
        self, store_settings: Callable[..., Any], args: TrainingArguments, *given: object, **named: object
    ) -> Any:
        """A tracker stores the arguments, so for this call they hold the methods, and no secret."""
        # `describe` has already hidden the methods' secrets.
        described = self._details().get("methods")
        name = args.run_name
        added: dict[str, Any] = {}
        if described is not None:
            added = {"method": "+".join(method["name"] for method in described) or "grpo"}
            for method in described:
                added |= {f"{method['name']}_{key}": value for key, value in method.items() if key != "name"}
            if name in (None, args.output_dir):
                name = f"{added['method']}-seed-{args.seed}"
        with hidden_from_readers(args):
            settings = args.to_dict() | added | {"run_name": name}
            with patched(args, run_name=name, to_dict=settings.copy):
                return store_settings(args, *given, **named)


def log_to_trackers(places: Places, scores: Mapping[str, float], step: int) -> None:
    """Adds scores to a run that has ended. They are saved elsewhere too, so a tracker's failure is only a warning."""
    for tracker, place in places.items():
        try:
            _LOGGERS[tracker](place, scores, step)
        except Exception as error:
            logger.warning("The held-out scores did not reach %s: %s", tracker, error)


def _to_tensorboard(place: Mapping[str, object], scores: Mapping[str, float], step: int) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(**place) as writer:
        for name, value in scores.items():
            writer.add_scalar(name, value, step)


def _to_mlflow(place: Mapping[str, object], scores: Mapping[str, float], step: int) -> None:
    import mlflow

    for name, value in scores.items():
        allowed = re.sub(r"[^\w\-. /]", "_", name.replace("@", "_at_"))
        mlflow.MlflowClient().log_metric(place["run_id"], allowed, value, step=step)


def _to_wandb(place: Mapping[str, object], scores: Mapping[str, float], step: int) -> None:
    import wandb

    with wandb.init(**place, resume="allow") as run:
        run.log({**scores, "train/global_step": step})


_LOGGERS = {"tensorboard": _to_tensorboard, "mlflow": _to_mlflow, "wandb": _to_wandb}
