"""From a run's rollout log to its troubles, and to the methods that helped with each in our study."""

import math
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from .._utils.errors import InputError
from ..methods.scores import Correctness
from .advice import advice_for
from .runs import PathLike, Run, open_run
from .symptoms import count_symptoms
from .troubles import TROUBLES, NotMeasuredError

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
    """

    findings: list[Finding]
    correctness: Correctness | None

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
            rule = f"A rollout counts as right if {self.correctness.reward} is at least {self.correctness.threshold:g}."
        return f"Troubles found: {len(self.found)}, of {measured} that this log can show. {rule}"

    def __str__(self) -> str:
        parts = [[self.summary]]
        parts += [[f"{own.title}. {own.evidence}", *(f"  {line}" for line in own.advice)] for own in self.found]
        for heading, verdict in (("Not found", False), ("Not measured", None)):
            if lines := [f"  {own.title}. {own.evidence}" for own in self.findings if own.is_found is verdict]:
                parts.append([f"{heading}:", *lines])
        parts.append([CAVEAT])
        return "\n\n".join(
            "\n".join(textwrap.fill(line, 120, subsequent_indent="    ") for line in own) for own in parts
        )


def diagnose(
    run: PathLike | Run, *, correctness_reward: str | None = None, correct_threshold: float | None = None
) -> Diagnosis:
    """Measure common troubles in a run's rollout log, and name the methods that helped with each on tiny models.

    Args:
        run: The `output_dir` of a run with `log_rollouts`.
        correctness_reward: The name of the reward that says which rollouts are correct, if not the run's own.
        correct_threshold: The least value of that reward that is correct, if not the run's own.

    Examples:
        >>> diagnose("runs/grpo").troubles
        ['rare_success', 'confident_wrong']
    """
    if not math.isfinite(correct_threshold or 0):
        raise InputError(f"correct_threshold must be a finite number, but got {correct_threshold}.")
    rule = {"reward": correctness_reward, "threshold": correct_threshold}
    counts, correctness = count_symptoms(open_run(run), {key: own for key, own in rule.items() if own is not None})
    findings = []
    for name, trouble in TROUBLES.items():
        try:
            is_found, evidence = trouble.judge(counts)
            findings.append(
                Finding(name, trouble.title, bool(is_found), evidence, advice_for(trouble) if is_found else [])
            )
        except NotMeasuredError as need:
            findings.append(Finding(name, trouble.title, None, f"It needs {need}.", []))
    return Diagnosis(findings, correctness)
