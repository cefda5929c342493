"""Functions that are tabulated on a grid: their interpolation, and their Gaussian convolution.

A `GradedGrid` resolves boundary layers at known points with few nodes.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxsl.numerics.averages import Layer, graded_rule
from jaxsl.numerics.roots import bisect
from jaxsl.numerics.tails import LOG_SQRT_2PI

# This many halvings place a grid point to float64 rounding, even inside a layer 1e-6 wide.
_BISECTIONS = 72
# A window ends where the log of the integrand is this far below its peak.
_DEPTH = 30.0


def asinh(u: Array) -> Array:
    """Return the inverse hyperbolic sine, faster than XLA's own."""
    side, u = jnp.where(u < 0, -1, jnp.ones_like(u)), jnp.clip(u, -1e18, 1e18)
    return side * jnp.log(side * u + jnp.sqrt(1 + u * u))


def _lagrange(size: int) -> np.ndarray:
    """Return the matrix from the values on a stencil to the coefficients of their polynomial.

    The polynomial is in the offset from the stencil's middle, with the highest power first.
    """
    offsets = np.arange(size) - (size - 1) / 2
    others = [np.delete(offsets, k) for k in range(size)]
    return np.stack(
        [np.poly(rest) / np.prod(x - rest) for x, rest in zip(offsets, others, strict=True)]
    )


class GradedGrid(eqx.Module):
    """A grid on [−reach, reach] that is even in x/scale + Σ asinh((x − position)/width).

    The sum is over the layers. So the spacing at a layer is a fixed fraction of its width, and far
    from the layers it is a fixed fraction of `scale`. The points are constants under
    differentiation.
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
        """Return the coordinate in which the points are evenly spaced."""
        return sum((asinh((x - place) / width) for place, width in self.layers), x / self.scale)

    def position(self, x: Array) -> Array:
        """Return the fractional index of x, from 0 at the first point to size − 1 at the last."""
        first, last = self._stretch(-self.reach), self._stretch(self.reach)
        return (self._stretch(x) - first) * ((self.points.size - 1) / (last - first))

    def at(self, values: Float[Array, " size"], x: Array, stencil: int = 10) -> Array:
        """Interpolate these values at any x, by a polynomial through `stencil` points around it.

        The result is constant past the ends of the grid.
        """
        cells = values.size - stencil + 1
        place = self.position(jnp.clip(x, -self.reach, self.reach))
        start = jax.lax.stop_gradient(jnp.clip(jnp.floor(place) - (stencil // 2 - 1), 0, cells - 1))
        stencils = jnp.stack([values[k : cells + k] for k in range(stencil)], 1)
        rows = (stencils @ _lagrange(stencil)).at[start.astype(jnp.int32)].get(mode="clip")
        t = place - start - (stencil - 1) / 2
        return jnp.sum(rows * jnp.stack([t**k for k in range(stencil - 1, -1, -1)], -1), -1)


def grid_around(layers: Sequence[Layer], bulk: Array, reach: Array, size: int) -> GradedGrid:
    """Return a grid that is dense at the layers and within ±bulk, and geometric far out.

    The bulk gets as many points as two layers.
    """
    return GradedGrid([*[(0 * bulk, bulk)] * 2, *layers], jnp.full_like(bulk, jnp.inf), reach, size)


def bilinear(table: Float[Array, "rows columns"], row: Array, column: Array) -> Array:
    """Interpolate a table at fractional indices, which broadcast. Past its edges, extrapolate."""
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


def _window(y: Array, logs: Float[Array, " n"], variance: Array, x: Array) -> tuple[Array, Array]:
    """Return the interval of the points y in which N(y; x, variance)·exp(logs) has its mass."""
    size = y.size
    exponent = logs - (y - x) ** 2 / (2 * variance)
    near = jnp.clip(jnp.argmax(exponent), 1, size - 2) + jnp.arange(-1, 2)
    (a, b, c), (left, middle, right) = y[near], exponent[near]
    # A peak that is narrower than the spacing is taken as the parabola through three points.
    rise, fall = (middle - left) / (b - a), (right - middle) / (c - b)
    bend = 2 * (rise - fall) / (c - a)
    narrow = bend * (c - a) ** 2 > 4
    bend = jnp.where(narrow, bend, 1)
    centre = jnp.clip((a + b) / 2 + rise / bend, a, c)
    peak = middle + jnp.where(narrow, bend * (centre - b) ** 2 / 2, 0)
    half = jnp.sqrt(2 * _DEPTH / bend)
    held = exponent > peak - _DEPTH
    # A point that holds mass extends the window to its neighbours.
    step = jnp.where(narrow, jnp.sqrt(variance), jnp.inf)
    below = jnp.maximum(jnp.append(y[:1], y[:-1]), y - step)
    above = jnp.minimum(jnp.append(y[1:], y[-1:]), y + step)
    lower = jnp.min(jnp.where(held, below, b))
    upper = jnp.max(jnp.where(held, above, b))
    lower = jnp.minimum(lower, jnp.where(narrow, centre - half, b))
    upper = jnp.maximum(upper, jnp.where(narrow, centre + half, b))
    return jnp.maximum(lower, y[0]), jnp.minimum(upper, y[-1])


def log_average(
    grid: GradedGrid,
    logs: Float[Array, " n"],
    variance: Array,
    x: Array,
    bends: Sequence[Layer],
    nodes: int,
) -> Array:
    """Return log E exp f(x + √variance·z) at each x, where f has the values `logs` on the grid.

    z is standard normal. Each average has nodes of its own, in the window that holds its mass. So
    the variance may be far below the grid's spacing, or far above a layer's width. Each of f's
    `bends` takes two panels of this many `nodes`, which are constants under differentiation.
    """
    fixed = stop_gradient((logs, variance))
    lower, upper = jax.vmap(lambda x: _window(grid.points, *fixed, x))(stop_gradient(x))

    def rule(lower: Array, upper: Array) -> tuple[Array, Array]:
        # A window that misses a bend is cut in the middle, so that no panel is wasted.
        middle, length = (lower + upper) / 2, upper - lower
        missed = [jnp.abs(position - middle) > length / 2 for position, _ in bends]
        cuts = [
            (jnp.where(out, middle, position), jnp.where(out, length, width))
            for out, (position, width) in zip(missed, bends, strict=True)
        ]
        return graded_rule(lower, upper, cuts, nodes)

    y, weights = jax.vmap(rule)(lower, upper)
    exponent = grid.at(logs, y) - (y - x[:, None]) ** 2 / (2 * variance)
    peak = stop_gradient(exponent.max(axis=1))
    mass = jnp.sum(weights * jnp.exp(exponent - peak[:, None]), axis=1)
    return peak + jnp.log(mass) - jnp.log(variance) / 2 - LOG_SQRT_2PI
