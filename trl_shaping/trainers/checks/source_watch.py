"""Sources of mixed data that the run's rewards do not serve. A stream shows its sources only as it is read."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

from ..._utils.errors import InputError
from ...methods import Groups
from ...methods.engine.hooks import name_of
from ...methods.engine.sources import overlap, sources_of
from ...methods.engine.stack import MethodStack, needs_of
from ...rewards.attributes import SOURCES, attribute_of
from ...rollouts.groups import TEACHER


class SourceWatch:
    """Call it with each batch. Every rank has the same groups, so all stop together."""

    def __init__(self, stack: MethodStack, rewards: Sequence[Any], warn: Callable[[str], None]) -> None:
        self._served = [attribute_of(reward, SOURCES) for reward in rewards]
        self._served += [sources_of(method) for method in stack.methods if TEACHER in needs_of(method)]
        self._need_correctness = [method for method in stack.methods if "correct" in needs_of(method)]
        self._warn = warn
        self._settled: set[str] = set()

    def __call__(self, groups: Groups) -> None:
        if groups.sources is None:
            return
        if groups.is_training:
            self.require_signal(groups.sources)
        if groups.correct is not None:
            is_judged = ~groups.correct.isnan().all(1)
            self._settled.update(compress(groups.sources, is_judged.tolist()))
            for source in sorted(set(groups.sources) - self._settled):
                self._settled.add(source)
                self._warn_of_no_correctness(source)

    def require_signal(self, sources: Iterable[str]) -> None:
        for source in sources:
            if not any(overlap(served, frozenset([source])) for served in self._served):
                named = sorted({name for served in self._served for name in served})
                raise InputError(
                    f"No reward is for the source {source!r}, so its rows would be trained on with no signal. Add it "
                    f"to a reward's sources, or leave its rows out. The rewards are for: {', '.join(named)}."
                )

    def _warn_of_no_correctness(self, source: str) -> None:
        acting = [method for method in self._need_correctness if overlap(sources_of(method), frozenset([source]))]
        if acting:
            self._warn(
                f"No correctness reward judges the source {source!r}, so {' and '.join(map(name_of, acting))} cannot "
                "tell right from wrong there. Add its reward to correctness_reward, or give the method the sources "
                "that it is for."
            )
