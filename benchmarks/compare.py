"""Set two result files of the suite side by side, such as a CPU's and a GPU's."""

import argparse
from pathlib import Path

from benchmarks.suite.report import Results, draw, number, read, table


def _times(results: Results) -> dict[str, float]:
    """Return the milliseconds for an independent sample, or for a whole job, by what was run."""
    place = "κ = {kappa:g}, α = {alpha:g}, N = {n}, {chains} chains"
    times = {
        f"{name}{' (lower bound)' * row['lower_bound']}: {place.format(**point)}": row["ms"][1]
        for point in results.get("races", ())
        for name, row in point["contestants"].items()
        if "ms" in row
    }
    sweeps = (row for rows in results.get("sweeps", {}).values() for row in rows)
    for row in results.get("jobs", ()):
        times |= {f"{row['job']}, {row['size']}, {k}": 1e3 * row[k] for k in ("first", "later")}
    return times | {f"SL sweep: {place.format(**row)}": row["ms"][1] for row in sweeps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, type=Path)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/comparison.png"))
    args = parser.parse_args()
    names = [path.stem for path in args.files]
    names = names if names[0] != names[1] else ["first", "second"]
    files = dict(zip(names, map(read, args.files), strict=True))
    for name, results in files.items():
        print(f"{name}: {results['machine']}")
    first, second = map(_times, files.values())
    rows = [
        [run, *map(number, (first[run], second[run], first[run] / second[run]))]
        for run in first
        if run in second
    ]
    print(table(f"run|{names[0]}, ms|{names[1]}, ms|ratio", rows))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    draw(files, args.out)


if __name__ == "__main__":
    main()
