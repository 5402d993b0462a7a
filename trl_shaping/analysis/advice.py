"""Which methods helped with a trouble, by our stored scores on the diagnostic suite."""

import pandas as pd

from ..tasks.toy_tasks import SUITE
from .scorecards import BASELINE, MEASURES, START, STUDY, gap_text, read_scorecard, verdict_of

RETEST = STUDY.with_name("retest.csv")
_INTRODUCTION = (
    "What to change: try one of these methods. Each figure is a difference from GRPO, with a 95% interval. It is from "
    "tiny models on generated tasks, and may not hold for your model."
)
_MOST_NAMED = 4
# A method may cost this many points of accuracy and still be advised.
_AFFORDABLE_LOSS = 2.5


def advice_for(task: str) -> list[str]:
    """The methods whose whole interval beats GRPO on the suite's task, at little cost in accuracy."""
    accuracy = _evidence("accuracy")
    cost = -accuracy["difference"]
    losses = accuracy[accuracy["high"] < 0]
    table = _evidence(None).loc[task].drop([START, BASELINE])
    lines = []
    for method, row in table.sort_values(["seeds", "difference"], key=abs, ascending=False).iterrows():
        if verdict_of(task, row["low"], row["high"]) <= 0 or not cost[task, method] <= _AFFORDABLE_LOSS:
            continue
        harmed = [name for name, loser in losses.index if loser == method and cost[name, method] > _AFFORDABLE_LOSS]
        harm = f". It lost accuracy on {', '.join(harmed)}" if harmed else ""
        measure = MEASURES[SUITE[task].measure]
        lines.append(f"{method}: {gap_text(row)} in {measure} on the task {task}, {row['seeds']:.0f} seeds{harm}")
    if not lines:
        return [f"No method beat GRPO on the task {task}."]
    return [_INTRODUCTION, *lines[:_MOST_NAMED]]


def _evidence(measure: str | None) -> pd.DataFrame:
    """Where a row was tested again, the retest counts: it has more seeds, and none of them was used to pick the row."""
    return read_scorecard(RETEST).table(measure).combine_first(read_scorecard(STUDY).table(measure))
