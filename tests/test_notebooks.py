import nbformat
import pytest

from notebooks.run import NOTEBOOKS, execute, images


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_at_reduced_size_and_draws_its_stored_figures(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    stored, run = (
        [len(images(cell)) for cell in notebook.cells]
        for notebook in (nbformat.read(path, as_version=4), execute(path, reduced=True))
    )
    assert run == stored
    assert any(run)
