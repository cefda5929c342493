"""A mode of a smooth measure, and the sites that match its log density there to second order."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsl.inference.patterns import product
from jaxsl.inference.sites import Normal, Sites, fixed_stiffness, normal_of, site_rows
from jaxsl.inference.table import Table
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.numerics.fixed_point import iterate

# Newton's method stops once a step would gain less than this, in the log.
_GAIN, MOST_STEPS, _MOST_HALVINGS = 0.02, 60, 40


class Mode(NamedTuple):
    """Where Newton's method stopped, with the sites and the Gaussian of its last step."""

    point: Float[Array, " r"]
    sites: Sites
    normal: Normal
    done: Bool[Array, ""]


def may_bend_upwards(table: Table) -> bool:
    """Return whether the prior is a density on the whole line that need not be log-concave."""
    prior = table.model.prior
    unbounded = all(end is None for end in table.limits)
    return unbounded and not (prior.on_sphere or prior.log_concave)


def log_density(table: Table, sites: Sites, own_prior: bool, w: Float[Array, " r"]) -> Array:
    """Return the log density at w, but for the term −λ‖w‖²/2 of the stiffness.

    The weights count by their `sites`, or with `own_prior` by the prior's own density.
    """
    m, s = len(table.rows), product(site_rows(table), w)
    own = s[m:] * (sites.field[m:] - sites.precision[m:] * s[m:] / 2)
    if own_prior:
        own = table.model.prior.log_weight(w) + fixed_stiffness(table) * w**2 / 2
    factors = table.model.factor.log_weight(s[:m] - table.offsets)
    return jnp.sum(factors, where=table.counted) + jnp.sum(own)


def _matching_sites(table: Table, sites: Sites, own_prior: bool, w: Array) -> Sites:
    """Return sites with the slopes of the log density at w, and the sizes of its curvatures.

    Where the curvature is positive, as in a heavy tail, its size gives the weight that iteratively
    reweighted least squares would.
    """
    m, s = len(table.rows), product(table.rows, w)
    slope, curvature = (
        jnp.where(table.counted & jnp.isfinite(x), x, 0)
        for x in slope_and_curvature(table.model.factor.log_weight, s - table.offsets)
    )
    precision, field = jnp.abs(curvature), slope + jnp.abs(curvature) * s
    if not own_prior:
        return Sites(sites.precision.at[:m].set(precision), sites.field.at[:m].set(field))
    slope, curvature = map(jnp.nan_to_num, slope_and_curvature(table.model.prior.log_weight, w))
    total = jnp.maximum(jnp.abs(curvature), fixed_stiffness(table))
    own = Sites(total - fixed_stiffness(table), slope + total * w)
    return Sites(jnp.append(precision, own.precision), jnp.append(field, own.field))


def at_the_mode(
    table: Table,
    sites: Sites,
    normal: Normal,
    start: Float[Array, " r"] | None = None,
    most_steps: ArrayLike = MOST_STEPS,
) -> Mode:
    """Climb to a mode by Newton's method with a line search, which cannot oscillate.

    `normal` gives only the shapes. With no `start` the climb begins at 0, and the weights keep
    their `sites`. From a start it also follows a prior that may have peaks of its own.
    """
    own_prior = start is not None and may_bend_upwards(table)

    def height(w: Array, stiffness: Array) -> Array:
        return log_density(table, sites, own_prior, w) - stiffness * jnp.sum(w**2) / 2

    def newton(search: Mode) -> Mode:
        w = search.point
        fitted = _matching_sites(table, sites, own_prior, w)
        goal = normal_of(table, fitted)
        now, step = height(w, goal.stiffness), goal.mean - w

        def halved(trial: tuple[Array, Array]) -> tuple[Array, Array]:
            share = trial[0] / 2
            return share, height(w + share * step, goal.stiffness) - now

        untried = jnp.full_like(now, 2), jnp.full_like(now, -1)
        share, gain = iterate(halved, lambda trial, _: trial[1] >= 0, untried, _MOST_HALVINGS).state
        return Mode(w + share * step, fitted, goal, ~(gain > _GAIN * share))

    first = Mode(0 * normal.mean if start is None else start, sites, normal, jnp.bool_(False))
    return iterate(newton, lambda search, _: search.done, first, most_steps).state
