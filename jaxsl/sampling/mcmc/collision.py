"""Where motion along a great circle first meets an edge of the factor.

On w cos θ + v sin θ each stability is a sinusoid in θ, so the angle at which it meets an edge
solves a quadratic in tan(θ/2).
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.factor import Factor, is_stepwise, panels
from jaxsl.models.parameters import Parameter

# Some of the walls.
Where = slice | Array | np.ndarray


def wall_edges(factor: Factor) -> tuple[Parameter, ...]:
    """The edges that motion stops at. A factor with a slope leaves its breaks to Metropolis.

    So does one with holes, which a chain could never cross if it bounced off them.
    """
    lower, *breaks, upper = panels(factor)
    return (lower, *breaks, upper) if is_stepwise(factor) else (lower, upper)


def is_curved(factor: Factor) -> bool:
    """Whether some wall is not a plane through the origin."""
    return any(edge is not None and edge != 0 for edge in wall_edges(factor))


def has_walls(factor: Factor) -> bool:
    """Whether motion has anything to meet."""
    return any(edge is not None for edge in wall_edges(factor))


def cells_of(factor: Factor, s: Array) -> Array:
    """Which panel between the walls each stability is in; one 0 if there is only one panel."""
    return sum(((s >= edge).astype(jnp.int32) for edge in wall_edges(factor)[1:-1]), jnp.int32(0))


def falling_to(edge: Array, s: Array, r: Array) -> Array:
    """The `inverse_hitting_time` of one wall, from above."""
    gap, total = jnp.maximum(s - edge, 0), s + edge
    square = r * r + gap * total
    root = jnp.sqrt(jnp.maximum(square, 0))
    falling = r < 0  # the two forms of the root, each free of cancellation on its side
    found = jnp.where(falling, root - r, total) / (jnp.where(falling, gap, root + r) + 1e-30)
    return jnp.where(square > 0, found, 0)


def inverse_hitting_time(factor: Factor, s: Array, r: Array, cells: Array) -> Array:
    """1/tan(θ/2) for the first θ at which s cos θ + r sin θ meets a wall; 0 if that is after π."""
    walls, most = wall_edges(factor), jnp.zeros_like(s)
    for k, edge in enumerate(walls):
        for side, cell in ((1, k), (-1, k - 1)):
            if edge is not None and 0 <= cell < len(walls) - 1:
                found = falling_to(side * edge, side * s, side * r)
                most = jnp.maximum(most, jnp.where(cells == cell, found, 0))
    return most


def _argmax(x: Array) -> Array:
    """Two plain reductions, which are several times faster than `jnp.argmax` on a CPU."""
    index = np.arange(x.size, dtype=x.dtype)
    return jnp.max(jnp.where(x == jnp.max(x), index, 0)).astype(jnp.int32)


def soonest(inverse_time_at: Callable[[Where], Array], m: int) -> tuple[Array, Array]:
    """The index and the value of the greatest of m inverse hitting times, in one pass over them.

    `inverse_time_at` takes a slice or indices. The pass folds them into rows and keeps the
    greatest of each column. Only the best column, and what filled no row, are then computed again.
    """
    rows = min(1 + math.isqrt(m) // 4, 32)
    columns = m // rows
    best = _argmax(jnp.max(inverse_time_at(slice(rows * columns)).reshape(rows, columns), axis=0))
    first = np.append(columns * np.arange(rows), np.arange(rows * columns, m)).astype(np.int32)
    candidates = first + jnp.where(np.arange(first.size) < rows, best, 0)
    found = inverse_time_at(candidates)
    return candidates[_argmax(found)], jnp.max(found)


def barrier(factor: Factor, cell: Array | int, upwards: Array | bool) -> Array:
    """The energy that it takes to leave a panel in this direction."""
    walls = wall_edges(factor)
    jumps = [
        jnp.diff(-factor.log_weight(edge + jnp.array([-1e-3, 1e-3], jnp.float32)))[0]
        for edge in walls[1:-1]
    ]
    return jnp.where(
        upwards, jnp.array([*jumps, jnp.inf])[cell], -jnp.array([-jnp.inf, *jumps])[cell]
    )
