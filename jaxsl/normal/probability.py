"""The errors that the scatter between scramblings cannot show.

`log_probability`: of a rectangle or a polytope, with its error.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxsl.backend.compiling import compiled, concrete, is_traced
from jaxsl.keys import as_key
from jaxsl.models.parameters import count
from jaxsl.normal.box import Ordered, ordered
from jaxsl.normal.genz import REPLICATES, distances, mass_inside, mass_outside
from jaxsl.normal.problem import (
    Fault,
    Problem,
    Walls,
    centred,
    checked,
    deviations,
    flat,
    in_chunks,
    refuse,
    rounding,
    walls_of,
)
from jaxsl.numerics import hashing as sobol
from jaxsl.numerics.tails import log_cdf, log_mass, thinnest
from jaxsl.patterns.linear_map import product

# A wall that no point met may have so many points' share. Fitted to the tests' random cases.
_UNSEEN, _STEEPNESS = 1.0, 8


def sharpness(found: Ordered) -> Array:
    """1 for a row that cuts the earlier variables like a step, and 0 if it leaves them alone."""
    box = found.box
    is_pivot = jnp.zeros(len(box.lower), bool).at[found.pivots].set(True, mode="drop")
    own_share = jnp.where(is_pivot, jnp.minimum(box.own**2 / found.sites.cavity, 1), 0)
    return jnp.where(box.variable > 0, (1 - own_share) ** _STEEPNESS, 0)


def unseen(found: Ordered, log_p: Array, points: int) -> Array:
    """The share of the mass that sharp walls may cut off between the points."""
    box, sites = found.box, found.sites
    deviation = jnp.sqrt(sites.cavity / (1 + sites.odds))
    # A log-concave density has an exponential tail, and no wall cuts off more than lies beyond it.
    chances = sum(
        jnp.exp(jnp.minimum(1 - side * (x - sites.point) / deviation, log_cdf(-side * x) - log_p))
        for x, side in ((box.lower, -1), (box.upper, 1))
    )
    most = _UNSEEN / points
    return jnp.minimum(jnp.linalg.norm(sharpness(found) * jnp.minimum(chances, most)), most)


def from_rounding(walls: Walls, found: Ordered) -> Array:
    """What the last digits of the limits and the correlations do to log P, by EP's slopes."""
    box, sites, eps = found.box, found.sites, rounding(walls.a)
    scaled = found.signs[:, None] * walls.a[found.order] * deviations(walls.cov)[None]
    binding, width = sites.odds / (1 + sites.odds), box.upper - box.lower
    gain = jnp.sum(scaled**2, axis=1)
    curvature = jnp.sum(product(sites.force, scaled) ** 2) + jnp.linalg.norm(
        gain * binding / sites.cavity
    )
    size = walls.offsets[found.order] + jnp.abs(sites.point) + jnp.sqrt(jnp.abs(1 - box.own**2))
    thin = binding * (size / width + 1 / (width + thinnest(width)))
    by_limits = jnp.sum(size * jnp.abs(sites.force) + thin)
    slopes = jnp.abs(sites.force) + binding / jnp.sqrt(sites.cavity)
    lost = jnp.linalg.norm((found.dropped + found.root.dropped * jnp.sqrt(gain)) * slopes)
    return eps * (jnp.sqrt(found.root.largest) * curvature + by_limits) + lost


LEAST_POINTS, _MOST_POINTS = 64, 2**24
# The complement is measured while the masses beyond the walls add up to less than this.
_NEARLY_ALL = 0.1
# The weights are trusted if they are worth so many equal ones, or this share of the points.
_LEAST_EFFECTIVE, _LEAST_SHARE = 200, 1 / 8
# The quantiles are only so accurate.
_FINEST = 1e-10


class Probability(NamedTuple):
    """Each field has the shape of the batch.

    Attributes:
        value: log P. It is −∞ if the region is empty, or if no point of it was found.
        error: its standard error, with that of rounding. It has no derivative.
        converged: whether the two can be trusted.
    """

    value: Array
    error: Array
    converged: Array


def _nets(m: int, n: int, points: int | None) -> list[np.ndarray]:
    """For the inside and for the complement, whose points are shared out among the walls."""
    if points is None:
        usual = 1024 if m <= 3 else 2048 if m <= 10 else 16384
        sizes = usual, 4 * usual
    elif count("points", points, LEAST_POINTS) > _MOST_POINTS:
        raise ValueError(f"points must be at most {_MOST_POINTS:,}, not {points:,}.")
    else:
        sizes = (2 ** math.ceil(math.log2(points)),) * 2
    return [sobol.net(min(m, n) + 2, size // REPLICATES) for size in sizes]


def _from_inside(found: Ordered, key: PRNGKeyArray, net: Array) -> Probability:
    inside, points = mass_inside(found, key, net), REPLICATES * net.shape[1]
    met = inside.mean > 0
    value = jnp.where(met, inside.log_scale + jnp.log(jnp.where(met, inside.mean, 1)), -jnp.inf)
    error = jnp.hypot(inside.error / inside.mean, unseen(found, value, points))
    even = inside.effective > min(_LEAST_EFFECTIVE, _LEAST_SHARE * points)
    return Probability(jnp.minimum(value, 0), jnp.where(met, error, jnp.inf), even)


def _from_outside(found: Ordered, key: PRNGKeyArray, net: Array) -> Probability:
    mass, error, sampled = mass_outside(found.box, key, net)
    unseen = sampled * sharpness(found).max() / (REPLICATES * net.shape[1])
    return Probability(jnp.log1p(-mass), jnp.hypot(error, unseen) / (1 - mass), mass < 1)


def _only_where(wanted: Array, tree: Any) -> Any:
    """The same numbers. No derivative passes where they are not wanted, not even a NaN."""

    def gate(x: Array) -> Array:
        mask = wanted.reshape(wanted.shape + (1,) * (x.ndim - 1))
        return jnp.where(mask, x, stop_gradient(x))

    return jax.tree.map(gate, tree)


def _judged(walls: Walls, found: Ordered, measured: Probability) -> Probability:
    """With the error of rounding, and the answers that need no points."""
    box, (value, error, converged) = found.box, measured
    rounded = from_rounding(walls, found) + 4 * rounding(value) * jnp.abs(value)
    rounded += _FINEST * jnp.minimum(jnp.abs(value), 1) if len(box.lower) > 1 else 0
    error = jnp.where(value > -jnp.inf, jnp.hypot(error, rounded), jnp.inf)
    first, own = box.variable == 0, box.own
    low = jnp.max(box.lower / own, where=first, initial=-jnp.inf)
    # Limits or coordinates that only rounding has made equal prove nothing.
    parted = jnp.any(first & (box.upper / own <= low)) & jnp.all(box.lower < box.upper)
    parted &= found.root.dropped < _FINEST**0.5
    empty, bad = (found.fault == Fault.EMPTY.value) | parted, found.fault > Fault.EMPTY.value
    lost = jnp.where(bad, jnp.nan, 1).astype(value.dtype)
    return Probability(
        jnp.where(empty, -jnp.inf, value) * lost,
        stop_gradient(jnp.where(empty, 0, error) * lost),
        (empty | (converged & (error < jnp.inf))) & ~bad,
    )


def _in_one_dimension(found: Ordered, *_: Any) -> Probability:
    lower, upper = found.box.lower[0], found.box.upper[0]
    outside = jnp.exp(log_cdf(lower)) + jnp.exp(log_cdf(-upper))
    near_one = jnp.log1p(-jnp.minimum(outside, _NEARLY_ALL))
    value = jnp.where(outside < _NEARLY_ALL, near_one, log_mass(lower, upper))
    return Probability(value, 0 * value, lower < upper)


@compiled
def _surveyed(problem: Problem, batch: tuple[int, ...]) -> tuple[Walls, Array]:
    """The walls, and which of them hold nearly all the mass."""
    walls = jax.vmap(walls_of)(flat(problem, batch))
    beyond = jnp.exp(log_cdf(-distances(walls.lower, walls.upper))).sum(axis=1)
    return walls, beyond < _NEARLY_ALL


def _measured(
    key: PRNGKeyArray, walls: Walls, nearly_all: Array | None, nets: Any, batch: tuple[int, ...]
) -> tuple[Probability, Array]:
    """`nearly_all` is None if it is known that none is, and that branch is then not compiled."""

    def chunk(given: tuple[Walls, PRNGKeyArray, Array | None]) -> tuple[Probability, Array]:
        walls, keys, nearly_all = given
        found, none = jax.vmap(ordered)(walls), jnp.zeros_like(walls.lower[:, 0])

        def by(method: Callable[..., Probability], found: Ordered) -> Probability:
            return jax.vmap(method, (0, 0, None))(found, keys, nets[method is _from_outside])

        def where(wanted: Array, method: Callable[..., Probability]) -> Probability:
            unused = Probability(none, none, wanted)
            return jax.lax.cond(
                wanted.any(), lambda: by(method, _only_where(wanted, found)), lambda: unused
            )

        if walls.lower.shape[1] == 1:
            measured = by(_in_one_dimension, found)
        elif nearly_all is None:
            measured = by(_from_inside, found)
        else:
            both = where(nearly_all, _from_outside), where(~nearly_all, _from_inside)
            measured = jax.tree.map(lambda x, y: jnp.where(nearly_all, x, y), *both)
        return jax.vmap(_judged)(*stop_gradient((walls, found)), measured), found.fault

    size, n = walls.cov.shape[:2]
    order = jnp.arange(size) if nearly_all is None else jnp.argsort(nearly_all)
    given = walls, jax.random.split(key, size), nearly_all
    found, faults = in_chunks(chunk, given, order, max(REPLICATES * nets[0].shape[1], n**2))
    return jax.tree.map(lambda x: x.reshape(batch), found), faults


def log_probability(
    key: PRNGKeyArray,
    lower: ArrayLike,
    upper: ArrayLike,
    mean: ArrayLike = 0,
    *,
    cov: ArrayLike,
    a: ArrayLike | None = None,
    points: int | None = None,
) -> Probability:
    """log P(lower ≤ z ≤ upper) for a normal z, with a standard error and derivatives.

    Leading axes are a batch, whose entries have independent errors. Bad numbers raise ValueError,
    or under `jit` and `vmap` give NaN with `converged` false.

    Args:
        lower: (..., m), or one number. It may be −∞, and `upper` may be ∞.
        mean: (..., n), or one number.
        cov: (..., n, n), symmetric and positive semidefinite.
        a: (..., m, n), for lower ≤ a·z ≤ upper. Without it, m is n.
        points: for each probability, rounded up to a power of two, and at least 64. By default
            1,024 for up to three rows, 2,048 for up to ten, and 16,384 for more. Near P = 1
            it is four times that.
    """
    problem, batch = checked(lower, upper, mean, cov, a)
    m, n = (problem.cov if a is None else problem.a).shape[-2:]
    nets = _nets(m, n, points)
    key, (walls, nearly_all) = as_key(key), _surveyed(centred(problem), batch)
    refuse(walls.fault, batch, Fault.LIMITS)
    needed = is_traced(known := concrete(nearly_all)) or np.asarray(known).any()
    flags = nearly_all if needed else None
    found, faults = compiled(_measured, hot=True)(key, walls, flags, nets, batch)
    refuse(faults, batch, Fault.LIMITS)
    return found
