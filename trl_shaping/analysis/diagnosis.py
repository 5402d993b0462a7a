"""From a run's rollout log to its troubles, and to the methods that helped with each in our study."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from .._utils.errors import printable
from ..answers.identity import AnswerExtractor
from ..rollouts.correctness import Correctness
from ..rollouts.opening import HOW_TO_LOG, open_run
from ..rollouts.run import PathLike, Run
from ..symptoms.counts import Symptoms
from ..symptoms.troubles import TROUBLES, judge_troubles
from .advice import advice_for

CAVEAT = (
    "The evidence for any method named here is from tiny models on generated tasks, and may not hold for your model. "
    "A method's figure is its difference from GRPO, with a 95% interval over seeds."
)


class Finding(NamedTuple):
    """`is_found` is None if the trouble could not be measured, and `evidence` then says what the log lacks."""

    name: str
    title: str
    is_found: bool | None
    evidence: str
    advice: list[str]


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` gives. Print it, or read `troubles`.

    Attributes:
        findings: For every known trouble, its `name`, `title`, `is_found`, `evidence` and `advice`.
        correctness: Its `reward` and `threshold` say which rollouts counted as right. None if the run has no such rule.
        sources: In a run on mixed data, the diagnosis of each source's rollouts.
        has_rollouts: False if the run saved only TRL's metrics.
    """

    findings: list[Finding]
    correctness: Correctness | None
    sources: Mapping[str, "Diagnosis"] = field(default_factory=dict)
    has_rollouts: bool = True

    @property
    def found(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_found]

    @property
    def troubles(self) -> list[str]:
        """The names of the troubles that were found. One that can cause another comes before it."""
        return [finding.name for finding in self.found]

    @property
    def summary(self) -> str:
        measured = sum(finding.is_found is not None for finding in self.findings)
        rule = "The log does not say which rollouts are right. Name the reward that does as correctness_reward."
        if self.correctness:
            rewards = " or ".join(self.correctness.rewards)
            rule = f"A rollout counts as right if {rewards} is at least {self.correctness.threshold:g}."
        if not self.has_rollouts:
            rule = f"The run saved TRL's metrics, but no rollouts. {HOW_TO_LOG}, to measure the rest."
        return f"Troubles found: {len(self.found)}, of {measured} that this log can show. {rule}"

    @property
    def next_step(self) -> str:
        """One sentence on what to do now."""
        if self.found or any(source.found for source in self.sources.values()):
            return "Start with the first trouble, since it can cause those after it."
        return (
            "Nothing here calls for a shaping method. Score the model on held-out questions with `trl-shaping eval`, "
            "and read some groups in the report, since no count shows a reward that is being gamed."
        )

    def __str__(self) -> str:
        parts = [[self.summary], *map(_lines, self.found)]
        for name, source in self.sources.items():
            parts += [_lines(finding, f"In the source {name}: ") for finding in source.found]
            parts += [[f"In the source {name}, no trouble was found."]] * (not source.found)
        for heading, verdict in (("Not found", False), ("Not measured", None)):
            if lines := [f"  {_lines(finding)[0]}" for finding in self.findings if finding.is_found is verdict]:
                parts.append([f"{heading}:", *lines])
        parts += [[self.next_step], [CAVEAT]]
        return "\n\n".join(
            "\n".join(textwrap.fill(printable(line), 120, subsequent_indent="    ") for line in part) for part in parts
        )


def diagnose(
    run: PathLike | Run,
    *,
    correctness_reward: str | Sequence[str] | None = None,
    correct_threshold: float | None = None,
    columns: Mapping[str, Any] | None = None,
    answer_extractor: str | AnswerExtractor = "auto",
    decimal: str | None = None,
) -> Diagnosis:
    """Measure common troubles in a run's logs, and say which method or setting to try for each.

    Args:
        run: The `output_dir` of one of our runs or of stock TRL's, or anything else that `replay` reads.
        correctness_reward: The name of the reward that says which rollouts are correct, or a list, if not the run's.
        correct_threshold: The least value of that reward that is correct, if not the run's.
        columns: For a file or another trainer's log: its unusual column names, as in `replay`.
        answer_extractor: For those too: how to tell answers apart, as in the trainers.
        decimal: For a file: "," if its numbers have a decimal comma.

    Examples:
        >>> diagnose("runs/grpo").troubles
        ['rare_success', 'confident_wrong']
    """
    reading: dict[str, Any] = {"columns": columns, "answer_extractor": answer_extractor, "decimal": decimal}
    run = open_run(run, correctness_reward=correctness_reward, correct_threshold=correct_threshold, **reading)
    symptoms = Symptoms(run.record.get("config", {}).get("max_completion_length"))
    for batch in run.batches("Diagnosing"):
        symptoms.add(batch)
    rule = symptoms.correctness
    sources = {name: Diagnosis(_findings(symptoms.table(source=name)), rule) for name in symptoms.sources}
    return Diagnosis(_findings(symptoms.table(run.trl_history)), rule, sources, has_rollouts=bool(run.files))


def _findings(counts: pd.DataFrame) -> list[Finding]:
    return [
        Finding(name, TROUBLES[name].title, is_found, evidence, advice_for(TROUBLES[name]) if is_found else [])
        for name, (is_found, evidence) in judge_troubles(counts).items()
    ]


def _lines(finding: Finding, place: str = "") -> list[str]:
    return [f"{place}{finding.title}. {finding.evidence}", *(f"  {line}" for line in finding.advice)]
