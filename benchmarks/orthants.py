"""log P(every z ≥ b) for correlated normal z: error against time, beside SciPy and botorch.

The covariance has one factor, so the truth is an integral in one dimension.
"""

import argparse
import subprocess
from pathlib import Path

import jax
import numpy as np
from scipy import stats

from benchmarks.timing import machine, timed
from jaxsl.normal import log_probability
from tests.oracles.one_factor import Case

_BOTORCH = """
import sys, time, numpy as np, torch
from botorch.utils.probability import MVNXPB
loadings, bound = torch.tensor(eval(sys.argv[1]), dtype=torch.float64), float(sys.argv[2])
covariance = torch.outer(loadings, loadings) + torch.diag(1 - loadings**2)
bounds = torch.tensor([[bound, np.inf]] * len(loadings), dtype=torch.float64)
began = time.perf_counter()
print(float(MVNXPB(covariance, bounds).solve()), time.perf_counter() - began)
"""


def measure(loadings: np.ndarray, bound: float, peers: Path) -> str:
    """One row: each contestant's root mean square error in log P, and its seconds."""
    n = len(loadings)
    case = Case(loadings, np.full(n, bound), np.full(n, np.inf))
    truth, covariance = case.log_p(), case.cov

    def ours(seed: int) -> float:
        return float(log_probability(jax.random.key(seed), bound, np.inf, cov=covariance).value)

    def scipys(seed: int, points: int) -> float:
        law = stats.multivariate_normal(
            cov=covariance, seed=seed, maxpts=points, abseps=0, releps=0
        )
        with np.errstate(divide="ignore"):
            return float(np.log(law.cdf(np.full(n, -bound))))

    def cell(runs: list[tuple[float, float]]) -> str:
        values, seconds = np.transpose(runs)
        return f"{np.sqrt(np.mean((values - truth) ** 2)):.2g} in {np.median(seconds):.2g} s"

    ours(9)
    runs = [timed(lambda seed=seed: ours(seed)) for seed in range(20)]
    points = int(2e4 * np.median(runs, axis=0)[1] / timed(lambda: scipys(0, 20_000))[1])
    cells = [cell(runs)]
    cells.append(cell([timed(lambda seed=seed: scipys(seed, points)) for seed in range(3)]))
    if peers.exists():
        line = [peers, "-c", _BOTORCH, str(loadings.tolist()), str(bound)]
        cells.append(cell([tuple(map(float, subprocess.check_output(line).split()))]))
    return f"| {n} | {bound:g} | {truth:.1f} | " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(".peers/bin/python"))
    peers = parser.parse_args().peers
    jax.config.update("jax_enable_x64", True)
    print(machine(), "\n| dimensions | b | log P | jaxsl | SciPy | botorch |")
    for n in (20, 100, 500):
        print(measure(np.random.default_rng(0).uniform(-0.8, 0.8, n), 0.0, peers), flush=True)
    for n in (20, 100, 500):
        print(measure(np.full(n, 0.5**0.5), 6.0, peers), flush=True)


if __name__ == "__main__":
    main()
