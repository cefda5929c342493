"""Exact samples on real tables: their cost beside NUTS, hopsy, and bare matrix products."""

import argparse
import functools
import resource
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsl
from benchmarks.suite.peers import HOW_TO_INSTALL
from benchmarks.tables.peers import peer_runs
from benchmarks.tables.polytope import polytope
from benchmarks.timing import alternate, machine, spread, timed
from jaxsl.mcmc.diagnostics import mixing
from tests import tables
from tests.cases import sphere
from tests.oracles.fairness import unfairness

_CHAINS, _DRAWS = 64, 200
# A peer's chain that gives fewer effective samples has not mixed, and its cost is a lower bound.
_MIXED = 100
_NUTS = [{"warmup": warmup, "draws": _CHAINS * _DRAWS} for warmup in (300, 1000)]
_HOPSY = [
    {"proposal": proposal, "rounded": rounded, "step": step}
    for proposal, rounded, steps in (
        ("TruncatedGaussian", False, [0]),
        ("BilliardMALA", False, [0.3, 1, 3, 8]),
        ("BilliardAdaptiveMetropolis", False, [0]),
        ("UniformCoordinateHitAndRun", True, [0]),
        ("BilliardWalk", True, [0.3, 1, 3]),
        ("BilliardAdaptiveMetropolis", True, [0]),
    )
    for step in steps
]


def race(name: str, model: jaxsl.Model, instance: jaxsl.Instance, *peer: Any) -> None:
    """Print the cost of an effective sample, ours and the peer's at the best of its settings."""
    run = functools.partial(jaxsl.sample, jax.random.key(0), model, instance)
    runs, found = {}, []
    calls = {
        "draws": lambda: runs.update(draws=run(_CHAINS, draws=_DRAWS)),
        "defaults": lambda: runs.update(defaults=run(512)),
    }
    seconds, result = alternate(calls, 3), runs["defaults"]
    ours = np.median(seconds["draws"][1:]) / float(mixing(runs["draws"].draws).ess)
    for took, draws, trial in peer_runs(*peer, instance, result.weights.mean(axis=0, dtype=float)):
        draws /= np.sqrt(np.mean(draws**2, axis=2, keepdims=True))
        ess = max(float(mixing(draws).ess), 1)
        found.append((took / ess, ess, draws, trial))
    cost, ess, draws, trial = min(found, key=lambda row: row[0])
    bound, default = "≥ " * (ess < _MIXED), np.median(seconds["defaults"][1:]) / 512
    print(f"{name}: {1e3 * ours:.3f} ms; {peer[1]} {bound}{1e3 * cost:.3f} ms, with {trial}")
    print(
        f"  ratio {bound}{cost / ours:.1f}; a chain of a default run takes {1e3 * default:.2f} ms"
    )
    if ess > 2000:
        pieces = draws[:, : draws.shape[1] // 100 * 100].reshape(100, -1, instance.n)
        print(f"  worst gap to the peer: {unfairness(instance, result.weights, pieces):.1f} errors")


def image() -> None:
    """Print the cost of 128 samples of the image-sized table, in pairs of bare products."""
    instance, results = tables.image_sized(), []
    x, w = jnp.asarray(instance.patterns, jnp.float32), jnp.ones((128, instance.n), jnp.float32)
    pair = jax.jit(lambda w, x: (w @ x.T) @ x)

    def run() -> None:
        results.append(jaxsl.sample(jax.random.key(len(results)), sphere(), instance))

    seconds = alternate(
        {"run": run, "pairs": lambda: [timed(lambda: pair(w, x)) for _ in range(50)]}, 3
    )
    for summary in (result.summary(theory=False) for result in results):
        print(summary.ok, "ok", summary.converged, f"{summary.overlap:.4f}", summary.hmc_moves)
    print(f"{spread(50 * (seconds['run'] / seconds['pairs'])[1:], 4)} pairs,", end=" ")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{spread(seconds['run'][1:])} s, a peak of {peak:.2f} GB")


def raw_columns() -> None:
    """200 tables with means of up to 1,000 spreads, each over its standardized twin."""
    ratios, converged = [], 0
    for seed in range(200):
        model, *twins = tables.raw_and_standardized(seed)
        calls = [functools.partial(jaxsl.sample, jax.random.key(seed), model, x) for x in twins]
        seconds = alternate({"raw": calls[0], "standardized": calls[1]}, 3)
        ratios.append(min(seconds["raw"]) / min(seconds["standardized"]))
        summary = calls[0]().summary(False)
        converged += summary.converged and not summary.warnings
    print(
        f"raw columns: {converged} converge with no warning, in", spread(np.array(ratios)), end=""
    )
    print(f" times the time of their twins, and {max(ratios):.2f} at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = "image", "raw", "nuts", "hopsy", "polytope"
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--files", nargs="*", default=(), help="more tables for hopsy")
    parser.add_argument("--peers", type=Path, default=Path(".peers/bin/python"))
    parser.add_argument("--seconds", type=float, default=8, help="for each of hopsy's settings")
    args = parser.parse_args()
    print(machine())
    if "image" in args.parts:
        image()
    if "raw" in args.parts:
        raw_columns()
    if not {"image", "raw"}.issuperset(args.parts) and not args.peers.exists():
        parser.error(f"the peers are not installed; run `{HOW_TO_INSTALL}`")
    cases = {"cancer, raw": tables.cancer(), "cancer, standardized": tables.cancer_standardized()}
    if "nuts" in args.parts:
        logistic = jaxsl.Model(jaxsl.Spherical(), jaxsl.CrossEntropy(0.5, 0.5))
        for name, instance in cases.items():
            race(name, logistic, instance, args.peers, "nuts", _NUTS)
    if "hopsy" in args.parts:
        trials = [trial | {"seconds": args.seconds} for trial in _HOPSY]
        for name, instance in (cases | {x: jaxsl.load_instance(x) for x in args.files}).items():
            race(name, sphere(), instance, args.peers, "hopsy", trials)
    if "polytope" in args.parts:
        polytope(args.peers, 3 * args.seconds)


if __name__ == "__main__":
    main()
