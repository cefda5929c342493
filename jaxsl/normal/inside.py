"""The mass inside a box, with each variable drawn between its own walls.

EP's sites stand in for the walls to come (Lindsten, Helske and Vihola, arXiv 1901.02374). That
leaves nearly equal weights, but too few draws in the tails. So a quarter of the points see only the
sites' slopes, as in minimax tilting (Botev, arXiv 1603.04166). Dividing by the mean share of the
first guide in the mixture takes out the noise that those would add.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, PRNGKeyArray

from jaxsl.inference.patterns import product
from jaxsl.normal.average import Average, Points, average, crowded
from jaxsl.normal.box import Box, Ordered
from jaxsl.normal.sweep import Guide, sweep, with_room
from jaxsl.numerics.interval import log_mass

_WIDE = 0.25
# The points are crowded in so many dimensions or fewer.
_MOST_CROWDED = 3


class Guides(NamedTuple):
    """Variable k is normal about near[k] + slopes[k]·u with a width, or about wide[k] with 1."""

    near: Array
    slopes: Array
    width: Array
    wide: Array


@jax.custom_jvp
def _triangle(tall: Array) -> Array:
    """Return the R of a QR decomposition. JAX's own derivative rounds its products on a GPU."""
    return jnp.linalg.qr(tall, mode="r")


@_triangle.defjvp
def _triangle_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dR·R⁻¹ is upper triangular, and differs from Qᵀ·dA·R⁻¹ by an antisymmetric matrix."""
    upper = _triangle(primals[0])
    q, moved = (solve_triangular(upper, x.T, trans=1) for x in (*primals, *tangents))
    turned = product(q, moved.T)
    return upper, product(jnp.triu(turned) + jnp.tril(turned, -1).T, upper)


def _guides(found: Ordered) -> Guides:
    """EP's Gaussian for each variable given the earlier ones, less the sites of its own rows."""
    box, sites, own, r = found.box, found.sites, found.box.own, len(found.mean)
    stacked = jnp.vstack(
        [jnp.sqrt(sites.precision)[:, None] * box.rows, jnp.eye(r, dtype=own.dtype)]
    )
    upper = _triangle(stacked[:, ::-1])
    # This Newton step is nearly 0. It gives the mean its derivative.
    residual = product(sites.slope(product(box.rows, found.mean)), box.rows) - found.mean
    mean = found.mean + cho_solve((upper, False), residual[::-1])[::-1]

    def of_own_rows(x: Array) -> Array:
        return jax.ops.segment_sum(x, box.variable, r, indices_are_sorted=True)

    root = upper[::-1, ::-1]
    precision = jnp.diag(root)[:, None] * root - of_own_rows(
        (sites.precision * own)[:, None] * box.rows
    )
    pull = of_own_rows(own * sites.slope(product(box.rows, mean)))
    variance = 1 / jnp.maximum(jnp.diag(precision), 1)
    slopes = -variance[:, None] * jnp.tril(precision, -1)
    near = mean - product(slopes, mean) - variance * pull
    return Guides(near, slopes, jnp.sqrt(variance), mean - pull)


def _weigh(given: tuple[Box, Guides], points: Points) -> tuple[Array, Array]:
    (box, guides), size = given, points.net.shape[1]
    is_wide = jnp.arange(points.size) % size >= round((1 - _WIDE) * size)
    k, closes = box.variable[:-1], box.closes[:-1]
    shares, volume = points.shares(k, box.rows), jnp.ones(points.size, box.rows.dtype)
    if len(guides.near) - 1 <= _MOST_CROWDED:
        shares, weights = crowded(shares)
        volume = jnp.prod(weights, axis=0, where=closes[:, None])
    near, wide, width = (x[k, None] for x in (guides.near, guides.wide, guides.width))
    pairs = (wide, near), (1, width), (0, jnp.ones_like(width))
    centres, widths, gains = (jnp.where(is_wide[None], x, y) for x, y in pairs)
    path, last = sweep(box, Guide(shares, centres, widths, gains, guides.slopes[k]))

    def log_weight(centre: Array, width: Array) -> Array:
        """Of the prior over a guide, for all variables but the last."""
        a, b, z = ((x - centre) * (1 / width) for x in (*with_room(*path[:2]), path.drawn))
        terms = log_mass(a, b) + jnp.log(width) + (z - path.drawn) * (z + path.drawn) / 2
        return product(closes.astype(terms.dtype), terms)

    logs = log_weight(near + path.shift, width), log_weight(wide, jnp.ones_like(width))
    share = jax.nn.log_sigmoid(logs[1] - logs[0] + math.log(1 / _WIDE - 1)) + jnp.log(volume)
    alive = jnp.all(path.low < path.high, axis=0) & (last[0] < last[1])
    return jnp.where(alive, logs[0] + log_mass(*with_room(*last)) + share, -jnp.inf), jnp.exp(share)


def mass_inside(found: Ordered, key: PRNGKeyArray, net: Array) -> Average:
    """The probability of the box."""
    return average(_weigh, (found.box, _guides(found)), key, net, len(found.order))
