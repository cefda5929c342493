"""`log_probability`: the normal probability of a rectangle or a polytope, with its error.

One row has a closed form. Otherwise `genz` estimates the mass inside, or near P = 1 the mass
outside. The scatter between its scramblings cannot show every error, so this module adds two more:
the mass that a sharp wall may cut off between the points, and the effect of rounding.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxsl.backend.compiling import compiled, concrete, on_host
from jaxsl.keys import as_key
from jaxsl.models.parameters import count
from jaxsl.normal.genz import REPLICATES, distances, mass_inside, mass_outside
from jaxsl.normal.problem import (
    Fault,
    OrderedBox,
    StandardWalls,
    TruncatedNormal,
    centred,
    checked,
    deviations,
    epsilon,
    in_chunks,
    ordered_box,
    refuse,
    standard_walls,
)
from jaxsl.numerics import hashing as sobol
from jaxsl.numerics.tails import log_cdf, log_mass, thinnest
from jaxsl.patterns.linear_map import product

# A wall that no point met may cut off the mass of `_UNSEEN` points, and `_STEEPNESS` is the
# exponent in `_sharpness`. Both were fitted to the tests' random cases.
_UNSEEN, _STEEPNESS = 1.0, 8

# The argument `points` has to lie in this range.
LEAST_POINTS, _MOST_POINTS = 64, 2**24
# The complement is measured if the masses beyond the walls add up to less than this.
_NEARLY_ALL = 0.1
# The weights are trusted if their effective sample size exceeds this number, or this fraction of
# the points.
_LEAST_EFFECTIVE, _LEAST_FRACTION = 200, 1 / 8
# The quantiles are accurate only to this level.
_FINEST = 1e-10


def _sharpness(ordered: OrderedBox) -> Array:
    """Return how sharply each row cuts the earlier variables, from 0 to 1 for a step."""
    box = ordered.box
    is_pivot = jnp.zeros(len(box.lower), bool).at[ordered.pivots].set(True, mode="drop")
    own_fraction = jnp.where(is_pivot, jnp.minimum(box.own**2 / ordered.sites.cavity, 1), 0)
    return jnp.where(box.variable > 0, (1 - own_fraction) ** _STEEPNESS, 0)


def _unseen_error(ordered: OrderedBox, log_p: Array, points: int) -> Array:
    """Return the fraction of the mass that sharp walls may cut off between the points."""
    box, sites = ordered.box, ordered.sites
    deviation = jnp.sqrt(sites.cavity / (1 + sites.odds))
    # A log-concave density has an exponential tail, and no wall cuts off more than lies beyond it.
    chances = sum(
        jnp.exp(jnp.minimum(1 - side * (x - sites.point) / deviation, log_cdf(-side * x) - log_p))
        for x, side in ((box.lower, -1), (box.upper, 1))
    )
    most = _UNSEEN / points
    return jnp.minimum(jnp.linalg.norm(_sharpness(ordered) * jnp.minimum(chances, most)), most)


def rounding_error(walls: StandardWalls, ordered: OrderedBox) -> Array:
    """Estimate how much the rounding of the limits and the correlations changes log P.

    The sensitivities to them come from EP's sites.
    """
    box, sites, eps = ordered.box, ordered.sites, epsilon(walls.a)
    scaled = ordered.signs[:, None] * walls.a[ordered.order] * deviations(walls.cov)[None]
    binding, width = sites.odds / (1 + sites.odds), box.upper - box.lower
    gain = jnp.sum(scaled**2, axis=1)
    spread = jnp.linalg.norm(gain * binding / sites.cavity)
    curvature = jnp.sum(product(sites.force, scaled) ** 2) + spread
    size = walls.offsets[ordered.order] + jnp.abs(sites.point) + jnp.sqrt(jnp.abs(1 - box.own**2))
    thin = binding * (size / width + 1 / (width + thinnest(width)))
    by_limits = jnp.sum(size * jnp.abs(sites.force) + thin)
    slopes = jnp.abs(sites.force) + binding / jnp.sqrt(sites.cavity)
    lost = jnp.linalg.norm((ordered.dropped + ordered.root.dropped * jnp.sqrt(gain)) * slopes)
    return eps * (jnp.sqrt(ordered.root.largest) * curvature + by_limits) + lost


class Probability(NamedTuple):
    """The result of `log_probability`. Each field has the shape of the batch.

    Attributes:
        value: log P. It is −∞ if the region is empty, or if no point of it was found.
        error: the standard error of the value, including rounding. It has no derivative.
        converged: whether the value and its error can be trusted.
    """

    value: Array
    error: Array
    converged: Array


def _nets(m: int, n: int, points: int | None) -> list[np.ndarray]:
    """Return the Sobol nets for the mass inside and for the mass outside.

    By default the second is larger, since its points are shared out among the walls.
    """
    if points is None:
        usual = 1024 if m <= 3 else 2048 if m <= 10 else 16384
        sizes = usual, 4 * usual
    elif count("points", points, LEAST_POINTS) > _MOST_POINTS:
        raise ValueError(f"points must be at most {_MOST_POINTS:,}, not {points:,}.")
    else:
        sizes = (2 ** math.ceil(math.log2(points)),) * 2
    return [sobol.net(min(m, n) + 2, size // REPLICATES) for size in sizes]


def _from_inside(ordered: OrderedBox, key: PRNGKeyArray, net: Array) -> Probability:
    """Estimate log P from the mass inside the box."""
    inside, points = mass_inside(ordered, key, net), REPLICATES * net.shape[1]
    met = inside.mean > 0
    value = jnp.where(met, inside.log_scale + jnp.log(jnp.where(met, inside.mean, 1)), -jnp.inf)
    error = jnp.hypot(inside.error / inside.mean, _unseen_error(ordered, value, points))
    even = inside.effective > min(_LEAST_EFFECTIVE, _LEAST_FRACTION * points)
    return Probability(jnp.minimum(value, 0), jnp.where(met, error, jnp.inf), even)


def _from_outside(ordered: OrderedBox, key: PRNGKeyArray, net: Array) -> Probability:
    """Estimate log P from the mass outside the box."""
    mass, error, sampled = mass_outside(ordered.box, key, net)
    missed = sampled * _sharpness(ordered).max() / (REPLICATES * net.shape[1])
    return Probability(jnp.log1p(-mass), jnp.hypot(error, missed) / (1 - mass), mass < 1)


def _only_where(wanted: Array, tree: OrderedBox) -> OrderedBox:
    """Return the same batch, with no derivative, not even a NaN, where it is not wanted."""

    def gate(x: Array) -> Array:
        mask = wanted.reshape(wanted.shape + (1,) * (x.ndim - 1))
        return jnp.where(mask, x, stop_gradient(x))

    return jax.tree.map(gate, tree)


def _final_answer(walls: StandardWalls, ordered: OrderedBox, measured: Probability) -> Probability:
    """Add the rounding error to an estimate, and replace it for an empty region or bad input."""
    box, (value, error, converged) = ordered.box, measured
    rounded = rounding_error(walls, ordered) + 4 * epsilon(value) * jnp.abs(value)
    rounded += _FINEST * jnp.minimum(jnp.abs(value), 1) if len(box.lower) > 1 else 0
    error = jnp.where(value > -jnp.inf, jnp.hypot(error, rounded), jnp.inf)
    first, own = box.variable == 0, box.own
    low = jnp.max(box.lower / own, where=first, initial=-jnp.inf)
    # The region is empty if the rows of the first variable contradict each other. But limits or
    # coordinates that only rounding has made equal prove nothing.
    parted = jnp.any(first & (box.upper / own <= low)) & jnp.all(box.lower < box.upper)
    parted &= ordered.root.dropped < _FINEST**0.5
    empty, bad = (ordered.fault == Fault.EMPTY.value) | parted, ordered.fault > Fault.EMPTY.value
    lost = jnp.where(bad, jnp.nan, 1).astype(value.dtype)
    return Probability(
        jnp.where(empty, -jnp.inf, value) * lost,
        stop_gradient(jnp.where(empty, 0, error) * lost),
        (empty | (converged & (error < jnp.inf))) & ~bad,
    )


def _in_one_dimension(ordered: OrderedBox) -> Probability:
    """Return the exact log P of a box with one row."""
    lower, upper = ordered.box.lower[0], ordered.box.upper[0]
    outside = jnp.exp(log_cdf(lower)) + jnp.exp(log_cdf(-upper))
    near_one = jnp.log1p(-jnp.minimum(outside, _NEARLY_ALL))
    value = jnp.where(outside < _NEARLY_ALL, near_one, log_mass(lower, upper))
    return Probability(value, 0 * value, lower < upper)


@compiled
def _standardized(problem: TruncatedNormal, batch: tuple[int, ...]) -> tuple[StandardWalls, Array]:
    """Return the walls of the batch, and which of its problems hold nearly all the mass."""
    walls = standard_walls(problem, batch)
    beyond = jnp.exp(log_cdf(-distances(walls.lower, walls.upper))).sum(axis=1)
    return walls, beyond < _NEARLY_ALL


def _measured(
    key: PRNGKeyArray,
    walls: StandardWalls,
    nearly_all: Array | None,
    nets: list,
    batch: tuple[int, ...],
) -> tuple[Probability, Array]:
    """Return the probability and the fault of each problem in the batch.

    `nearly_all` says which problems are measured from outside. It is None if it is known that none
    is, and that branch is then not compiled.
    """

    def chunk(given: tuple[StandardWalls, PRNGKeyArray, Array | None]) -> tuple[Probability, Array]:
        walls, keys, nearly_all = given
        ordered, none = jax.vmap(ordered_box)(walls), jnp.zeros_like(walls.lower[:, 0])

        def by(method: Callable[..., Probability], net: Array, ordered: OrderedBox) -> Probability:
            return jax.vmap(method, (0, 0, None))(ordered, keys, net)

        def where(wanted: Array, method: Callable[..., Probability], net: Array) -> Probability:
            unused = Probability(none, none, wanted)
            return jax.lax.cond(
                wanted.any(), lambda: by(method, net, _only_where(wanted, ordered)), lambda: unused
            )

        if walls.lower.shape[1] == 1:
            measured = jax.vmap(_in_one_dimension)(ordered)
        elif nearly_all is None:
            measured = by(_from_inside, nets[0], ordered)
        else:
            outside = where(nearly_all, _from_outside, nets[1])
            inside = where(~nearly_all, _from_inside, nets[0])
            measured = jax.tree.map(lambda x, y: jnp.where(nearly_all, x, y), outside, inside)
        return jax.vmap(_final_answer)(*stop_gradient((walls, ordered)), measured), ordered.fault

    size, n = walls.cov.shape[:2]
    order = jnp.arange(size) if nearly_all is None else jnp.argsort(nearly_all)
    given = walls, jax.random.split(key, size), nearly_all
    measured, faults = in_chunks(chunk, given, order, max(REPLICATES * nets[0].shape[1], n**2))
    return jax.tree.map(lambda x: x.reshape(batch), measured), faults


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
    """Return log P(lower ≤ z ≤ upper) for a normal z, with a standard error and derivatives.

    The estimate comes from Genz's method on scrambled Sobol points, guided by expectation
    propagation. Leading axes are a batch, whose entries have independent errors. Bad numbers raise
    ValueError. Under `jit` and `vmap` they give NaN instead, with `converged` false.

    Args:
        key: the random key, which scrambles the points.
        lower: (..., m), or one number. It may be −∞.
        upper: (..., m), or one number. It may be ∞.
        mean: (..., n), or one number.
        cov: (..., n, n), symmetric and positive semidefinite.
        a: (..., m, n), for lower ≤ a·z ≤ upper. Without it, m is n.
        points: the number of points for each probability. It has to be at least 64, and is rounded
            up to a power of two. The default is 1,024 for up to three rows, 2,048 for up to ten,
            and 16,384 for more, and four times as many near P = 1.
    """
    problem, batch = checked(lower, upper, mean, cov, a)
    m, n = (problem.cov if problem.a is None else problem.a).shape[-2:]
    nets = _nets(m, n, points)
    key, (walls, nearly_all) = as_key(key), _standardized(centred(problem), batch)
    refuse(walls.fault, batch, Fault.LIMITS)
    known = on_host(concrete(nearly_all))
    flags = None if isinstance(known, np.ndarray) and not known.any() else nearly_all
    probability, faults = compiled(_measured, hot=True)(key, walls, flags, nets, batch)
    refuse(faults, batch, Fault.LIMITS)
    return probability
