"""What is timed for a job, and the floors that several jobs share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import timed


class Case(NamedTuple):
    """One job on one input.

    Attributes:
        size: the input, in words.
        beside: the peer or the floor, in words.
        theirs: takes what `call` returned, and gives the seconds that the same work takes that way.
    """

    size: str
    call: Callable[[], Any]
    beside: str
    theirs: Callable[[Any], float]


# A job makes its case for a small input, or with True for a large one.
Job = Callable[[bool], Case]


def seconds_of(call: Callable[[], Any]) -> Callable[[Any], float]:
    """Return the `theirs` of a peer whose work does not depend on jaxsl's result."""
    return lambda _: timed(call)[1]


@functools.partial(jax.jit, static_argnums=2)
def _pairs(patterns: jax.Array, weights: jax.Array, count: int) -> jax.Array:
    def pair(_: int, weights: jax.Array) -> jax.Array:
        forces = jnp.matmul(weights, patterns.T, precision="highest")
        return jnp.matmul(forces, patterns, precision="highest")

    return jax.lax.fori_loop(0, count, pair, weights)


def pairs(patterns: Any, chains: int, count: int) -> Callable[[], Any]:
    """Return a call that does so many pairs of bare float32 products. Zeros keep them finite."""
    patterns = jnp.asarray(patterns, jnp.float32)
    return functools.partial(_pairs, patterns, jnp.zeros((chains, patterns.shape[1]), "f4"), count)


def products(patterns: Any, chains: int, count: Callable[[Any], float]) -> Callable[[Any], float]:
    """Return the `theirs` of a floor: as many pairs of products as `count` reads off a result."""
    some = int(np.clip(2e9 / (np.size(patterns) * chains), 4, 1000))
    return lambda result: timed(pairs(patterns, chains, some))[1] / some * float(count(result))


def table(m: int, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return correlated Gaussian columns, with a noisy linear target and logistic labels of ±1."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((m, n)) + 0.5 * rng.standard_normal((m, 1))
    field = x @ rng.standard_normal(n) / n**0.5
    return x, field + rng.standard_normal(m), np.where(field + rng.logistic(size=m) > 0, 1, -1)
