"""One problem as walls about a standard normal, each at its distance in standard deviations."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxsl.inference.patterns import product
from jaxsl.normal.problem import Fault, Problem
from jaxsl.numerics.interval import far
from jaxsl.status import first_of

# Of the largest eigenvalue, in units of the rounding: what counts as 0.
_ZERO = 4
# What a covariance may be off by, as a share of its scale, in float32 and in float64.
_ASYMMETRY, _NEGATIVE = {4: 1e-3, 8: 1e-7}, {4: 1e-5, 8: 1e-10}


def rounding(like: Array) -> float:
    """The gap between 1 and the next number of this precision."""
    return float(jnp.finfo(like.dtype).eps)


class Walls(NamedTuple):
    """lower ≤ a·x ≤ upper, where x has the mean 0 and this covariance, and a·x the variances 1.

    A row of no variance is 0, and has no limits. Nor has any row if the region is empty.

    Attributes:
        offsets: the size of the mean that was taken off the limits, which sets their rounding.
    """

    lower: Float[Array, "*batch m"]
    upper: Float[Array, "*batch m"]
    cov: Float[Array, "*batch n n"]
    a: Float[Array, "*batch m n"]
    offsets: Float[Array, "*batch m"]
    fault: Array


class Root(NamedTuple):
    """cov = root·rootᵀ.

    Attributes:
        largest: the largest eigenvalue of the correlations.
        dropped: the deviation that may be lost where an eigenvalue was taken for 0.
    """

    root: Float[Array, "n n"]
    largest: Array
    dropped: Array
    indefinite: Array


def deviations(cov: Float[Array, "n n"]) -> Array:
    """Of each coordinate, with no derivative."""
    return jnp.sqrt(jnp.abs(jnp.diag(stop_gradient(cov))))


def _fault(problem: Problem, empty: Array) -> Array:
    lower, upper, mean, cov, a = problem
    scales = jnp.outer(deviations(cov), deviations(cov))
    return first_of(
        (jnp.isnan(lower).any() | jnp.isnan(upper).any(), Fault.LIMITS),
        (~jnp.isfinite(mean).all(), Fault.MEAN),
        (~jnp.isfinite(cov).all(), Fault.COV),
        (~jnp.isfinite(a).all(), Fault.A),
        ((jnp.abs(cov - cov.T) > _ASYMMETRY[cov.dtype.itemsize] * scales).any(), Fault.ASYMMETRIC),
        (((scales == 0) & (cov != 0)).any(), Fault.INDEFINITE),
        (empty, Fault.EMPTY),
        otherwise=Fault.NONE,
    )


def walls_of(problem: Problem) -> Walls:
    """It has derivatives, which are 0 at an infinite limit."""
    lower, upper, mean, cov, a = problem
    cov, centre, reach = (cov + cov.T) / 2, product(a, mean), far(mean)
    variance = jnp.sum(product(a, cov) * a, axis=1)
    fixed = variance <= _ZERO * rounding(a) * product(a**2, deviations(cov) ** 2)
    empty = jnp.where(fixed, (centre < lower) | (centre > upper), lower >= upper).any()
    scale = jnp.sqrt(jnp.where(fixed, 1, variance))

    def distance(limit: Array, side: int) -> Array:
        absent = fixed | empty | (side * limit > reach**2)
        found = (jnp.where(absent, 0, limit) - centre) / scale
        return jnp.where(absent, side * reach, jnp.clip(found, -reach, reach))

    a = jnp.where(fixed[:, None], 0, a / scale[:, None])
    offsets = stop_gradient(product(jnp.abs(a), jnp.abs(mean)))
    return Walls(distance(lower, -1), distance(upper, 1), cov, a, offsets, _fault(problem, empty))


def root_of(cov: Float[Array, "n n"]) -> Root:
    """From the eigenvalues of the correlations, so that no unit of a coordinate hides another."""
    scales = deviations(cov)
    units = jnp.where(scales > 0, scales, 1)
    values, axes = jnp.linalg.eigh(
        cov / jnp.outer(units, units) + jnp.diag(jnp.where(scales > 0, 0, 1)).astype(cov.dtype)
    )
    zero = _ZERO * rounding(cov) * values[-1]
    kept = values > zero
    return Root(
        scales[:, None] * axes * jnp.sqrt(jnp.where(kept, values, 0))[None],
        values[-1],
        jnp.where(kept[0], 0, jnp.sqrt(jnp.maximum(zero, -values[0]))),
        values[0] < -_NEGATIVE[cov.dtype.itemsize] * values[-1],
    )
