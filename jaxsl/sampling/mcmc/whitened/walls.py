"""The walls that flights meet in a chart: the edges of the factor, and the bounds of the prior."""

from collections.abc import Iterator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.inference.patterns import in_float32, product
from jaxsl.inference.table import Table
from jaxsl.models.factor import Factor
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.padding import pad_rows, padded_rows
from jaxsl.sampling.mcmc.collision import barrier, wall_edges

# Hard walls further than this many deviations from the mean are left out of the flights. A move
# that ends beyond one is refused, so it stays exact.
# Fitted: `python -m benchmarks.constants whitened-moves`.
_NEAR = 5.0
# Off flat walls, a bounce reads a row of their Gram matrix, if that has at most this many entries.
GRAM_ENTRIES = 250_000_000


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

    def forward(self, u: Float[Array, " n"]) -> Float[Array, " walls"]:
        """rows·u."""
        return product(u[: self.rows.shape[1]], self.rows.T)

    def normal(self, index: Array, n: int) -> Float[Array, " n"]:
        """One row, with zeros along the complement."""
        return jnp.pad(self.rows[index], (0, n - self.rows.shape[1]))


@compiled
def _gram(rows: Array) -> Array:
    return product(rows, rows.T)


def _rounded_up(count: int, flat: bool) -> int:
    """To one of two sizes an octave, or fewer, so that the folds of a table share programs.

    A spare wall costs a bounce N times as much if it is curved.
    """
    unit = 2 ** max(count.bit_length() - 2, 8 if flat else 6)
    return -(-max(count, 1) // unit) * unit


def _families(factor: Factor, table: Table) -> Iterator[tuple[np.ndarray, ...]]:
    """For each edge and bound: the index of each wall's row, its sign, its level and its jump."""
    (m, n), edges = table.rows.shape, wall_edges(factor)
    for k, edge in enumerate(edges):
        if edge is not None:
            inner, sign = 0 < k < len(edges) - 1, -1 if k == len(edges) - 1 else 1
            jump = float(barrier(factor, jnp.int32(k), jnp.bool_(False))) if inner else np.inf
            yield np.broadcast_arrays(np.arange(m), sign, float(edge) + table.offsets, jump)
    for sign, bound in ((1, table.shape.lower), (-1, table.shape.upper)):
        if np.isfinite(bound):
            yield np.broadcast_arrays(m + np.arange(n), sign, bound, np.inf)


def make_walls(
    factor: Factor, table: Table, rows: np.ndarray, centre: np.ndarray, least: int
) -> tuple[Walls | None, np.ndarray]:
    """At least this many, and the indices of the rows that have one near the centre.

    `rows` are the table's in the chart, followed by those of the weights if they are bounded.
    """
    families = list(_families(factor, table))
    if not (families and len(rows)):
        return None, np.zeros(0, int)
    index, signs, levels, jumps = map(np.concatenate, zip(*families, strict=True))
    scales = signs / np.sqrt(np.einsum("mr,mr->m", rows, rows))[index]
    distances = np.where(np.isinf(jumps), scales * ((rows @ centre)[index] - levels), -np.inf)
    near = distances < _NEAR
    flat = not (table.shape.prior.on_sphere and levels.any())
    count = max(_rounded_up(int(near.sum()), flat), least)
    count = min(count, padded_rows(len(index), rows.shape[1]))
    kept = np.argsort(distances, kind="stable")[:count]
    padding = 0, count - len(kept)
    normals = in_float32(pad_rows(rows[index[kept]] * scales[kept, None], count))
    jumps = np.pad(jumps[kept], padding, constant_values=np.inf)
    walls = Walls(
        normals,
        in_float32(np.pad((scales * levels)[kept], padding, constant_values=-1)),
        None if np.isinf(jumps).all() else in_float32(jumps),
        _gram(normals) if flat and count**2 <= GRAM_ENTRIES else None,
        flat,
    )
    return walls, index[near]
