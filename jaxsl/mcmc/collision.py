"""The walls that HMC trajectories bounce off, and when and how they are met.

A wall is an edge of the factor, or a bound of the prior. On the great circle w cos θ + v sin θ, a
stability is s cos θ + r sin θ. It meets an edge κ where c = 1/tan(θ/2) solves

    (s − κ)·c² + 2r·c − (s + κ) = 0.

The wall that is met first has the largest root, so no trigonometric function is needed for each
wall. The motion is reflected at a hard wall. At a finite jump of the energy it is refracted if it
has the kinetic energy to cross (Afshar and Domke, "Reflection, Refraction, and Hamiltonian Monte
Carlo", NeurIPS 2015).

The first half of this module serves both billiards. The second builds the `Walls` of `whitened`.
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
from jaxsl.models.instance import FARTHEST
from jaxsl.models.likelihood import Factor, is_stepwise, panels
from jaxsl.models.parameters import Parameter, cast
from jaxsl.patterns.linear_map import product

# An index of this type selects some of the walls.
Where = slice | Array | np.ndarray

# Trajectories ignore hard walls that lie more than this many standard deviations from the mean. A
# move that ends beyond such a wall is rejected, so the kernel stays exact.
# Fitted: `python -m benchmarks.constants whitened-moves`.
_NEAR = 5.0
# A bounce off flat walls reads a row of their Gram matrix, if that has at most this many entries.
MOST_WALL_PAIRS = 250_000_000


def wall_edges(factor: Factor) -> tuple[Parameter, ...]:
    """Return the stabilities at which motion bounces or refracts, with None for an open end.

    Only a stepwise factor has inner walls. A factor with a slope leaves its breaks to the
    Metropolis test. So does one with holes, which a chain could never cross if it bounced off them.
    """
    lower, *breaks, upper = panels(factor)
    return (lower, *breaks, upper) if is_stepwise(factor) else (lower, upper)


def is_curved(factor: Factor) -> bool:
    """Return whether some wall is not a plane through the origin."""
    return any(edge is not None and edge != 0 for edge in wall_edges(factor))


def has_walls(factor: Factor) -> bool:
    """Return whether the factor has any edge that motion bounces off or refracts at."""
    return any(edge is not None for edge in wall_edges(factor))


def cells_of(factor: Factor, s: Array) -> Array:
    """Return the index of the piece between walls that holds each stability.

    If the factor has only one piece, the result is the scalar 0.
    """
    return sum(((s >= edge).astype(jnp.int32) for edge in wall_edges(factor)[1:-1]), jnp.int32(0))


def falling_to(edge: Array, s: Array, r: Array) -> Array:
    """Return 1/tan(θ/2) for the first θ at which s cos θ + r sin θ falls to this edge.

    The result is at most 0 if that does not happen before θ = π.
    """
    gap, total = jnp.maximum(s - edge, 0), s + edge
    square = r * r + gap * total
    root = jnp.sqrt(jnp.maximum(square, 0))
    # The root has two forms, and each is free of cancellation for one sign of r.
    falling = r < 0
    found = jnp.where(falling, root - r, total) / (jnp.where(falling, gap, root + r) + 1e-30)
    return jnp.where(square > 0, found, 0)


def inverse_hitting_time(factor: Factor, s: Array, r: Array, cells: Array) -> Array:
    """Return 1/tan(θ/2) for the first θ at which s cos θ + r sin θ meets a wall of its piece.

    The result is 0 if that does not happen before θ = π.
    """
    walls, most = wall_edges(factor), jnp.zeros_like(s)
    for k, edge in enumerate(walls):
        for side, cell in ((1, k), (-1, k - 1)):
            if edge is not None and 0 <= cell < len(walls) - 1:
                found = falling_to(side * edge, side * s, side * r)
                most = jnp.maximum(most, jnp.where(cells == cell, found, 0))
    return most


def _argmax(x: Array) -> Array:
    """Return the index of the maximum. On a CPU, this is several times faster than `jnp.argmax`."""
    index = np.arange(x.size, dtype=x.dtype)
    return jnp.max(jnp.where(x == jnp.max(x), index, 0)).astype(jnp.int32)


def soonest(inverse_time_at: Callable[[Where], Array], m: int) -> tuple[Array, Array]:
    """Return the index and the value of the largest of m inverse hitting times, in one pass.

    `inverse_time_at` takes a slice or an array of indices. The pass folds the times into rows, and
    keeps the maximum of each column. Only the best column, and the times that filled no row, are
    then computed again.
    """
    rows = min(1 + math.isqrt(m) // 4, 32)
    columns = m // rows
    best = _argmax(jnp.max(inverse_time_at(slice(rows * columns)).reshape(rows, columns), axis=0))
    first = np.append(columns * np.arange(rows), np.arange(rows * columns, m)).astype(np.int32)
    candidates = first + jnp.where(np.arange(first.size) < rows, best, 0)
    found = inverse_time_at(candidates)
    return candidates[_argmax(found)], jnp.max(found)


def barrier(factor: Factor, cell: Array | int, upwards: Array | bool) -> Array:
    """Return the energy that it takes to leave this piece of the factor, upwards or downwards."""
    walls = wall_edges(factor)
    jumps = [
        jnp.diff(-factor.log_weight(edge + jnp.array([-1e-3, 1e-3], jnp.float32)))[0]
        for edge in walls[1:-1]
    ]
    above, below = jnp.array([*jumps, jnp.inf]), jnp.array([-jnp.inf, *jumps])
    return jnp.where(upwards, above[cell], -below[cell])


def refracted(rate: Array, cost: Array, hit: Array) -> tuple[Array, Array]:
    """Return the normal velocity after a chain meets a jump, and whether it crosses the jump.

    Crossing lowers the square of that velocity by `cost`. A chain that is too slow is reflected.
    """
    square = rate**2 - cost
    crosses = hit & (square > 0)
    return jnp.where(crosses, jnp.sign(rate) * jnp.sqrt(jnp.maximum(square, 0)), -rate), crosses


class Walls(eqx.Module):
    """Walls in the whitened coordinates u.

    A wall is the set row·u = level. On the sphere, the level is multiplied by the radius ‖v‖/√N.
    The rows have unit length. A wall that is only padding has a row of zeros and the level −1, so
    nothing meets it.

    Attributes:
        jumps: the energy that it takes to pass below each wall. It is infinite for a hard wall, and
            None if all are hard.
        gram: the products of the rows with each other, if the walls are flat and these fit.
        flat: whether all the walls are planes.
    """

    rows: Float[Array, "walls r"]
    levels: Float[Array, " walls"]
    jumps: Float[Array, " walls"] | None
    gram: Float[Array, "walls walls"] | None
    flat: bool = eqx.field(static=True)

    @property
    def hard(self) -> Array:
        """Whether each wall is impassable."""
        return jnp.full(len(self.rows), True) if self.jumps is None else jnp.isinf(self.jumps)

    def forward(self, u: Float[Array, " n"]) -> Float[Array, " walls"]:
        """Return rows·u."""
        return product(u[: self.rows.shape[1]], self.rows.T)

    def normal(self, index: Array, n: int) -> Float[Array, " n"]:
        """Return one row, padded with zeros in the directions that no pattern touches."""
        return jnp.pad(self.rows[index], (0, n - self.rows.shape[1]))


def _families(problem: EpProblem) -> Iterator[tuple[Array, ...]]:
    """Yield the row indices, sign, levels and jump of the walls at each edge and each bound."""
    factor, m = problem.model.factor, len(problem.rows)
    edges, one = wall_edges(factor), jnp.ones((), problem.rows.dtype)
    for k, edge in enumerate(edges):
        if edge is not None:
            last, jump = k == len(edges) - 1, jnp.inf * one
            if k > 0 and not last:
                jump = barrier(cast(factor, jnp.float32), k, False).astype(one.dtype)
            yield jnp.arange(m), -one if last else one, edge + problem.offsets, jump
    for sign, bound in zip((one, -one), problem.limits, strict=True):
        if bound is not None:
            yield m + jnp.arange(problem.n), sign, bound, jnp.inf * one


def all_walls(
    problem: EpProblem, rows: Float[Array, "k r"], centre: Float[Array, " r"], flat: bool
) -> tuple[Walls | None, Array, Int[Array, ""]]:
    """Return the walls, nearest first, which rows have a near wall, and how many walls are near.

    Args:
        rows: the problem's rows in the coordinates u, followed by those of the weights if the prior
            bounds them.
        centre: the point u from which distances are measured.
    """
    families = [jnp.broadcast_arrays(*family) for family in _families(problem)]
    if not families:
        return None, jnp.zeros(len(rows), bool), jnp.int32(0)
    index, signs, levels, jumps = map(jnp.concatenate, zip(*families, strict=True))
    lengths = jnp.linalg.norm(rows, axis=1)[index]
    real = (lengths > 0) & (jnp.abs(levels) < FARTHEST / 2)
    scales = jnp.where(real, signs / lengths, 0)
    levels, jumps = jnp.where(real, scales * levels, -1), jnp.where(real, jumps, jnp.inf)
    # Finite jumps go first, since none of them may be left out. Padding goes last.
    gaps = scales * product(rows, centre)[index] - levels
    distances = jnp.where(real, jnp.where(jnp.isinf(jumps), gaps, -jnp.inf), jnp.inf)
    order, near = jnp.argsort(distances), distances < _NEAR
    soft = len(wall_edges(problem.model.factor)) > 2
    normals = rows[index[order]] * scales[order, None]
    walls = Walls(normals, levels[order], jumps[order] if soft else None, None, flat)
    return cast(walls, jnp.float32), jnp.zeros(len(rows), bool).at[index].max(near), near.sum()


def _rounded_up(count: int, flat: bool) -> int:
    """Round a number of walls up, so that the folds of a table share compiled programs.

    There are at most two sizes in an octave. Curved walls are rounded more finely, since a spare
    one costs a bounce N times as much as a flat one.
    """
    unit = 2 ** max(count.bit_length() - 2, 8 if flat else 6)
    return -(-max(count, 1) // unit) * unit


@compiled
def _first_walls(walls: Walls, count: int) -> Walls:
    """Return the first `count` walls, with their Gram matrix if a bounce can use it."""
    rows, levels, jumps = jax.tree.map(lambda x: x[:count], (walls.rows, walls.levels, walls.jumps))
    gram = product(rows, rows.T) if walls.flat and count**2 <= MOST_WALL_PAIRS else None
    return Walls(rows, levels, jumps, gram, walls.flat)


def nearest(walls: Walls, near: Array, least: int) -> Walls:
    """Return the `near` nearest walls, but at least `least` of them.

    Under a trace, `near` cannot set a shape. The result then has `least` walls, or all if that is
    0.
    """
    count = least or len(walls.rows)
    if not is_traced(near):
        count = max(_rounded_up(int(near), walls.flat), least)
    return _first_walls(walls, min(count, len(walls.rows)))
