"""The time to read a CSV file of 10⁷ numbers, over that of pandas."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsl
from benchmarks.timing import alternate, spread

SHAPES = ((50_000, 200), (1_000_000, 10), (2_000, 5_000))


def measure(rows: int, columns: int, path: Path) -> str:
    """One row of the table."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, columns)).round(6)).add_prefix("x")
    frame.assign(label=rng.choice(["cat", "dog"], rows)).to_csv(path, index=False)
    seconds = alternate(
        {"jaxsl": lambda: jaxsl.load_instance(path), "pandas": lambda: pd.read_csv(path)}, 5
    )
    ours, theirs = (values[1:] for values in seconds.values())
    return f"| {rows} × {columns} | {spread(ours)} | {spread(ours / theirs)} |"


def main() -> None:
    print("| rows × columns | seconds | over pandas |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for rows, columns in SHAPES:
            print(measure(rows, columns, Path(folder) / "data.csv"), flush=True)


if __name__ == "__main__":
    main()
