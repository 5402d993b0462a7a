"""What `diagnose` returns, as text, as JSON and in a notebook."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from .._utils.errors import printable
from ..rollouts.correctness import Correctness
from ..rollouts.opening import HOW_TO_LOG
from ..symptoms.reward_table import table_texts

FORMAT_VERSION = 1
_WIDTH = 120


class Finding(NamedTuple):
    """`is_found` is None if the trouble could not be measured, and `evidence` then says what the log lacks."""

    name: str
    title: str
    is_found: bool | None
    evidence: str
    advice: list[str]
    step: int | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` gives. Print it, or read `troubles` and `rewards`.

    Attributes:
        findings: For every known trouble, its `name`, `title`, `is_found`, `evidence` and `advice`, and the `step`
            from which it shows. The likeliest cause comes first.
        correctness: Its `reward` and `threshold` say which rollouts counted as right. None if the log does not say.
        sources: In a run on mixed data, the diagnosis of each source's rollouts.
        has_rollouts: False if the run saved only TRL's metrics.
        headline: The answer, in a sentence or two.
        rewards: A row for each reward, with its `weight`, its `early` and `late` means and its `share_of_change`. With
            rollouts it also has its `share_of_signal` and its `correlation` with correctness, both within groups. A
            figure that the log does not support is NaN.
        warnings: What was left out of the log, or assumed about it.
    """

    findings: list[Finding]
    correctness: Correctness | None
    sources: Mapping[str, "Diagnosis"] = field(default_factory=dict)
    has_rollouts: bool = True
    headline: str = ""
    rewards: pd.DataFrame = field(default_factory=pd.DataFrame)
    warnings: Sequence[str] = ()

    @property
    def found(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_found]

    @property
    def troubles(self) -> list[str]:
        """The names of the troubles that were found, with the likeliest cause first."""
        return [finding.name for finding in self.found]

    @property
    def summary(self) -> str:
        """How much was measured, and by which rule rollouts counted as right."""
        measured = sum(finding.is_found is not None for finding in self.findings)
        if not self.has_rollouts:
            rule = f"It has TRL's metrics, but no rollouts of training. {HOW_TO_LOG}, to measure more."
        elif self.correctness:
            rewards = " or ".join(self.correctness.rewards)
            rule = f"A rollout counts as right if {rewards} is at least {self.correctness.threshold:g}."
        else:
            rule = "The log does not say which rollouts are right. Name the reward that does as correctness_reward."
        return f"Troubles found: {len(self.found)}, of {measured} that this log can show. {rule}"

    @property
    def next_step(self) -> str:
        """What to do now: the first advice for the likeliest cause, or else the headline."""
        for part in (self, *self.sources.values()):
            for finding in part.found:
                if finding.advice:
                    return finding.advice[0]
        return self.headline

    @property
    def reward_texts(self) -> pd.DataFrame:
        """`rewards`, rounded for people to read."""
        return table_texts(self.rewards)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. NaN is None here."""
        rule = self.correctness
        return {
            "format_version": FORMAT_VERSION,
            "headline": self.headline,
            "troubles": self.troubles,
            "findings": [finding._asdict() for finding in self.findings],
            "rewards": json.loads(self.rewards.to_json(orient="index", double_precision=15)),
            "correctness": rule and {"reward": rule.reward, "threshold": rule.threshold},
            "has_rollouts": self.has_rollouts,
            "sources": {name: source.to_dict() for name, source in self.sources.items()},
            "warnings": list(self.warnings),
        }

    def as_text(self, in_full: bool = False) -> str:
        """`in_full` adds the evidence for each trouble that was not found, and what each unmeasured one needs."""
        parts = [_wrapped(self.headline)]
        parts += [_found_text(finding) for finding in self.found]
        for name, source in self.sources.items():
            place = f"In the source {name}: "
            parts += [_found_text(finding, place) for finding in source.found] or [_wrapped(place + source.headline)]
        if not self.reward_texts.empty:
            parts.append(printable(self.reward_texts.to_string()))

        rest = [_wrapped(self.summary)]
        for heading, verdict in (("Not found", False), ("Not measured", None)):
            findings = [finding for finding in self.findings if finding.is_found is verdict]
            if findings and in_full:
                rest.append(f"\n{heading}:")
                rest += [_wrapped(f"  {finding.title}. {finding.evidence}") for finding in findings]
            elif findings:
                rest.append(_wrapped(f"{heading}: {', '.join(finding.name for finding in findings)}."))
        if not in_full:
            rest.append("For the evidence on those, add --all, or call as_text(in_full=True).")
        return "\n\n".join([*parts, "\n".join(rest)])

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        # jinja2 is imported here, so that the command starts at once.
        import jinja2

        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
        page = templates.from_string('{% from "diagnosis.html" import diagnosed %}{{ diagnosed(diagnosis) }}')
        return page.render(diagnosis=self)


def _found_text(finding: Finding, place: str = "") -> str:
    lines = [f"{place}{finding.title} ({finding.name}). {finding.evidence}", *(f"  {line}" for line in finding.advice)]
    return "\n".join(map(_wrapped, lines))


def _wrapped(line: str) -> str:
    return textwrap.fill(printable(line), _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
