"""The response of Student's t read from a table, so that no iteration of SL pays for a quadrature.

In units of the noise, the response depends only on the residual x = y − ω and the variance s = V.
Both g/x and ∂g/∂ω are about (ν + 1)/(ν(1 + s) + x²), for ν degrees of freedom. The table holds
their ratios to that. Those tend to 1 for a far outlier, and are smooth in the table's coordinates.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.channel import Response
from jaxsl.numerics.grid import asinh, bilinear

# The rows are even in log(1 + s/0.05), up to s = 10¹¹. The columns are even in asinh(|x|/√(1 + s)),
# up to 10⁶ deviations. Beyond either, the last serves. Within four deviations the error is under
# 1% at ν = 1, and 0.5% from ν = 4 on. Further out, the turn to the tail can be a cell off.
_ROWS, _ROW_STEP, _SMALL_VARIANCE = 256, 0.112, 0.05
_COLUMNS, _COLUMN_STEP = 768, 0.019
# At x = 0 the ratio g/x is taken from this many deviations away.
_NEAR_ZERO = 1e-3


class StudentTable(eqx.Module):
    """A function of (ω, V, y) that gives g and ∂g/∂ω, as the `response` that it is built from."""

    noise: Array
    df: Array
    forces: Float[Array, "rows columns"]
    curvatures: Float[Array, "rows columns"]

    def __init__(self, response: Response, noise: Array, df: Array) -> None:
        self.noise, self.df = noise, df
        steps = jnp.arange(_COLUMNS, dtype=noise.dtype)
        deviations = jnp.maximum(jnp.sinh(_COLUMN_STEP * steps), _NEAR_ZERO)

        def row(s: Array) -> tuple[Array, Array]:
            x = deviations * jnp.sqrt(1 + s)
            force, curvature = response(jnp.zeros_like(x), s * noise**2, x * noise)
            usual = self._usual(x, s)
            return force * noise / (x * usual), curvature * noise**2 / usual

        variances = _SMALL_VARIANCE * jnp.expm1(_ROW_STEP * jnp.arange(_ROWS, dtype=noise.dtype))
        self.forces, self.curvatures = jax.lax.map(row, variances)

    def _usual(self, x: Array, s: Array) -> Array:
        return (self.df + 1) / (self.df * (1 + s) + x * x)

    def __call__(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array]:
        unit = 1 / self.noise
        x, s = (y - omega) * unit, variance * unit**2
        row = jnp.minimum(jnp.log1p(s * (1 / _SMALL_VARIANCE)) * (1 / _ROW_STEP), _ROWS - 1)
        column = asinh(jnp.abs(x) * jax.lax.rsqrt(1 + s)) * (1 / _COLUMN_STEP)
        column, usual = jnp.minimum(column, _COLUMNS - 1), self._usual(x, s) * unit
        return (
            bilinear(self.forces, row, column) * usual * x,
            bilinear(self.curvatures, row, column) * usual * unit,
        )
