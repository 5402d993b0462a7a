"""What `trl-shaping eval` prints."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def show(table: "pd.DataFrame") -> None:
    from ..evaluation.results import MEANS

    print("In per cent, with 95% intervals")
    for task, rows in table.groupby("task", sort=False):
        # An average over tasks has no summary.
        summary = table.attrs["tasks"].get(task)
        if summary:
            parts = [f"{task}: {summary['questions']} questions", f"{summary['samples']} samples"]
            if summary["unreadable"]:
                parts.append(f"{summary['unreadable']:.1%} unreadable")
            if summary["cut_off"]:
                parts.append(f"{summary['cut_off']:.1%} cut off")
            if summary["grader_failures"]:
                parts.append(f"{summary['grader_failures']} could not be graded")
            print(", ".join(parts))
        for row in rows.itertuples():
            name = f"  {row.metric}" if summary else task
            if row.metric in MEANS:
                print(f"{name:<14}{row.value:6.3g}  [{row.low:.3g}, {row.high:.3g}], not in per cent")
            else:
                print(f"{name:<14}{100 * row.value:6.1f}  [{100 * row.low:.1f}, {100 * row.high:.1f}]")
    print(f"Saved to {table.attrs['output_dir']}")
