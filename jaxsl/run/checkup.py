"""The checks of accuracy and the timings of `jaxsl checkup`, which need only the package."""

import functools
import math
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.judging import judge, mean_overlap
from jaxsl.models.factors import LogBarrier, Margin
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.priors import Binary, Gaussian, Spherical
from jaxsl.models.random import random_instance
from jaxsl.patterns.linear_map import product
from jaxsl.run.sample import sample
from jaxsl.stage import Settings

# A size is timed only if the one before suggests that a run takes less than this many seconds.
_PATIENCE = 20.0
Row = dict[str, str | float]


def _row(name: str, found: float, expected: float, allowed: float) -> Row:
    passed = bool(abs(found - expected) <= allowed)
    return {"check": name, "found": float(found), "expected": float(expected), "passed": passed}


def accuracy(n: int) -> Iterator[Row]:
    """Yield checks of the default device's samples, against closed forms, HMC and float64."""
    key, sphere = jax.random.key(0), Model(Spherical(), Margin(0))
    # With orthogonal rows, each stability is the size of one coordinate of the sphere.
    rows = np.linalg.qr(np.random.default_rng(0).standard_normal((n, n)))[0] * math.sqrt(n)
    size = math.sqrt(n / math.pi) * math.exp(math.lgamma(n / 2) - math.lgamma((n + 1) / 2))
    for name, model, expected in (
        ("HMC on the sphere", sphere, size),
        ("HMC with Gaussian weights", Model(Gaussian(), Margin(0)), math.sqrt(2 / math.pi)),
    ):
        s = sample(key, model, Instance(rows), 128, progress=False).stabilities
        yield _row(f"{name}: mean stability", s.mean(), expected, 3 / math.sqrt(s.size))

    instance = random_instance(key, n, 1.0)
    exact = sample(key, sphere, instance, 256, refine=20, progress=False)
    overlap, error = mean_overlap(exact.weights[exact.ok])
    ways: list[Settings] = [{"precision": "float32"}, {"precision": "bfloat16"}, {"method": "vamp"}]
    for options in ways:
        result = sample(key, sphere, instance, 256, refine=0, progress=False, **options)
        name = f"SL with {next(iter(options.values()))}"
        found = mean_overlap(result.weights[result.ok])[0]
        yield _row(f"{name}: overlap, beside HMC's", found, overlap, 1 / n + 6 * error)
        truth = judge(sphere, result.weights.astype(float), result.stabilities)[0]
        yield _row(f"{name}: share ok, also in float64", float(np.mean(truth & result.ok)), 1, 0.01)
    barrier = Model(Binary(), LogBarrier(2))
    result = sample(key, barrier, random_instance(key, n, 0.4), 128, refine=0, progress=False)
    yield _row("SL on binary weights: share solved", result.solved.mean(), 1, 0.05)


def _seconds(call: Callable[[], object]) -> float:
    """Return the shorter time of two calls, after one that compiles."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return min(times[1:])


@jax.jit
def _ten_pairs(patterns: jax.Array, weights: jax.Array) -> jax.Array:
    """Make ten pairs of bare matrix products, which are the main work of ten AMP iterations."""
    return jax.lax.fori_loop(0, 10, lambda _, w: product(product(w, patterns.T), patterns), weights)


def speed(n: int, sizes: tuple[int, ...]) -> Iterator[Row]:
    """Yield the cost of a default sample at κ = −2.1 and α = 5, for each number of chains.

    The cost is in milliseconds, and in pairs of bare float32 matrix products.
    """
    key, model, each = jax.random.key(0), Model(Spherical(), Margin(-2.1)), 0.0
    instance = random_instance(key, n, 5.0)
    for chains in sizes:
        if each * chains > _PATIENCE:
            return
        run = functools.partial(sample, key, model, instance, chains, progress=False)
        bare = functools.partial(_ten_pairs, instance.patterns, jnp.zeros((chains, n), jnp.float32))
        each, pair = _seconds(run) / chains, _seconds(bare) / 10
        yield {"chains": chains, "ms_a_sample": 1e3 * each, "pairs": each * chains / pair}
