"""A config and a trainer that do not belong together would train without the config's settings."""

import inspect
from dataclasses import fields

from transformers import Trainer
from trl import GRPOConfig

from ..._utils.errors import InputError

# A trainer may ignore these, because the update is the same without them.
_SPEED_UPS = ("skip_zero_advantage", "share_prompts")


class ShapingSettings:
    """The base of our configs that stops a trainer which would ignore them."""

    _trainer_name = "ShapedGRPOTrainer"
    _names_a_method = False

    def get_process_log_level(self) -> int:
        # This is the one call that every trainer makes on its config as it is built. A user's script may make it too.
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        if isinstance(caller, Trainer) and not hasattr(type(caller), "methods"):
            self._refuse(type(caller).__name__)
        return super().get_process_log_level()  # type: ignore[misc]

    def _refuse(self, trainer_name: str) -> None:
        ours = [kind for kind in type(self).__mro__ if kind.__module__.startswith("trl_shaping.")]
        trls = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("trl."))
        known = {*(declared.name for declared in fields(trls)), *_SPEED_UPS}
        changed = []
        for declared in fields(ours[0]):
            if declared.name not in known and getattr(self, declared.name) != declared.default:
                changed.append(declared.name)
        if self._names_a_method or changed:
            ignored = "its method" if self._names_a_method else ", ".join(changed)
            raise InputError(
                f"{trainer_name} was given a {type(self).__name__}, and would ignore {ignored}. Use "
                f"trl_shaping.{self._trainer_name}, or give it a {trls.__name__}."
            )


def require_own_config(trainer: Trainer, args: GRPOConfig) -> None:
    """Refuse the config of another of TRL's trainers, unless `trainer` is of that kind too."""
    own = {kind.__name__.removesuffix("Trainer") for kind in type(trainer).__mro__}
    trls = [kind.__name__ for kind in type(args).__mro__ if kind.__module__.startswith("trl.")]
    if trls and trls[0].removesuffix("Config") not in own:
        raise InputError(
            f"{type(trainer).__name__} was given a {trls[0]}, which is for {trls[0].removesuffix('Config')}Trainer. "
            "This trainer has GRPO's loss, so it would ignore or misread those settings."
        )
