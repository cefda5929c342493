"""A truncated Gaussian with N = M = 1000, beside hopsy.

hopsy gives too few effective samples for the least ESS over directions to be known. So both sides
are judged by their autocorrelation time averaged over all directions.
"""

from pathlib import Path

import jax
import numpy as np

import jaxsl
from benchmarks.suite.correlation import correlation_time
from benchmarks.tables.peers import peer_runs
from benchmarks.timing import timed

_TRIALS = [
    {"proposal": proposal, "rounded": False, "step": step}  # rounding takes longer than all trials
    for proposal, steps in (
        ("TruncatedGaussian", [0]),
        ("BilliardMALA", [3, 10, 20, 40]),
        ("BilliardAdaptiveMetropolis", [0]),
    )
    for step in steps
]


def polytope(python: Path, seconds: float) -> None:
    """Print each side's milliseconds for an effective sample, and its mean square weight."""
    rng, model = np.random.default_rng(0), jaxsl.Model(jaxsl.Gaussian(), jaxsl.Margin(0))
    instance = jaxsl.Instance(rng.normal(size=(1000, 1000)), offsets=rng.normal(0, 0.3, 1000))
    result, took = timed(lambda: jaxsl.sample(jax.random.key(0), model, instance, 64, draws=200))
    variance = result.draws.var(axis=(0, 1), dtype=float).mean()

    def report(name: object, took: float, draws: np.ndarray) -> float:
        draws = draws[:, :: 1 + draws.shape[1] // 1000]
        time, mixed = correlation_time(draws, 1 - variance)
        cost = 1e3 * took * time / draws[..., 0].size
        print(f"{name}: {'' if mixed else '≥ '}{cost:.3g} ms, <w²> = {np.mean(draws**2):.3f}")
        return cost

    ours = report("jaxsl, with its compilation and warm-up", took, result.draws)
    trials = [trial | {"seconds": seconds} for trial in _TRIALS]
    for took, draws, trial in peer_runs(
        python, "hopsy", trials, instance, result.weights[0].astype(float)
    ):
        print(f"  ratio {report(trial, took, draws) / ours:.0f}", flush=True)
