import nbformat
import pytest
from nbclient import NotebookClient

from .processes import ROOT

pytestmark = pytest.mark.examples


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("one_group", "bool(table['EARS'].iloc[0] > table['GRPO'].iloc[0] > 0)"),
        ("agent", "bool(rewards.tail(5).mean() > rewards.head(5).mean() and replayed.summary.max_change.gigpo < 1e-5)"),
        ("process_reward", "bool(0 < paid['rewards/gated_process_reward'].min() and unpaid.eq(0).all())"),
        (
            "own_method",
            "bool(rollouts['mistake_share'].max() > 0 and check.summary['max_change']['mine'] < 1e-5) "
            "and list(comparison['seeds']) == [3, 3] and bool(comparison['seeds_low'].notna().any())",
        ),
    ],
)
def test_a_notebook_runs(tmp_path, name, check):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].outputs[-1].data["text/plain"] == "True"


def test_the_first_experiment_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/first_experiment.ipynb", as_version=4)
    grade = "from trl_shaping.rewards import math_correctness_reward as r; r(['q'], ['Answer: x+x'], answer=['2x'])"
    notebook.cells += [nbformat.v4.new_code_cell(source) for source in ("float(comparison['score']['grpo'])", grade)]
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    grpo, graded = (cell.outputs[-1].data["text/plain"] for cell in notebook.cells[-2:])
    assert (float(grpo) > 0.7, graded) == (True, "[1.0]")
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
