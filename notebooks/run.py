"""Rerun the notebooks in place, and copy the figures that the manual shows into docs/figures.

A notebook's first code cell sets its sizes. The metadata of that cell hold smaller ones under
"reduced", and a cell whose metadata have a "figure" gives its image that name.
"""

import argparse
import base64
import os
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"), key=lambda path: int(path.name.partition("-")[0]))


def execute(path: Path, reduced: bool) -> nbformat.NotebookNode:
    """The notebook after a run in a new kernel. A cell that fails raises its error."""
    notebook = nbformat.read(path, as_version=4)
    if reduced:
        sizes = next(cell for cell in notebook.cells if cell.cell_type == "code")
        sizes.source += "\n" + sizes.metadata["reduced"]
    with tempfile.TemporaryDirectory() as scratch:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        # With a backend such as Agg, the notebook would be saved without its figures.
        inline = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        client.execute(cwd=scratch, env=inline)
    notebook.metadata.pop("widgets", None)
    return notebook


def images(cell: nbformat.NotebookNode) -> list[bytes]:
    """The PNG files among a cell's outputs."""
    shown = (output.get("data", {}) for output in cell.get("outputs", ()))
    return [base64.b64decode(data["image/png"]) for data in shown if "image/png" in data]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    for path in parser.parse_args().notebooks:
        began = time.perf_counter()
        notebook = execute(path, reduced=False)
        nbformat.write(notebook, path)
        for cell in notebook.cells:
            if "figure" in cell.metadata:
                figure = FOLDER.parent / "docs" / "figures" / f"{cell.metadata['figure']}.png"
                figure.write_bytes(images(cell)[0])
        print(f"{path.name}: {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
