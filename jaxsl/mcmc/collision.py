"""Where motion along a great circle first meets an edge of the factor.

On w cos θ + v sin θ each stability is a sinusoid in θ, so the angle at which it meets an edge
solves a quadratic in tan(θ/2).

The walls that trajectories meet: the edges of the factor, and the bounds of the prior.
"""

import math
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsl.backend.compiling import compiled, is_traced
from jaxsl.inference.sites import EpProblem
from jaxsl.models.factor import Factor, is_stepwise, panels
from jaxsl.models.instance import FARTHEST
from jaxsl.models.parameters import Parameter, cast
from jaxsl.patterns.linear_map import product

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


# Hard walls further than this many deviations from the mean are left out of the trajectories. A
# move that ends beyond one is refused, so it stays exact.
# Fitted: `python -m benchmarks.constants whitened-moves`.
_NEAR = 5.0
# Off flat walls, a bounce reads a row of their Gram matrix, if that has at most this many entries.
MOST_WALL_PAIRS = 250_000_000


class Walls(eqx.Module):
    """Each is row·u = level, times the radius ‖v‖/√N on the sphere. The rows have unit length.

    Those that are only padding have a row of zeros and a level of −1, so nothing meets them.

    Attributes:
        jumps: the energy that it takes to pass below each. None if all are hard, and so infinite.
        flat: all are planes.
    """

    rows: Float[Array, "walls r"]
    levels: Float[Array, " walls"]
    jumps: Float[Array, " walls"] | None
    gram: Float[Array, "walls walls"] | None
    flat: bool = eqx.field(static=True)

    @property
    def hard(self) -> Array:
        return jnp.full(len(self.rows), True) if self.jumps is None else jnp.isinf(self.jumps)

    def forward(self, u: Float[Array, " n"]) -> Float[Array, " walls"]:
        """rows·u."""
        return product(u[: self.rows.shape[1]], self.rows.T)

    def normal(self, index: Array, n: int) -> Float[Array, " n"]:
        """One row, with zeros along the complement."""
        return jnp.pad(self.rows[index], (0, n - self.rows.shape[1]))


def _families(table: EpProblem) -> Iterator[tuple[Array, ...]]:
    """For each edge and bound: the index of each wall's row, its sign, its level and its jump."""
    factor, m = table.model.factor, len(table.rows)
    edges, one = wall_edges(factor), jnp.ones((), table.rows.dtype)
    for k, edge in enumerate(edges):
        if edge is not None:
            last, jump = k == len(edges) - 1, jnp.inf * one
            if k > 0 and not last:
                jump = barrier(cast(factor, jnp.float32), k, False).astype(one.dtype)
            yield jnp.arange(m), -one if last else one, edge + table.offsets, jump
    for sign, bound in zip((one, -one), table.limits, strict=True):
        if bound is not None:
            yield m + jnp.arange(table.n), sign, bound, jnp.inf * one


def all_walls(
    table: EpProblem, rows: Float[Array, "k r"], centre: Float[Array, " r"], flat: bool
) -> tuple[Walls | None, Array, Int[Array, ""]]:
    """The walls, nearest first; which of the rows have a near one; and how many are near.

    `rows` are the table's in u, followed by those of the weights if they are bounded.
    """
    families = [jnp.broadcast_arrays(*family) for family in _families(table)]
    if not families:
        return None, jnp.zeros(len(rows), bool), jnp.int32(0)
    index, signs, levels, jumps = map(jnp.concatenate, zip(*families, strict=True))
    lengths = jnp.linalg.norm(rows, axis=1)[index]
    real = (lengths > 0) & (jnp.abs(levels) < FARTHEST / 2)
    scales = jnp.where(real, signs / lengths, 0)
    levels, jumps = jnp.where(real, scales * levels, -1), jnp.where(real, jumps, jnp.inf)
    distances = jnp.where(
        jnp.isinf(jumps), scales * product(rows, centre)[index] - levels, -jnp.inf
    )
    distances = jnp.where(real, distances, jnp.inf)
    order, near = jnp.argsort(distances), distances < _NEAR
    soft = len(wall_edges(table.model.factor)) > 2
    normals = rows[index[order]] * scales[order, None]
    walls = Walls(normals, levels[order], jumps[order] if soft else None, None, flat)
    return cast(walls, jnp.float32), jnp.zeros(len(rows), bool).at[index].max(near), near.sum()


def _rounded_up(count: int, flat: bool) -> int:
    """To one of two sizes an octave, or fewer, so that the folds of a table share programs.

    A spare wall costs a bounce N times as much if it is curved.
    """
    unit = 2 ** max(count.bit_length() - 2, 8 if flat else 6)
    return -(-max(count, 1) // unit) * unit


@compiled
def _first(walls: Walls, count: int) -> Walls:
    rows, levels, jumps = jax.tree.map(lambda x: x[:count], (walls.rows, walls.levels, walls.jumps))
    gram = product(rows, rows.T) if walls.flat and count**2 <= MOST_WALL_PAIRS else None
    return Walls(rows, levels, jumps, gram, walls.flat)


def nearest(walls: Walls, near: Array, least: int) -> Walls:
    """Those that are near, and at least `least`. A trace cannot count: it takes that, or all."""
    count = least or len(walls.rows)
    if not is_traced(near):
        count = max(_rounded_up(int(near), walls.flat), least)
    return _first(walls, min(count, len(walls.rows)))
