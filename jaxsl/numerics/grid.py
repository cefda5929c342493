"""Grids for tabulating a function that has thin layers at known points."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.numerics.bisection import bisect

# Halvings that place a grid point to float64 rounding, inside a layer 1e-6 wide.
_BISECTIONS = 72
# Points that each piece of an interpolant passes through.
_STENCIL = 12


class GradedGrid(eqx.Module):
    """`size` points on [−reach, reach], evenly spaced in x/scale + Σ asinh((x − edge)/width).

    The spacing is a fixed share of `width` at each edge, and of `scale` far from them.
    """

    edges: tuple[Array, ...]
    width: Array
    scale: Array
    reach: Array
    size: int = eqx.field(static=True)

    def _stretch(self, x: Array) -> Array:
        total = x / self.scale
        for edge in self.edges:
            total += jnp.arcsinh((x - edge) / self.width)
        return total

    def position(self, x: Array) -> Array:
        """Where x lies, from 0 at the first point to size − 1 at the last."""
        first, last = self._stretch(-self.reach), self._stretch(self.reach)
        return (self._stretch(x) - first) * ((self.size - 1) / (last - first))

    def points(self) -> Float[Array, " size"]:
        """The grid. It is a constant under differentiation."""
        grid = jax.lax.stop_gradient(self)
        index = jnp.arange(self.size, dtype=self.reach.dtype)
        ends = jnp.full_like(index, grid.reach)
        return bisect(lambda x: grid.position(x) < index, -ends, ends, _BISECTIONS)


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


def interpolant(grid: GradedGrid, values: Float[Array, " size"]) -> Callable[[Array], Array]:
    """A piecewise polynomial through `values` at the grid's points, good for two derivatives."""
    cells = grid.size - _STENCIL + 1
    offsets = np.arange(_STENCIL) - (_STENCIL - 1) / 2
    others = [np.delete(offsets, k) for k in range(_STENCIL)]
    lagrange = np.stack(
        [np.poly(rest) / np.prod(x - rest) for x, rest in zip(offsets, others, strict=True)]
    )
    coefficients = values[np.arange(cells)[:, None] + np.arange(_STENCIL)] @ lagrange

    def at(x: Array) -> Array:
        position = jnp.clip(grid.position(x), 0, grid.size - 1) - (_STENCIL - 1) / 2
        cell = jnp.clip(jnp.round(position), 0, cells - 1)
        rows, offset = coefficients[cell.astype(jnp.int32)], position - cell
        total = rows[..., 0]
        for k in range(1, _STENCIL):
            total = total * offset + rows[..., k]
        return total

    return at
