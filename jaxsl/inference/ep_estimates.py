"""What EP says of an instance: the marginals of the weights, and log Z."""

from typing import NamedTuple

import jax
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


@compiled
def estimates(table: Table, found: Approximation) -> Estimates:
    """log Z is that of the Gaussian, and for each site what its true factor would add instead."""
    normal, prior, factor = found.normal, table.model.prior, table.model.factor
    n, m, (precision, field) = table.n, len(table.rows), found.sites
    s, spread = marginals(table, normal)
    log_volume = jnp.sum(jnp.log(jnp.sum(normal.root**2, axis=0)))
    log_volume += table.free * jnp.log(normal.free_variance) if table.free else 0
    total = n * LOG_SQRT_2PI + (jnp.sum(s * field) + log_volume) / 2

    # A weight's cavity keeps the sphere's multiplier, and loses a stand-in for the prior.
    mean = table.to_weights(normal.mean)
    variance = table.variances(normal.root, normal.free_variance)
    own = (0.0, 0.0) if table.isotropic else (precision[m:], field[m:])
    kept = 1 / variance - own[0] - (0 if prior.on_sphere else normal.stiffness)
    kept = jnp.maximum(kept, 1e-12 / variance if prior.on_sphere else 0)
    total += jnp.sum(prior.log_partition(kept, mean / variance - own[1]))
    total -= jnp.sum(_log_gaussian(mean, variance))
    if prior.on_sphere:  # the density of ‖w‖² at N, over that for the bare sphere
        total += n * (normal.stiffness / 2 - LOG_SPHERE_AREA)
        total -= jnp.log(normal.norm_variance(table.free) / n) / 2

    s, spread, precision, field = jax.tree.map(lambda x: x[:m], (s, spread, precision, field))
    cavity = spread / jnp.maximum(1 - precision * spread, 1e-12)
    centre = s + cavity * (precision * s - field)
    factors = factor.log_partition(centre - table.offsets, cavity)
    factors += _log_gaussian(centre, cavity) - _log_gaussian(s, spread)
    total += jnp.sum(factors, where=table.counted)
    copies = table.present & ~table.counted  # of a wall, which add only their height
    total += table.constant + total_log_weight(
        factor, jnp.full_like(s, inner_point(factor)), copies
    )
    return Estimates(mean, variance, total)
