"""The step f → log E exp f(x + √Δ z), for a function on a graded grid.

Each average has nodes of its own, in the window that holds its mass. So Δ may be far below the
grid's spacing, or far above a layer's width. The nodes are constants under differentiation.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxsl.numerics.averages import Layer, graded_rule
from jaxsl.numerics.grid import GradedGrid
from jaxsl.numerics.tails import LOG_SQRT_2PI

# A window ends where the log of the integrand is this far below its peak.
_DEPTH = 30.0


def grid_around(layers: Sequence[Layer], bulk: Array, reach: Array, size: int) -> GradedGrid:
    """It also crowds within ±bulk, which counts as two layers, and is geometric far out."""
    return GradedGrid([*[(0 * bulk, bulk)] * 2, *layers], jnp.full_like(bulk, jnp.inf), reach, size)


def _window(y: Array, logs: Float[Array, " n"], variance: Array, x: Array) -> tuple[Array, Array]:
    """Where N(y; x, variance)·exp(logs) has its mass."""
    size = y.size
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
    grid: GradedGrid,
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
