"""What `trl-shaping eval` prints."""

from typing import Any


def show(table: Any) -> None:
    from ..evaluation.results import MEANS

    print("In per cent, with 95% intervals")
    for task, rows in table.groupby("task", sort=False):
        summary = table.attrs["tasks"].get(task)  # None for an average over tasks
        if summary:
            notes = [f"{summary[key]:.1%} {key.replace('_', ' ')}" for key in ("unreadable", "cut_off") if summary[key]]
            if summary["grader_failures"]:
                notes.append(f"{summary['grader_failures']} could not be graded")
            print(", ".join([f"{task}: {summary['questions']} questions", f"{summary['samples']} samples", *notes]))
        for row in rows.itertuples():
            name = f"  {row.metric}" if summary else task
            if row.metric in MEANS:
                print(f"{name:<14}{row.value:6.3g}  [{row.low:.3g}, {row.high:.3g}], not in per cent")
            else:
                print(f"{name:<14}{100 * row.value:6.1f}  [{100 * row.low:.1f}, {100 * row.high:.1f}]")
    print(f"Saved to {table.attrs['output_dir']}")
