"""A diluted prior's moments read from a table, so that no iteration pays for a quadrature."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.declared import defines
from jaxsl.models.prior import LOG_PRECISION_RANGE, Prior
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.grid import bilinear

# Rows are in log A and columns in the field, graded about the field B* at which the mean switches
# on. Bilinear interpolation then gives the mean and the variance to about 0.1%.
_ROWS, _COLUMNS = 384, 192
_BELOW = 64  # the columns under B*
_REACH = 1e5  # above B*, in widths of the layer. Further out the prior no longer matters.


class TabulatedPrior(Prior):
    """An even prior on the sphere, with log(A·m/B) and log(A·v) tabulated."""

    prior: Prior
    layer: Float[Array, "2 rows"]  # the logs of B* and of its width
    shrinkage: Float[Array, "rows columns"]
    spread: Float[Array, "rows columns"]
    on_sphere: ClassVar[bool] = True

    def __init__(self, prior: Prior) -> None:
        def row(precision: Array) -> tuple[Array, Array, Array]:
            position, width = jnp.zeros_like(precision), jnp.sqrt(jnp.maximum(precision, 1))
            if defines(type(prior), "layers"):
                position, width = prior.layers(precision)[-1]
            position = jnp.maximum(position, width)
            share = (jnp.arange(_COLUMNS, dtype=jnp.float32) - _BELOW) / _BELOW
            below, above = _extents(position, width)
            fields = position + width * jnp.sinh(share * jnp.where(share < 0, below, above))
            fields = jnp.maximum(fields, 1e-2 * width)
            mean, variance = prior.moments(precision, fields)
            # Near B = 0 the mean is lost in rounding, and m/B is the variance.
            ratio = jnp.where(mean > 1e-3 * jnp.sqrt(variance), mean / fields, variance)
            logs = (jnp.log(jnp.maximum(precision * x, 1e-30)) for x in (ratio, variance))
            return jnp.log(jnp.stack([position, width])), *logs  # type: ignore[return-value]

        precisions = jnp.exp(jnp.linspace(*LOG_PRECISION_RANGE, _ROWS, dtype=jnp.float32))
        layer, self.shrinkage, self.spread = jax.lax.map(row, precisions)
        self.prior, self.layer = prior, layer.T

    def log_partition(self, precision: Array, field: Array) -> Array:
        return self.prior.log_partition(precision, field)

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        first, last = LOG_PRECISION_RANGE
        row = jnp.clip((jnp.log(precision) - first) / (last - first), 0, 1) * (_ROWS - 1)
        rows = jnp.arange(_ROWS, dtype=row.dtype)
        position, width = (jnp.exp(jnp.interp(row, rows, logs)) for logs in self.layer)
        below, above = _extents(position, width)
        offset = jnp.arcsinh((jnp.abs(field) - position) / width)
        column = jnp.clip(
            _BELOW * (1 + offset / jnp.where(offset < 0, below, above)), 0, _COLUMNS - 1
        )
        shrinkage, spread = (
            jnp.exp(bilinear(x, row, column)) for x in (self.shrinkage, self.spread)
        )
        return shrinkage * field / precision, spread / precision


def _extents(position: Array, width: Array) -> tuple[Array, Array]:
    """How far the graded coordinate goes in `_BELOW` columns, under B* and over it."""
    above = jnp.arcsinh(_REACH * (1 + position / width)) * _BELOW / (_COLUMNS - 1 - _BELOW)
    return jnp.arcsinh(position / width), above


@compiled
def tabulate_prior(prior: Prior) -> TabulatedPrior:
    """Build the table."""
    return TabulatedPrior(prior)
