"""From a run's logs to its troubles, with the likeliest cause first and one thing to change for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..rollouts.correctness import Correctness
from ..rollouts.opening import open_run
from ..rollouts.run import PathLike, Run
from ..symptoms.observed import Observed, Verdict, from_metrics
from ..symptoms.reward_table import reward_table
from ..symptoms.trends import FEWEST_LOGS
from ..symptoms.troubles import TROUBLES, judge_troubles
from .diagnosis_result import Diagnosis, Finding

if TYPE_CHECKING:
    from ..answers.identity import AnswerExtractor

# A run is called healthy only if its log can show at least this many troubles.
_FEWEST_MEASURED = 5


def diagnose(
    run: PathLike | Run,
    *,
    correctness_reward: str | Sequence[str] | None = None,
    correct_threshold: float | None = None,
    columns: Mapping[str, Any] | None = None,
    answer_extractor: "str | AnswerExtractor" = "auto",
    decimal: str | None = None,
) -> Diagnosis:
    """Say why a run is not learning, and what to change.

    Args:
        run: The `output_dir` of one of our runs or of stock TRL's, also while it trains. Or its `trainer_state.json`,
            its TensorBoard event file, or anything that `replay` reads.
        correctness_reward: The name of the reward that says which rollouts are correct, or a list, if not the run's.
        correct_threshold: The least value of that reward that is correct, if not the run's.
        columns: For a file or another trainer's log: its unusual column names, as in `replay`.
        answer_extractor: For those too: how to tell answers apart, as in the trainers.
        decimal: For a file: "," if its numbers have a decimal comma.

    Examples:
        >>> diagnose("runs/grpo").troubles
        ['cut_off', 'no_progress']
    """
    run = open_run(
        run,
        correctness_reward=correctness_reward,
        correct_threshold=correct_threshold,
        columns=columns,
        answer_extractor=answer_extractor,
        decimal=decimal,
    )
    if run.files:
        diagnosis = _of_rollouts(run)
    else:
        named = run.correctness_reward or run.record.get("correctness_reward")
        observed = from_metrics(run.history, run.record.get("reward_weights"), named, not run.correctness_reward)
        diagnosis = _diagnosis(observed, None)
    return replace(diagnosis, warnings=run.warnings)


def _of_rollouts(run: Run) -> Diagnosis:
    # This imports the readers of answers, which take half a second and which metrics alone do not need.
    from ..symptoms.counts import Symptoms

    symptoms = Symptoms(run.history.settings.get("max_completion_length"))
    for batch in run.batches("Diagnosing"):
        symptoms.add(batch)
    weights = {name: run.found_weights.get(name, weight) for name, weight in batch.header.weights.items()}
    rule = batch.header.correctness
    # A graded reward that is named like an accuracy gives no verdicts, but its trend still counts.
    judges = rule.rewards if rule else []
    shown_rule = rule if batch.has_verdicts else None

    def observed(source: str | None) -> Observed:
        counts = symptoms.table(source)
        history = symptoms.history(counts)
        history.settings = run.history.settings
        history.checkpoints = run.history.checkpoints
        if source is None:
            history.fill_from(run.history)
        served = [name for name in weights if source is None or counts.get(f"given/{name}", counts["scored"]).any()]
        its_weights = {name: weights[name] for name in served or weights}
        return Observed(history, its_weights, [name for name in judges if name in its_weights], counts)

    sources = {source: _diagnosis(observed(source), shown_rule) for source in symptoms.sources}
    return _diagnosis(observed(None), shown_rule, sources)


def _diagnosis(run: Observed, rule: Correctness | None, sources: Mapping[str, Diagnosis] | None = None) -> Diagnosis:
    verdicts, lacks = judge_troubles(run)
    found = {name: verdict for name, verdict in verdicts.items() if verdict.is_found}
    fault = next((name for name in found if TROUBLES[name].is_fault and not found[name].is_minor), None)
    findings = []
    for name, verdict in verdicts.items():
        title = TROUBLES[name].title
        if verdict.is_found:
            findings.append(Finding(name, title, True, verdict.evidence, _advice(name, verdict, fault), verdict.step))
        else:
            findings.append(Finding(name, title, False, verdict.evidence, []))
    findings += [Finding(name, TROUBLES[name].title, None, lack, []) for name, lack in lacks.items()]
    troubled = [source for source, diagnosis in (sources or {}).items() if diagnosis.found]
    headline = _headline(run, verdicts, lacks, troubled)
    return Diagnosis(findings, rule, sources or {}, len(run.counts) > 0, headline, reward_table(run))


def _advice(name: str, verdict: Verdict, fault: str | None) -> list[str]:
    """`fault` is the first trouble that a setting or a reward causes. A symptom of it needs no cure of its own."""
    trouble = TROUBLES[name]
    if fault and (not trouble.is_fault or fault == trouble.follows_from):
        return [f"This may follow from {fault}, so mend that first."]
    if trouble.task is None:
        return [f"What to change: {verdict.remedy}"]
    # This imports SciPy, which is slow, so it waits until it is needed.
    from .advice import advice_for

    return advice_for(trouble.task)


def _headline(run: Observed, verdicts: Mapping[str, Verdict], lacks: Mapping[str, str], troubled: list[str]) -> str:
    """`troubled` are the sources that have a trouble of their own."""
    shortfall = ""
    if run.reward_trend is None:
        shortfall = f"It has {len(run.reward.steps)} log(s) of the reward, and a trend needs {FEWEST_LOGS}."
    elif len(verdicts) < _FEWEST_MEASURED:
        shortfall = f"Its log can show only {len(verdicts)} of {len(TROUBLES)} troubles."
    first = next((name for name, verdict in verdicts.items() if verdict.is_found), None)
    if first is None and not shortfall and "no_progress" in lacks:
        shortfall = f"It does not show whether the reward rises. {lacks['no_progress']}"
    opening = f"Too little could be measured to judge this run. {shortfall} " if shortfall else ""

    if first and not (verdicts[first].is_minor and run.has_learned):
        step = verdicts[first].step
        when = "" if step is None else f", from step {step}"
        title = TROUBLES[first].title
        return f"{opening}Likeliest cause: {title[0].lower()}{title[1:]}{when}."
    if troubled:
        return f"{opening}There is trouble in the source {', '.join(troubled)}."
    if shortfall:
        return opening.strip()
    learning = verdicts["no_progress"].evidence
    if first:
        return f"The run is learning, but look at what follows. {learning}"
    return f"No trouble was found. {learning} Score the model on held-out questions with `trl-shaping eval`."
