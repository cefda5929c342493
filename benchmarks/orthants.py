"""log P(every z ≥ b) for correlated normal z: error against time, beside SciPy and botorch.

The covariance has one factor, so the truth is an integral in one dimension.
"""

import argparse
import subprocess
from pathlib import Path

import jax
import numpy as np
from scipy import special, stats

import jaxsl
from benchmarks.timing import machine, timed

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
    n, t = len(loadings), np.linspace(-8, 16, 12001)
    terms = special.log_ndtr((np.outer(t, loadings) - bound) / np.sqrt(1 - loadings**2)).sum(axis=1)
    truth = special.logsumexp(terms + stats.norm.logpdf(t)) + np.log(t[1] - t[0])
    covariance = np.outer(loadings, loadings) + np.diag(1 - loadings**2)
    instance = jaxsl.Instance(n**0.5 * np.linalg.cholesky(covariance), offsets=np.full(n, bound))
    model = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Margin(0))

    def ours(seed: int) -> float:
        return jaxsl.evidence(jax.random.key(seed), model, instance).log_z

    def scipys(seed: int, points: int) -> float:
        law = stats.multivariate_normal(
            cov=covariance, seed=seed, maxpts=points, abseps=0, releps=0
        )
        with np.errstate(divide="ignore"):
            return float(np.log(law.cdf(np.full(n, -bound))))

    def cell(runs: list[tuple[float, float]]) -> str:
        values, seconds = np.transpose(runs)
        return f"{np.sqrt(np.mean((values - truth) ** 2)):.2g} in {np.median(seconds):.2g} s"

    estimate = jaxsl.evidence(jax.random.key(9), model, instance).estimate
    runs = [timed(lambda seed=seed: ours(seed)) for seed in range(3)]
    points = int(2e4 * np.median(runs, axis=0)[1] / timed(lambda: scipys(0, 20_000))[1])
    cells = [cell(runs), f"{abs(estimate - truth):.2g}"]
    cells.append(cell([timed(lambda seed=seed: scipys(seed, points)) for seed in range(3)]))
    if peers.exists():
        line = [peers, "-c", _BOTORCH, str(loadings.tolist()), str(bound)]
        cells.append(cell([tuple(map(float, subprocess.check_output(line).split()))]))
    return f"| {n} | {bound:g} | {truth:.1f} | " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(".peers/bin/python"))
    peers = parser.parse_args().peers
    print(machine(), "\n| dimensions | b | log P | jaxsl | its estimate | SciPy | botorch |")
    for n in (20, 100, 500):
        print(measure(np.random.default_rng(0).uniform(-0.8, 0.8, n), 0.0, peers), flush=True)
    for n in (20, 100, 500):
        print(measure(np.full(n, 0.5**0.5), 6.0, peers), flush=True)


if __name__ == "__main__":
    main()
