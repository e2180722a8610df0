"""The example notebooks run, and print what their prose says."""

from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "examples").glob("*.ipynb"))

# Run as a last cell, so they see the notebook's variables.
CLAIMS = {
    "breast_cancer": """
assert selection.best_n_components == 2
assert selection.table["aic"].argmin() == 2 and selection.table["icl"].argmin() == 0
assert model.means_.ravel().round(2).tolist() == [2.54, 2.98]
assert "disagreement" in model.summary().concerns
check = plot.FitCheckDisplay.from_estimator(model, log_radius)
assert (check.distances_[[0, 2]] > check.limit_).all()
assert round(matches.mean(), 2) == 0.92
""",
    "star_cluster": """
assert selection.best_n_components == 2
stds = np.sqrt(np.diag(model.covariances_[1]))
assert (abs(stds - [0.15, 0.15, 0.05]) < 3 * model.standard_errors_["stds"][1]).all()
assert parallax.weights_[1] > 0.5
right = plot.FitCheckDisplay.from_estimator(model, stars, component=1)
assert right.distances_.max() < right.limit_ < check.distances_.max()
""",
    "unidentified_regression": """
assert {"rival", "solutions", "disagreement"} <= set(model.summary().concerns)
assert sorted(solutions["coef"][:2].round().ravel()) == [-3, -2, 2, 3]
assert len(warm.bootstrap_solutions_["share"]) == 1
assert not {"rival", "solutions"} & set(identified.summary().concerns)
""",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebook_runs_and_its_claims_hold(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit it without outputs"
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
