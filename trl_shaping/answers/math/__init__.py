"""The maths grader. `verdicts.py` leads through it, and math-verify runs only in `worker.py`."""
