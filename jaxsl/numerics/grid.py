"""Grids for tabulating a function that has thin layers at known points."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.numerics.averages import Layer
from jaxsl.numerics.bisection import bisect

# Halvings that place a grid point to float64 rounding, inside a layer 1e-6 wide.
_BISECTIONS = 72


def asinh(u: Array) -> Array:
    """Return the inverse hyperbolic sine, faster than XLA's own."""
    side, u = jnp.where(u < 0, -1, jnp.ones_like(u)), jnp.clip(u, -1e18, 1e18)
    return side * jnp.log(side * u + jnp.sqrt(1 + u * u))


def _lagrange(size: int) -> np.ndarray:
    """From the values on a stencil to the coefficients of their polynomial, about its middle."""
    offsets = np.arange(size) - (size - 1) / 2
    others = [np.delete(offsets, k) for k in range(size)]
    return np.stack(
        [np.poly(rest) / np.prod(x - rest) for x, rest in zip(offsets, others, strict=True)]
    )


class GradedGrid(eqx.Module):
    """`size` points on [−reach, reach], evenly spaced in x/scale + Σ asinh((x − position)/width).

    The spacing is a fixed share of its width at each layer, and of `scale` far from them. Where the
    points lie is a constant under differentiation.
    """

    layers: tuple[Layer, ...]
    scale: Array
    reach: Array
    points: Float[Array, " size"]

    def __init__(self, layers: Sequence[Layer], scale: Array, reach: Array, size: int) -> None:
        self.layers, self.scale, self.reach = jax.lax.stop_gradient((tuple(layers), scale, reach))
        wanted = jnp.linspace(self._stretch(-self.reach), self._stretch(self.reach), size)
        ends = jnp.full_like(wanted, self.reach)
        self.points = bisect(lambda x: self._stretch(x) < wanted, -ends, ends, _BISECTIONS)

    def _stretch(self, x: Array) -> Array:
        return sum((asinh((x - place) / width) for place, width in self.layers), x / self.scale)

    def position(self, x: Array) -> Array:
        """Where x lies, from 0 at the first point to size − 1 at the last."""
        first, last = self._stretch(-self.reach), self._stretch(self.reach)
        return (self._stretch(x) - first) * ((self.points.size - 1) / (last - first))

    def at(self, values: Float[Array, " size"], x: Array, stencil: int = 10) -> Array:
        """The piecewise polynomial through these values, at any x. It is constant past the ends."""
        cells, place = (
            values.size - stencil + 1,
            self.position(jnp.clip(x, -self.reach, self.reach)),
        )
        start = jax.lax.stop_gradient(jnp.clip(jnp.floor(place) - (stencil // 2 - 1), 0, cells - 1))
        stencils = jnp.stack([values[k : cells + k] for k in range(stencil)], 1)
        rows = (stencils @ _lagrange(stencil)).at[start.astype(jnp.int32)].get(mode="clip")
        t = place - start - (stencil - 1) / 2
        return jnp.sum(rows * jnp.stack([t**k for k in range(stencil - 1, -1, -1)], -1), -1)


def bilinear(table: Float[Array, "rows columns"], row: Array, column: Array) -> Array:
    """The table at fractional indices, which broadcast. Beyond its edges it is extrapolated."""
    rows, columns = table.shape
    row, column = jnp.broadcast_arrays(row, column)
    top = jnp.clip(row.astype(jnp.int32), 0, rows - 2)
    left = jnp.clip(column.astype(jnp.int32), 0, columns - 2)
    a, b, c, d = (
        table.ravel()
        .at[top * columns + left + k]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
        for k in (0, 1, columns, columns + 1)
    )
    right = column - left.astype(column.dtype)
    upper, lower = a + right * (b - a), c + right * (d - c)
    return upper + (row - top.astype(row.dtype)) * (lower - upper)
