"""Exact samples on real tables: their cost beside NUTS, hopsy, and bare matrix products."""

import argparse
import functools
import json
import resource
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsl
from benchmarks.suite.peers import HOW_TO_INSTALL
from benchmarks.timing import alternate, machine, spread, timed
from jaxsl.models.instance import offsets_of
from jaxsl.sampling.mcmc.mixing import mixing
from tests import tables
from tests.cases import sphere
from tests.exact import signed
from tests.fairness import unfairness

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


def _peer_runs(
    python: Path, peer: str, trials: list[dict[str, Any]], result: jaxsl.Result
) -> Iterator[tuple[float, float, np.ndarray, dict[str, Any]]]:
    """For each trial: seconds an effective sample, the ESS, the draws, and the settings."""
    with tempfile.TemporaryDirectory() as folder:
        start, bounds = result.weights.mean(axis=0, dtype=float), offsets_of(result.instance)
        np.savez(f"{folder}/problem.npz", x=signed(result.instance), bounds=bounds, start=start)
        for trial in trials:
            line = python, Path(__file__).with_name("peer_worker.py"), folder, peer
            done = subprocess.run([*line, json.dumps(trial)], capture_output=True, text=True)
            if done.returncode:
                print(f"  {trial} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
                continue
            draws = np.load(f"{folder}/draws.npy")
            if result.model.prior.on_sphere:
                draws /= np.sqrt(np.mean(draws**2, axis=2, keepdims=True))
            ess = max(mixing(draws).ess, 1)
            yield float(done.stdout.split()[-1]) / ess, ess, draws, trial


def race(name: str, model: jaxsl.Model, instance: jaxsl.Instance, *peer: Any) -> None:
    """Print the cost of an effective sample, ours and the peer's at the best of its settings."""
    run = functools.partial(jaxsl.sample, jax.random.key(0), model, instance)
    calls = {"draws": lambda: run(_CHAINS, draws=_DRAWS), "defaults": lambda: run(512)}
    seconds, result = alternate(calls, 3), calls["defaults"]()
    ours = np.median(seconds["draws"][1:]) / mixing(calls["draws"]().draws).ess
    cost, ess, draws, trial = min(_peer_runs(*peer, result), key=lambda found: found[0])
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = "image", "nuts", "hopsy", "polytope"
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--files", nargs="*", default=(), help="more tables for hopsy")
    parser.add_argument("--peers", type=Path, default=Path(".peers/bin/python"))
    parser.add_argument("--seconds", type=float, default=8, help="for each of hopsy's settings")
    args = parser.parse_args()
    print(machine())
    if "image" in args.parts:
        image()
    if args.parts != ["image"] and not args.peers.exists():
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
    if "polytope" in args.parts:  # rounding it would take hopsy longer than all its trials
        trials = [trial | {"seconds": 4 * args.seconds} for trial in _HOPSY if not trial["rounded"]]
        rng, model = np.random.default_rng(0), jaxsl.Model(jaxsl.Gaussian(), jaxsl.Margin(0))
        instance = jaxsl.Instance(rng.normal(size=(1000, 1000)), offsets=rng.normal(0, 0.3, 1000))
        race("truncated Gaussian", model, instance, args.peers, "hopsy", trials)


if __name__ == "__main__":
    main()
