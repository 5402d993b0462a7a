"""`trl-shaping sweep`."""

import argparse
import sys
from collections.abc import Sequence


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--config", required=True, metavar="FILE", help="The sweep's YAML file.")
    add_plan_flags(parser)
    add("--dry_run", action="store_true", help="List the jobs and their states, and check their configs.")
    add("--jobs", type=int, default=1, help="How many runs at once, on a CPU or on one GPU.")
    add("--accelerate", action="store_true", help="Train through `accelerate launch`.")
    add("--accelerate_config", metavar="FILE", help="Train through `accelerate launch` with this config.")
    add("--accelerate_args", default="", help="Further arguments for it, as in --accelerate_args='--num_processes 2'.")
    options = parser.parse_args(arguments)
    from ..experiments import sweep

    table = sweep(**vars(options))
    # Several runs may share a job, such as one fine-tuning.
    jobs = table.drop_duplicates("folder")
    if options.dry_run:
        for job in jobs.itertuples():
            reason = f", because {job.reason}" if job.reason else ""
            print(f"{job.command:<13}{job.folder}: {job.state}{reason}")
    runs = len(table.drop_duplicates(["labels", "seed"]))
    finished = (jobs["state"] == "finished").sum()
    print(f"{runs} run(s) in {len(jobs)} job(s), of which {finished} are finished")
    failed = jobs[jobs["state"] == "failed"]
    if len(failed):
        print(f"\n{len(failed)} job(s) failed, and what needs them was not run:", file=sys.stderr)
        for job in failed.itertuples():
            print(f"  {job.folder}: {job.reason}", file=sys.stderr)
        raise SystemExit(1)
    if options.dry_run and (jobs["state"] == "cannot run").any():
        raise SystemExit(1)
    if not options.dry_run:
        print(f"`trl-shaping compare {options.config}` prints the table.")


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="LABEL", help="Only the runs with these labels.")
    add("--seeds", nargs="+", type=int, help="In place of the config's.")
    add("--output_dir", help="In place of the config's.")
    add(
        "--set", metavar="MAPPING", help="Settings for every run, such as '{max_steps: 10, eval: {max_questions: 50}}'."
    )
    add("--dataset_path", help="A folder with local copies of the known tasks.")
