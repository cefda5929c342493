"""Constants that were fitted to the share of chains that are solved, or of runs that converge."""

from typing import Any

import jax
import numpy as np

import jaxsl
from benchmarks.constants.scan import Rows, schedules, values_of
from jaxsl import theory
from jaxsl.inference import drift
from jaxsl.sl import algorithm as loop
from jaxsl.theory import design as soft_threshold
from tests.cases import diluted

_HEADS = "", "solved of 96", "without the last flips", "iterations"


def _solved(factor: jaxsl.Factor, n: int, alpha: float, **options: Any) -> list[int]:
    model, counts = jaxsl.Model(jaxsl.Binary(), factor), []
    for key in map(jax.random.key, range(4)):
        result = jaxsl.sample(key, model, jaxsl.random_instance(key, n, alpha), 24, **options)
        found = result.summary(theory=False)
        counts.append((found.solved, found.solved - found.repaired, found.iterations / 4))
    return np.sum(counts, axis=0).astype(int).tolist()


def binary_schedule() -> Rows:
    """The barrier at N = 1001 and α = 0.68, under other schedules and floors of the variance."""
    case = jaxsl.LogBarrier(2), 1001, 0.68
    others = {"steps": (30, 120), "damping": (0.1, 0.5), "min_iterations": (2,), "curvature": (3,)}
    yield _HEADS
    for label, tried in schedules(**others):
        yield label, *_solved(*case, schedule=tried)
    for constant in (
        (drift, "_LEAST_UNDECIDED", 0.02, 1.0),
        (drift, "_FROZEN_VARIANCE", 0.005),
        (loop, "_UNDECIDED", 0.003),
    ):
        for label in values_of(*constant):
            yield label, *_solved(*case)


def longest_delay() -> Rows:
    """The potential with the highest threshold, at N = 4001 and α = 0.68."""
    yield _HEADS
    for label in values_of(loop, "_LONGEST_DELAY", 0.03, 0.1, 1.0):
        yield label, *_solved(jaxsl.designed_potential(), 4001, 0.68)


def caution() -> Rows:
    """Potentials designed anew for N = 4001, at α = 0.7. Each takes minutes."""
    yield *_HEADS, "threshold"
    for label in values_of(soft_threshold, "_CAUTION", 1.0, 9.0):
        design = theory.design_potential(jaxsl.Binary(), n=4001)
        yield label, *_solved(design.factor, 4001, 0.7), f"{design.threshold:.4f}"


def amp_damping() -> Rows:
    """Runs of `amp` that converge, of eight, with `Diluted(h, 1)` at N = 1000 and α = 1."""
    instances = [jaxsl.random_instance(jax.random.key(seed), 1000, 1.0) for seed in range(8)]
    fields = 2.0, 3.5, 5.0

    def converged(h: float, damping: float) -> int:
        return sum(bool(jaxsl.amp(diluted(h), x, damping=damping).converged) for x in instances)

    yield "damping", *(f"h = {h}" for h in fields)
    for damping in (0.0, 0.2, 0.5, 0.7):
        yield damping, *(converged(h, damping) for h in fields)
