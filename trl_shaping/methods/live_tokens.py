"""A token-mean loss over the groups that have a signal (TRL issue 6367)."""

from dataclasses import dataclass

from torch import Tensor

from .._utils.errors import InputError
from ..rollouts.groups import Groups
from .base import Setup, ShapingMethod


@dataclass(kw_only=True)
class LiveTokens(ShapingMethod):
    """Keeps the size of the step as more groups come to have equal rewards (TRL issue 6367).

    A · (all tokens / the tokens of groups with an advantage), so that groups with none do not shrink the step.

    That equals leaving those groups out of the denominator of the "dapo" loss. A batch with no live token stays 0.
    """

    needs = ("lengths",)

    def check(self, setup: Setup) -> None:
        if setup.loss_type != "dapo" or setup.beta != 0:
            raise InputError(
                'LiveTokens changes the denominator of loss_type "dapo" with beta 0, and has no meaning with '
                f'loss_type "{setup.loss_type}" and beta {setup.beta}.'
            )
        place = next((i for i, method in enumerate(setup.methods) if method is self), len(setup.methods))
        for i, method in enumerate(setup.methods):
            kind = method.__class__
            classes = kind.__mro__[: kind.__mro__.index(ShapingMethod)]
            defined: set[str] = set()
            for owner in (method, *classes):
                defined.update(vars(owner))
            if defined & {"token_advantages", "turn_advantages"}:
                raise InputError(
                    f"LiveTokens has no meaning with {kind.__name__}, which changes the advantages after it, per token "
                    "or turn."
                )
            if i > place and "shape_advantages" in defined:
                raise InputError(f"LiveTokens must come after {kind.__name__}, whose advantages it has to scale too.")

    def shape_advantages(self, groups: Groups, advantages: Tensor) -> Tensor:
        tokens = groups.require("lengths") if groups.loss_lengths is None else groups.loss_lengths
        live = tokens[(advantages != 0).any(1)].sum().item()
        factor = tokens.sum().item() / live if live else 1.0
        groups.log("live_tokens/factor", factor)
        return advantages * factor
