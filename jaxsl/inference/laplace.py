"""The mode of a smooth measure, and the sites that match log ψ there to second order."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.inference.patterns import product
from jaxsl.inference.sites import Normal, Sites, normal_of, site_rows
from jaxsl.inference.table import Table
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.numerics.fixed_point import iterate

# Newton's method stops once a step would gain less than this, in the log. EP does the rest.
_GAIN, _MOST_STEPS, _MOST_HALVINGS = 0.1, 60, 40


class _Search(NamedTuple):
    point: Float[Array, " r"]
    sites: Sites
    normal: Normal
    done: Bool[Array, ""]


def at_the_mode(table: Table, sites: Sites, normal: Normal) -> tuple[Sites, Normal]:
    """By Newton's method with a line search, which cannot oscillate.

    The weights keep their `sites`, and `normal` gives only the shapes.
    """
    m, log_weight, rows = len(table.rows), table.model.factor.log_weight, site_rows(table)

    def log_density(w: Array, stiffness: Array) -> Array:
        s = product(rows, w)
        own = s[m:] * (sites.field[m:] - sites.precision[m:] * s[m:] / 2)
        factors = jnp.sum(log_weight(s[:m] - table.offsets), where=table.counted)
        return factors + jnp.sum(own) - stiffness * jnp.sum(w**2) / 2

    def newton(search: _Search) -> _Search:
        w, s = search.point, product(table.rows, search.point)
        slope, curvature = (
            jnp.where(table.counted & jnp.isfinite(x), x, 0)
            for x in slope_and_curvature(log_weight, s - table.offsets)
        )
        precision = jnp.maximum(-curvature, 0)
        fitted = Sites(
            sites.precision.at[:m].set(precision), sites.field.at[:m].set(slope + precision * s)
        )
        goal = normal_of(table, fitted)
        height, step = log_density(w, goal.stiffness), goal.mean - w

        def halved(trial: tuple[Array, Array]) -> tuple[Array, Array]:
            share = trial[0] / 2
            return share, log_density(w + share * step, goal.stiffness) - height

        untried = jnp.full_like(height, 2), jnp.full_like(height, -1)
        share, gain = iterate(halved, lambda trial, _: trial[1] >= 0, untried, _MOST_HALVINGS).state
        return _Search(w + share * step, fitted, goal, ~(gain > _GAIN * share))

    start = _Search(0 * normal.mean, sites, normal, jnp.bool_(False))
    found = iterate(newton, lambda search, _: search.done, start, _MOST_STEPS).state
    return found.sites, found.normal
