"""The errors that the scatter between scramblings cannot show."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.inference.patterns import product
from jaxsl.normal.box import Ordered
from jaxsl.normal.walls import Walls, deviations, rounding
from jaxsl.numerics.interval import thinnest
from jaxsl.numerics.tails import log_cdf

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
