"""Run the suite on every kind of device present. Writes DEVICE.json and DEVICE.png for each."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks.jobs import measure as jobs
from benchmarks.suite import cost, host, memory, one_core, report
from benchmarks.suite.contestants import Arena
from benchmarks.suite.race import race
from benchmarks.suite.sweeps import sweep
from benchmarks.timing import machine

POINTS = ((-2.1, 5.0), (-2.1, 20.0), (0.0, 1.0), (-0.5, 2.0))
PARTS = ("memory", "host", "cost", "races", "one_core", "sweeps", "jobs")


def _sweeps(n: int, chains: int) -> dict[str, list[dict[str, Any]]]:
    base = {"kappa": 0.0, "alpha": 1.0, "n": n, "chains": chains}
    return {
        "n": [base | {"n": size} for size in (n // 4, n // 2, n, 2 * n, 4 * n)],
        "alpha": [base | {"kappa": -2.1, "alpha": alpha} for alpha in (0.5, 2.0, 5.0, 20.0)],
        "chains": [base | {"chains": max(1, k * chains // 8)} for k in (1, 8, 64, 80, 512)],
    }


def measure(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Each part's figures. Memory comes first, while this process holds no accelerator."""
    n, chains, rounds = args.n, args.chains, args.rounds
    if "memory" in args.parts:
        sizes = (2.0, chains), (20.0, chains), (2.0, 10 * chains), (80.0, chains)
        yield "memory", [memory.measure(-2.1, alpha, n, count) for alpha, count in sizes]
    if "host" in args.parts and args.device == "cpu":
        yield "host", host.measure(n, chains, 2 * rounds + 1)
    if "cost" in args.parts:
        yield "cost", [cost.measure(*point, n, chains, 2 * rounds + 1) for point in POINTS]
        yield "tabulated", cost.tabulated(n, chains, 2 * rounds + 1)
    points = [{"kappa": k, "alpha": a, "n": n, "chains": chains} for k, a in POINTS]
    if "races" in args.parts:
        options = rounds, args.peers, args.peer_seconds, lambda name: name not in args.skip
        yield "races", [p | {"contestants": race(Arena(**p), *options)} for p in points]
    if "one_core" in args.parts and args.device == "cpu" and one_core.available():
        yield "one_core", [one_core.measure(point, rounds) for point in points]
    if "sweeps" in args.parts:
        yield "sweeps", {name: sweep(each, rounds) for name, each in _sweeps(n, chains).items()}
    if "jobs" in args.parts:
        rows = []
        for name in (x for x in jobs.JOBS if re.search(args.jobs, x)):
            rows += [_job(name, large, args) for large in (False, True)]
            yield "jobs", rows


def _job(name: str, large: bool, args: argparse.Namespace) -> dict[str, Any]:
    other = {"other": jobs.measure(name, large, args.rounds, args.other)} if args.other else {}
    return {"job": name} | jobs.measure(name, large, args.rounds) | other


def run_here(args: argparse.Namespace) -> None:
    """Measure on one device. The file is written after each part."""
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{args.device}.json"
    jax.config.update("jax_enable_compilation_cache", False)  # compilation is measured too
    results: report.Results = {"format_version": report.FORMAT_VERSION}
    for part, figures in measure(args):
        results |= {"machine": machine(), part: figures}
        path.write_text(json.dumps(results, indent=1, default=float))
        done = figures[-1]["job"] if part == "jobs" else part
        print(f"{args.device}: {done} done", file=sys.stderr)
    report.draw({args.device: results}, path.with_suffix(".png"))
    print(report.tables(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu", "tpu"), help="only this one")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--skip", nargs="+", default=[], help="contestants to leave out, by name")
    parser.add_argument("--jobs", default="", help="only the jobs whose names match this pattern")
    parser.add_argument(
        "--other", type=Path, help="another checkout, to time its jobs beside these"
    )
    parser.add_argument("--n", type=int, default=1001)
    parser.add_argument("--chains", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 100), metavar="2...")
    parser.add_argument(
        "--peers", type=Path, default=Path(".peers/bin/python"), help="their Python"
    )
    parser.add_argument("--peer-seconds", type=float, default=8.0, help="for each, in each round")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that it starts
        jax.config.update("jax_platforms", "cpu")
    if args.device:
        run_here(args)
        return
    # JAX holds on to an accelerator's memory, so even this question goes to another process.
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    for device in dict.fromkeys([subprocess.check_output(ask, text=True).strip(), "cpu"]):
        line = [sys.executable, "-m", "benchmarks.suite", *sys.argv[1:], "--device", device]
        subprocess.run(line, check=True)


if __name__ == "__main__":
    main()
