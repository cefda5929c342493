"""A function on one graded grid, and the step f → (1/m) log E exp(m f(x + √Δ z)) on it.

The grid is even in ξ(x) = Σ asinh((x − position)/width), summed over the layers, and f is a
polynomial in ξ between its points. Each average has nodes of its own, in the window that holds its
mass. So Δ may be far below the grid's spacing, or far above a layer's width.

Where points and nodes lie is a constant under differentiation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxsl.numerics.averages import Layer, graded_rule
from jaxsl.numerics.bisection import bisect
from jaxsl.numerics.tails import LOG_SQRT_2PI

_STENCIL = 10
# The bulk of the field counts as this many layers.
_BULK_WEIGHT = 2.0
# From the values on a stencil to the coefficients of their polynomial, about its middle.
_TO_POWERS = np.linalg.inv(np.vander(np.arange(_STENCIL) - (_STENCIL - 1) / 2)).T
# A window ends where the log of the integrand is this far below its peak.
_DEPTH = 30.0


def _coordinate(layers: Sequence[Layer], x: Array) -> Array:
    total = jnp.zeros_like(x)
    for index, (position, width) in enumerate(layers):
        u = (x - position) / width
        side = jnp.where(u < 0, -1.0, 1.0)
        asinh = side * jnp.log(side * u + jnp.sqrt(1 + u * u))  # faster than XLA's own
        total += asinh if index else _BULK_WEIGHT * asinh
    return total


class Grid(NamedTuple):
    """Points that crowd around some layers."""

    points: Float[Array, " n"]
    layers: Sequence[Layer]

    @classmethod
    def around(cls, layers: Sequence[Layer], bulk: Array, reach: Array, size: int) -> "Grid":
        """`size` points from −reach to reach, which also crowd within ±bulk."""
        layers, reach = stop_gradient(([(0 * bulk, bulk), *layers], reach))
        wanted = jnp.linspace(_coordinate(layers, -reach), _coordinate(layers, reach), size)
        ends = jnp.full(size, -reach), jnp.full(size, reach)
        return cls(bisect(lambda x: _coordinate(layers, x) < wanted, *ends, 60), layers)

    def at(self, values: Float[Array, " n"], x: Array) -> Array:
        """The function with these values on the points, at any x. It is constant past the ends."""
        size, ends = self.points.size, self.points[jnp.array([0, -1])]
        first, last = _coordinate(self.layers, ends)
        place = (_coordinate(self.layers, jnp.clip(x, *ends)) - first) * (size - 1) / (last - first)
        start = jnp.clip(jnp.floor(place) - (_STENCIL // 2 - 1), 0, size - _STENCIL)
        stencils = jnp.stack([values[k : size - _STENCIL + 1 + k] for k in range(_STENCIL)], 1)
        rows = (stencils @ _TO_POWERS).at[start.astype(jnp.int32)].get(mode="clip")
        t = place - stop_gradient(start) - (_STENCIL - 1) / 2
        return jnp.sum(rows * jnp.stack([t**k for k in range(_STENCIL - 1, -1, -1)], -1), -1)

    def _window(self, logs: Float[Array, " n"], variance: Array, x: Array) -> tuple[Array, Array]:
        """Where N(y; x, variance)·exp(logs) has its mass."""
        y, size = self.points, self.points.size
        exponent = logs - (y - x) ** 2 / (2 * variance)
        near = jnp.clip(jnp.argmax(exponent), 1, size - 2) + jnp.arange(-1, 2)
        (a, b, c), (left, middle, right) = y[near], exponent[near]
        # A peak that is narrower than the spacing is the parabola through three points.
        rise, fall = (middle - left) / (b - a), (right - middle) / (c - b)
        bend = 2 * (rise - fall) / (c - a)
        narrow = bend * (c - a) ** 2 > 4
        bend = jnp.where(narrow, bend, 1)
        centre = jnp.clip((a + b) / 2 + rise / bend, a, c)
        peak = middle + jnp.where(narrow, bend * (centre - b) ** 2 / 2, 0)
        half = jnp.sqrt(2 * _DEPTH / bend)
        held = exponent > peak - _DEPTH
        # A point that holds mass takes the window on to its neighbours.
        step = jnp.where(narrow, jnp.sqrt(variance), jnp.inf)
        below = jnp.maximum(jnp.append(y[:1], y[:-1]), y - step)
        above = jnp.minimum(jnp.append(y[1:], y[-1:]), y + step)
        lower = jnp.min(jnp.where(held, below, b))
        upper = jnp.max(jnp.where(held, above, b))
        lower = jnp.minimum(lower, jnp.where(narrow, centre - half, b))
        upper = jnp.maximum(upper, jnp.where(narrow, centre + half, b))
        return jnp.maximum(lower, y[0]), jnp.minimum(upper, y[-1])

    def log_average(
        self,
        logs: Float[Array, " n"],
        variance: Array,
        x: Array,
        bends: Sequence[Layer],
        nodes: int,
    ) -> Array:
        """log E exp f(x + √variance·z) at each x, for the f whose values on the points are `logs`.

        Each of f's `bends` takes two panels of this many nodes.
        """
        fixed = stop_gradient((logs, variance))
        lower, upper = jax.vmap(lambda x: self._window(*fixed, x))(stop_gradient(x))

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
        exponent = self.at(logs, y) - (y - x[:, None]) ** 2 / (2 * variance)
        peak = stop_gradient(exponent.max(axis=1))
        mass = jnp.sum(weights * jnp.exp(exponent - peak[:, None]), axis=1)
        return peak + jnp.log(mass) - jnp.log(variance) / 2 - LOG_SQRT_2PI
