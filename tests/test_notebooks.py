import os

import nbformat
import pytest
from nbclient import NotebookClient

from .processes import ROOT

pytestmark = pytest.mark.examples

# These statements run after a notebook's last cell, and check the answer that it gave.
CHECKS = {
    "one_group": ["assert table['EARS'].iloc[0] > table['GRPO'].iloc[0] > 0"],
    "agent": [
        "assert rewards.tail(5).mean() > rewards.head(5).mean()",
        "assert replayed.summary['max_change']['gigpo'] < 1e-5",
    ],
    "process_reward": [
        "assert paid['min'][1] > 0",
        "assert set(paid['max'].drop(1)) == {0}",
    ],
    "own_method": [
        "assert rollouts['mistake_share'].max() > 0",
        "assert check.summary['max_change']['mine'] < 1e-5",
        "assert list(comparison['seeds']) == [3, 3]",
        "assert comparison['seeds_low'].notna().any()",
    ],
    "first_experiment": [
        "assert comparison['score']['grpo'] > 0.7",
        # The maths grader starts a process of its own, which must also work under a kernel.
        "from trl_shaping.rewards import math_correctness_reward",
        "assert math_correctness_reward(['q'], ['Answer: x+x'], answer=['2x']) == [1]",
    ],
    "diagnose_and_cure": [
        "assert diagnosis.troubles[0] == 'reward_hacking'",
        "assert 'reward_hacking' not in second_diagnosis.troubles",
        "assert hacked[correctness].iloc[-1] < 0 < 0.5 < mended[correctness].iloc[-1]",
    ],
}


@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_runs_from_the_wheel_and_ends_with_its_answer(file, after_quickstart, users_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(after_quickstart / "site"), prepend=os.pathsep)
    notebook = nbformat.read(file, as_version=4)
    last = notebook.cells[-1]
    speed_up = f"import runpy; runpy.run_path({str(ROOT / 'tests/overhead.py')!r})['skip_repeated_work']()"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(speed_up))
    notebook.cells.append(nbformat.v4.new_code_cell("\n".join(CHECKS[file.stem])))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": users_folder}}).execute()
    shown = last.outputs[-1].data
    assert "image/png" in shown or "<table" in shown["text/html"]
