"""What EP says of an instance: the marginals of the weights, and log Z."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.inference.ep import Approximation, marginals
from jaxsl.inference.table import Table
from jaxsl.models.factor import inner_point, total_log_weight
from jaxsl.models.prior import LOG_SPHERE_AREA
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.tails import LOG_SQRT_2PI


class Estimates(NamedTuple):
    """Those of each weight, and log Z of the whole instance."""

    mean: Float[Array, " n"]
    variance: Float[Array, " n"]
    log_z: Float[Array, ""]


def _log_gaussian(mean: Array, variance: Array) -> Array:
    """log ∫ exp(Bx − Ax²/2) dx, where that has this mean and variance."""
    return LOG_SQRT_2PI + (mean**2 / variance + jnp.log(variance)) / 2


def _weight_marginals(table: Table, found: Approximation) -> tuple[Array, Array]:
    normal = found.normal
    return table.to_weights(normal.mean), table.variances(normal.root, normal.free_variance)


def weight_cavities(table: Table, found: Approximation) -> tuple[Array, Array]:
    """A and B of each weight. They keep the sphere's multiplier, and lose the prior's stand-in."""
    (mean, variance), on_sphere = _weight_marginals(table, found), table.model.prior.on_sphere
    own = (0.0, 0.0) if table.isotropic else [x[len(table.rows) :] for x in found.sites]
    kept = 1 / variance - own[0] - (0 if on_sphere else found.normal.stiffness)
    return jnp.maximum(kept, 1e-12 / variance if on_sphere else 0), mean / variance - own[1]


def row_cavities(table: Table, found: Approximation) -> tuple[Array, Array]:
    """The mean and the variance along each row, without its own site."""
    given = *marginals(table, found.normal), *found.sites
    s, spread, precision, field = (x[: len(table.rows)] for x in given)
    cavity = spread / jnp.maximum(1 - precision * spread, 1e-12)
    return s + cavity * (precision * s - field), cavity


@compiled
def estimates(table: Table, found: Approximation) -> Estimates:
    """log Z is that of the Gaussian, and for each site what its true factor would add instead."""
    normal, prior, factor = found.normal, table.model.prior, table.model.factor
    n, m, field = table.n, len(table.rows), found.sites.field
    s, spread = marginals(table, normal)
    log_volume = jnp.sum(jnp.log(jnp.sum(normal.root**2, axis=0)))
    log_volume += table.free * jnp.log(normal.free_variance) if table.free else 0
    total = n * LOG_SQRT_2PI + (jnp.sum(s * field) + log_volume) / 2

    mean, variance = _weight_marginals(table, found)
    total += jnp.sum(prior.log_partition(*weight_cavities(table, found)))
    total -= jnp.sum(_log_gaussian(mean, variance))
    if prior.on_sphere:  # the density of ‖w‖² at N, over that for the bare sphere
        total += n * (normal.stiffness / 2 - LOG_SPHERE_AREA)
        total -= jnp.log(normal.norm_variance(table.free) / n) / 2

    s, spread, (centre, cavity) = s[:m], spread[:m], row_cavities(table, found)
    factors = factor.log_partition(centre - table.offsets, cavity)
    factors += _log_gaussian(centre, cavity) - _log_gaussian(s, spread)
    total += jnp.sum(factors, where=table.counted)
    copies = table.present & ~table.counted  # of a wall, which add only their height
    total += table.constant + total_log_weight(
        factor, jnp.full_like(s, inner_point(factor)), copies
    )
    return Estimates(mean, variance, total)
