"""Expectation propagation, with a site for each pattern and the full covariance.

The sites are fitted all at once, so that each stability has the mean and the variance that its own
factor would give it among the sites of the others (Minka, arXiv 1301.2294). The widths of real data
can span ten orders of magnitude, so it runs in float64 where it can.

Under a smooth factor it starts from the Gaussian at the mode, and falls back on that.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsl.inference.laplace import at_the_mode
from jaxsl.inference.patterns import product
from jaxsl.inference.sites import (
    LEAST_STIFFNESS,
    Normal,
    Sites,
    fixed_stiffness,
    normal_of,
    on_principal_axes,
    site_rows,
    with_derivatives,
)
from jaxsl.inference.table import Table
from jaxsl.models.factor import is_hard
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.fixed_point import iterate
from jaxsl.numerics.loop_derivatives import constant, settled

# A move of the mean along one axis counts for this share of one of a stability.
_JOINT_SHARE = 0.1
# The share of each update that is taken. It is cut while successive updates oppose each other.
_LONGEST_STEP, _SHORTEST_STEP = 0.6, 0.05
# A stability this narrow beside the terms of its sum is lost in float32. It happens where the
# constraints leave no room.
_COLLAPSED = 1e-8


class Approximation(NamedTuple):
    """Where EP stopped.

    Attributes:
        step: the share of an update that it took in the end.
        collapsed: the variance of a stability fell to nothing.
    """

    normal: Normal
    sites: Sites
    step: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    collapsed: Bool[Array, ""]


def _counted(table: Table) -> Bool[Array, " k"]:
    return jnp.pad(table.counted, (0, 0 if table.isotropic else table.n), constant_values=True)


def marginals(table: Table, normal: Normal) -> tuple[Array, Array]:
    """The mean and the variance along each site's row. The variance is 1 where there is no site."""
    rows = site_rows(table)
    variance = jnp.sum(product(rows, normal.root) ** 2, axis=1)
    return product(rows, normal.mean), jnp.where(_counted(table), variance, 1)


def _factor_sites(table: Table, sites: Sites, mean: Array, variance: Array) -> Sites:
    """For stabilities with these marginals. Where ψ is not log-concave, τ stops at 0."""
    # No stability on the sphere can vary by more than N‖x‖².
    most = table.square * jnp.where(table.counted, jnp.sum(table.rows**2, axis=1), 1)
    most *= table.n if table.model.prior.on_sphere else 1 / LEAST_STIFFNESS
    cavity = variance / jnp.maximum(1 - sites.precision * variance, variance / most)
    centre = mean + cavity * (sites.precision * mean - sites.field)
    force, curvature = table.model.factor.response(centre - table.offsets, cavity)
    precision = jnp.maximum(-curvature / jnp.maximum(1 + cavity * curvature, 1e-8), 0)
    return Sites(precision, force + precision * (centre + cavity * force))


def _prior_sites(table: Table, sites: Sites, mean: Array, variance: Array) -> Sites:
    """Likewise, for weights."""
    prior, stiffness = table.model.prior, fixed_stiffness(table)
    least = (1 / table.n if prior.on_sphere else 1e-6) / table.square
    precision = jnp.maximum(1 / variance - sites.precision - stiffness, least)
    field = mean * (precision + sites.precision + stiffness) - sites.field
    mean, variance = prior.moments(precision, field)
    own = jnp.maximum(1 / variance - precision - stiffness, 0)
    return Sites(own, mean * (precision + stiffness + own) - field)


def _update(table: Table, sites: Sites, mean: Array, variance: Array) -> Sites:
    """What each site would have to change by, to fit these marginals."""
    m, given = len(table.rows), (sites, mean, variance)
    fitted = _factor_sites(table, *jax.tree.map(lambda x: x[:m], given))
    if not table.isotropic:
        own = _prior_sites(table, *jax.tree.map(lambda x: x[m:], given))
        fitted = jax.tree.map(jnp.append, fitted, own)
    usable = _counted(table) & jnp.isfinite(fitted.precision) & jnp.isfinite(fitted.field)
    return jax.tree.map(lambda new, old: jnp.where(usable, new - old, 0), fitted, sites)


def _moved(sites: Sites, update: Sites, step: Array) -> Sites:
    return jax.tree.map(lambda x, change: x + step * change, sites, update)


def _has_collapsed(table: Table, normal: Normal, variance: Array) -> Bool[Array, ""]:
    squares = normal.mean**2 + jnp.sum(normal.root**2, axis=1) + _COLLAPSED**2 * table.square
    terms = jnp.sum(site_rows(table) ** 2 * squares[None], axis=1)
    return ~jnp.all(variance >= _COLLAPSED**2 * terms, where=_counted(table))


def _first_sites(table: Table) -> Sites:
    """Those of the prior alone."""
    m, dtype = len(table.rows), table.rows.dtype
    if table.isotropic:
        return Sites(*jnp.zeros((2, m), dtype))
    zeros = jnp.zeros(table.n, dtype)
    variance = 1 if table.model.prior.on_sphere else 1 / fixed_stiffness(table)
    own = _prior_sites(table, Sites(zeros, zeros), zeros, zeros + variance)
    return jax.tree.map(lambda x: jnp.pad(x, (m, 0)), own)


def blank_start(table: Table) -> tuple[Sites, Normal]:
    """Return the sites of the prior alone, and a Gaussian of zeros that gives only the shapes."""
    sites = _first_sites(table)
    return sites, jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: normal_of(table, sites)))


@compiled
def propagate(
    table: Table,
    tolerance: ArrayLike,
    most_iterations: ArrayLike,
    near: Float[ArrayLike, " r"] | None = None,
) -> Approximation:
    """Iterate until no stability would move by more than `tolerance` of its deviation.

    Under a smooth factor it starts from the mode that is `near` this point, or else near 0.
    """
    (table, near), no = constant((table, near)), jnp.bool_(False)
    (sites, normal), factor = blank_start(table), table.model.factor
    smooth = not (factor.piecewise_constant or is_hard(factor))
    if smooth:
        start_point = None if near is None else jnp.asarray(near, table.rows.dtype)
        _, sites, normal, _ = at_the_mode(table, sites, normal, start_point)
    step = jnp.full_like(table.square, _LONGEST_STEP)
    start = Approximation(normal, sites, step, jnp.int32(0), no, no)

    def iteration(state: tuple[Approximation, Sites, Array]) -> tuple[Approximation, Sites, Array]:
        before, sites, last = state
        normal = normal_of(table, sites)
        mean, variance = marginals(table, normal)
        update = _update(table, sites, mean, variance)
        force = update.field - update.precision * mean
        move = jnp.append(update.precision * variance, force * jnp.sqrt(variance))
        # Many weak sites may each barely move, and together move the Gaussian far along one axis.
        joint = product(product(force, site_rows(table)), normal.root) * _JOINT_SHARE
        still = (jnp.abs(jnp.append(move, joint)).max() < tolerance) & (before.iterations > 0)
        opposed = jnp.sum(move * last) < -0.3 * jnp.linalg.norm(move) * jnp.linalg.norm(last)
        step = jnp.clip(before.step * jnp.where(opposed, 0.6, 1.15), _SHORTEST_STEP, _LONGEST_STEP)
        collapsed = _has_collapsed(table, normal, variance)
        now = Approximation(
            normal, sites, step, before.iterations + 1, still & ~collapsed, collapsed
        )
        return now, _moved(sites, update, step), move

    def finished(state: tuple[Approximation, Sites, Array], _: Array) -> Array:
        return state[0].converged | state[0].collapsed

    state = start, sites, 0 * jnp.append(*sites)
    found = iterate(iteration, finished, state, most_iterations).state[0]
    if smooth:
        fallback = start._replace(iterations=found.iterations)
        found = jax.tree.map(functools.partial(jnp.where, found.converged), found, fallback)
    return found._replace(normal=on_principal_axes(found.normal))


def _iteration(parameters: tuple[Table, Normal, Array], sites: Sites) -> Sites:
    table, normal, step = parameters
    moments = marginals(table, with_derivatives(normal, table, sites))
    return _moved(sites, _update(table, sites, *moments), step)


def differentiable(table: Table, found: Approximation) -> Approximation:
    """A fixed point, with its implicit derivatives in the model and the rows."""
    sites = settled(_iteration, (table, found.normal, found.step), found.sites)
    return found._replace(normal=with_derivatives(found.normal, table, sites), sites=sites)
