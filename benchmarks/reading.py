"""Reading a CSV file: the time over that of pandas, and how time and memory grow with its size."""

import multiprocessing
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsl
from benchmarks.timing import alternate, machine, spread

SHAPES = ((50_000, 200), (1_000_000, 10), (2_000, 5_000))


def write(rows: int, columns: int, path: Path) -> Path:
    """Normal numbers of six decimals, and a word for a label. Ten blocks of rows are alike."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(rows // 10, columns)).round(6).tolist()
    block = "".join(f"{','.join(map(str, x))},{'cat' if x[0] > 0 else 'dog'}\n" for x in numbers)
    path.write_text("".join(f"x{k}," for k in range(columns)) + "label\n" + 10 * block)
    return path


def _added_peak(path: Path) -> int:
    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    jaxsl.load_instance(write(200, 2, path.with_name("tiny.csv")))
    before = peak()
    jaxsl.load_instance(path)
    return peak() - before


def measure(rows: int, columns: int, folder: Path) -> str:
    """One row of the table."""
    whole = write(rows, columns, folder / "whole.csv")
    tenth = write(rows // 10, columns, folder / "tenth.csv")
    calls = {
        "jaxsl": lambda: jaxsl.load_instance(whole),
        "pandas": lambda: pd.read_csv(whole),
        "tenth": lambda: jaxsl.load_instance(tenth),
    }
    ours, theirs, small = (values[1:] for values in alternate(calls, 5).values())
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        peaks = [fresh.apply(_added_peak, [path]) for path in (whole, tenth)]
    cells = spread(ours), spread(ours / theirs), spread(ours / small), f"{np.divide(*peaks):.1f}"
    return f"| {rows} × {columns} | {' | '.join(cells)} | {peaks[0] / 1e3:.0f} |"


def main() -> None:
    print(machine())
    print("| rows × columns | seconds | over pandas | over a tenth: time | and memory | MB |")
    with tempfile.TemporaryDirectory() as folder:
        for rows, columns in SHAPES:
            print(measure(rows, columns, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
