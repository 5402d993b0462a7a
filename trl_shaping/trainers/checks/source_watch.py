"""Sources of mixed data that the run's rewards do not serve. A stream shows its sources only as it is read."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress

from ..._utils.errors import InputError
from ...methods.engine.entries import names_of
from ...methods.engine.stack import MethodStack
from ...rewards.entries import RewardEntry
from ...rollouts.groups import Groups
from ...rollouts.signals import TEACHER
from ...rollouts.sources import overlap


class SourceWatch:
    """Checks the sources of each batch that it is called with. All ranks have the same groups, so all stop together."""

    def __init__(self, stack: MethodStack, rewards: Sequence[RewardEntry], warn: Callable[[str], None]) -> None:
        self._served = [reward.sources for reward in rewards]
        self._served += [entry.sources for entry in stack.entries if TEACHER in entry.needs]
        self._need_correctness = [entry for entry in stack.entries if "correct" in entry.needs]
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
                named = sorted(set(chain(*filter(None, self._served))))
                raise InputError(
                    f"No reward is for the source {source!r}, so its rows would be trained on with no signal. Add it "
                    f"to a reward's sources, or leave its rows out. The rewards are for: {', '.join(named)}."
                )

    def _warn_of_no_correctness(self, source: str) -> None:
        acting = [entry for entry in self._need_correctness if overlap(entry.sources, frozenset([source]))]
        if acting:
            self._warn(
                f"No correctness reward judges the source {source!r}, so {names_of(acting)} cannot "
                "tell right from wrong there. Add its reward to correctness_reward, or give the method the sources "
                "that it is for."
            )
