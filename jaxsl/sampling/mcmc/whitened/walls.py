"""The walls that trajectories meet: the edges of the factor, and the bounds of the prior."""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsl.inference.patterns import product
from jaxsl.inference.table import Table
from jaxsl.models.instance import FARTHEST
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.sampling.mcmc.collision import barrier, wall_edges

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


def _families(table: Table) -> Iterator[tuple[Array, ...]]:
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
    table: Table, rows: Float[Array, "k r"], centre: Float[Array, " r"], flat: bool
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
