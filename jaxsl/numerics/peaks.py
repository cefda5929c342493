"""The maximum of an expensive smooth function that may have several almost equal peaks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_PEAKS = 5
# Each round fits a parabola around each peak, this much narrower than the one before.
_ROUNDS, _NARROWING = 2, 8.0


def _vertex(
    x: Float[Array, "peaks 3"], y: Float[Array, "peaks 3"], bounds: Array
) -> tuple[Array, Array]:
    """The highest point, between the bounds, of the parabola through each row of three points."""
    slopes = jnp.diff(y) / jnp.diff(x)
    bend = jnp.minimum((slopes[:, 1] - slopes[:, 0]) / (x[:, 2] - x[:, 0]), -1e-300)
    top = jnp.clip((x[:, 0] + x[:, 1] - slopes[:, 0] / bend) / 2, bounds[:, 0], bounds[:, 1])
    return top, y[:, 0] + (top - x[:, 0]) * (slopes[:, 0] + bend * (top - x[:, 1]))


def highest_peak(
    f: Callable[[Array], Array], grid: Float[Array, " points"], first: Array, contender: float
) -> tuple[Array, Array]:
    """The greatest value of f over the range of the grid, and where it is. NaN if f gives one.

    `first` is f at the first point, where f itself is not called. Only peaks of the grid above
    `contender` are refined. f is traced once, since it is long to compile.
    """

    def evaluate(stage: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        points, count, scan, *_ = state
        values = jax.lax.fori_loop(
            0, count, lambda k, values: values.at[k].set(f(points[k])), jnp.zeros_like(points)
        )
        scan = jnp.where(stage == 0, jnp.append(first, values), scan)
        inner = scan[1:-1]
        is_peak = (inner >= scan[:-2]) & (inner >= scan[2:]) & (inner > contender)
        heights, peaks = jax.lax.top_k(jnp.where(is_peak, inner, -jnp.inf), _PEAKS)
        around = peaks[:, None] + jnp.arange(3, dtype=peaks.dtype)[None]
        x = jnp.where(stage == 0, grid[around], points[: 3 * _PEAKS].reshape(-1, 3))
        y = jnp.where(stage == 0, scan[around], values[: 3 * _PEAKS].reshape(-1, 3))
        margin = jnp.diff(grid[around]) / _NARROWING
        tops, best = _vertex(x, y, grid[around][:, ::2] + 2 * margin * jnp.array([[1.0, -1.0]]))
        width = jnp.minimum(x[:, 1] - x[:, 0], x[:, 2] - x[:, 1]) / _NARROWING
        stencils = tops[:, None] + width[:, None] * jnp.array([[-1.0, 0.0, 1.0]])
        real = heights > -jnp.inf
        count = 3 * jnp.sum(real).astype(jnp.int32)
        points = points.at[: 3 * _PEAKS].set(stencils.ravel())
        return points, count, scan, tops, jnp.where(real, best, -jnp.inf)

    blank = jnp.zeros(_PEAKS, grid.dtype)
    state = grid[1:], jnp.int32(grid.size - 1), jnp.zeros_like(grid), blank, blank
    *_, scan, tops, best = jax.lax.fori_loop(0, _ROUNDS + 1, evaluate, state)
    values, places = jnp.append(scan, best), jnp.append(grid, tops)
    return jnp.max(values), places[jnp.argmax(values)]
