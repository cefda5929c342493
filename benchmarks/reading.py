"""The time to read a CSV file of 10⁷ numbers, over that of pandas."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsl
from benchmarks.timing import alternate, spread


def main() -> None:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(50_000, 200)).round(6)).add_prefix("x")
    frame["label"] = rng.choice(["cat", "dog"], len(frame))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.csv"
        frame.to_csv(path, index=False)
        seconds = alternate(
            {"jaxsl": lambda: jaxsl.load_instance(path), "pandas": lambda: pd.read_csv(path)}, 3
        )
    ratios = seconds["jaxsl"][1:] / seconds["pandas"][1:]
    print(f"{spread(seconds['jaxsl'][1:])} s, {spread(ratios)} times pandas")


if __name__ == "__main__":
    main()
