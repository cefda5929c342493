"""Expectation propagation for walls about a standard normal, one row at a time.

Updating all rows at once overshoots where many are nearly the same. The covariance is kept as a
square root (Potter's form), which stays positive however far in the tail. The sites only guide an
exact method, so they need not have settled.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.inference.patterns import product
from jaxsl.normal.walls import rounding
from jaxsl.numerics.interval import moments

# It stops when no marginal moves by this share of its deviation, or after so many sweeps.
_TOLERANCE, _MOST_SWEEPS = 0.02, 40


class Sites(NamedTuple):
    """The log of a row's site is force·(y − point) − precision·(y − point)²/2.

    Attributes:
        point: the mean of y between its walls, when the site was set.
        cavity: the variance of y under the other sites.
    """

    precision: Array
    point: Array
    force: Array
    cavity: Array

    def slope(self, y: Array) -> Array:
        """Of the log of the site."""
        return self.force - self.precision * (y - self.point)

    @property
    def odds(self) -> Array:
        """How hard a row binds: its precision over that of the others."""
        return self.precision * self.cavity


def _update(
    normal: tuple[Array, Array], row: tuple[Array, Array, Array, Sites]
) -> tuple[tuple[Array, Array], tuple[Sites, Array]]:
    (mean, root), (direction, lower, upper, site) = normal, row
    image, least = product(direction, root), rounding(mean) ** 0.5
    y, variance = product(direction, mean), jnp.maximum(product(image, image), least**8)
    cavity = variance / jnp.maximum(1 - site.precision * variance, least / 10)
    centre, deviation = y - cavity * site.slope(y), jnp.sqrt(cavity)
    shift, share = moments((lower - centre) / deviation, (upper - centre) / deviation)
    # The cavity could not be had back from a site that is any sharper.
    share = jnp.clip(share, least, 1)
    site = Sites((1 / share - 1) / cavity, centre + deviation * shift, shift / deviation, cavity)
    along, shrunk = product(root, image) / variance, jnp.sqrt(share * cavity / variance)
    moved = jnp.abs(site.point - y) / jnp.sqrt(share * cavity) + jnp.abs(jnp.log(shrunk))
    normal = mean + along * (site.point - y), root + jnp.outer(along * (shrunk - 1), image)
    return normal, (site, moved)


def fit_sites(
    rows: Float[Array, "m n"], lower: Float[Array, " m"], upper: Float[Array, " m"]
) -> tuple[Sites, Array]:
    """The sites, and the mean that they give."""
    State = tuple[int | Array, Array, tuple[Array, Array], Sites]

    def sweep(state: State) -> State:
        done, _, normal, sites = state
        found: Any = jax.lax.scan(_update, normal, (rows, lower, upper, sites))
        normal, (sites, moved) = found
        return done + 1, moved.max(), normal, sites

    none, unit = jnp.zeros_like(lower), jnp.eye(rows.shape[1], dtype=rows.dtype)
    start: State = 0, none[0] + 1, (0 * unit[0], unit), Sites(none, none, none, none + 1)
    *_, (mean, _), sites = jax.lax.while_loop(
        lambda state: (state[0] < _MOST_SWEEPS) & (state[1] > _TOLERANCE), sweep, start
    )
    # They run away if the walls leave no room.
    sane = jnp.all(jnp.abs(sites.force) < rounding(mean) ** -2)
    return jax.tree.map(lambda x, y: jnp.where(sane, x, y), (sites, mean), (start[3], start[2][0]))
