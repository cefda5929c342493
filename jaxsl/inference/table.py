"""The signed patterns in float64, in as few coordinates as they need."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Int

from jaxsl.inference.patterns import in_float32, product
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.outline import Outline
from jaxsl.numerics.padding import pad_rows, padded_rows


class Complement(eqx.Module):
    """An orthonormal basis of the N − r directions that no row touches, in O(Nr) numbers.

    It is the last columns of a product of Householder reflections, I − V T Vᵀ, so coordinates z
    stand for z at the places `free`, less left·right·z.
    """

    free: Int[Array, " c"]
    left: Float[Array, "n r"]
    right: Float[Array, "r c"]

    def embed(self, z: Float[Array, " c"]) -> Float[Array, " n"]:
        return (-product(product(z, self.right.T), self.left.T)).at[self.free].add(z)

    def project(self, w: Float[Array, " n"]) -> Float[Array, " c"]:
        return w[self.free] - product(product(w, self.left), self.right)


def width(m: int, n: int) -> int:
    """The number r of coordinates that are whitened: all, unless the rows span at most half."""
    return min(padded_rows(m, n), n) if 2 * m <= n else n


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The rows that are not all zero. A stability is rows·spanᵀ·w − offsets.

    Attributes:
        span: an orthonormal basis that holds the rows; None for the weights' own coordinates.
    """

    instance: Instance
    shape: Outline
    present: np.ndarray
    rows: Float[np.ndarray, "m r"]
    span: Float[np.ndarray, "n r"] | None = None
    complement: Complement | None = None

    @property
    def offsets(self) -> Float[np.ndarray, " m"]:
        return offsets_of(self.instance)[self.present]

    def to_weights(self, vectors: np.ndarray) -> np.ndarray:
        """Vectors, one a row, from the table's coordinates to the weights'."""
        return vectors if self.span is None else vectors @ self.span.T

    def from_weights(self, weights: np.ndarray) -> np.ndarray:
        """And back, leaving out the complement."""
        return weights if self.span is None else weights @ self.span

    def distinct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row once, with its offset."""
        images = self.rows @ np.random.default_rng(0).standard_normal(self.rows.shape[1])
        first = np.sort(np.unique(images + 1j * self.offsets, return_index=True)[1])
        return self.rows if len(first) == len(self.rows) else self.rows[first], self.offsets[first]

    def term_sizes(self, mean_squares: np.ndarray) -> np.ndarray:
        """For every pattern, the root of the sum of squares of the terms in its stability."""
        x: Any = np.asarray(self.instance.patterns)
        sums = np.einsum("mn,mn,n->m", x, x, mean_squares, dtype=np.float64, casting="unsafe")
        return np.sqrt(sums / self.instance.n + offsets_of(self.instance) ** 2)


def make_table(instance: Instance, shape: Outline) -> Table:
    """The table of an instance, for a prior of this shape."""
    rows = np.array(instance.patterns, np.float64)
    rows *= np.asarray(instance.labels, np.float64)[:, None] / np.sqrt(instance.n)
    present = rows.any(axis=1) & np.isfinite(offsets_of(instance))
    rows = rows if present.all() else rows[present]
    m, n = rows.shape
    r = width(m, n)
    if r == n or m == 0 or not shape.isotropic:
        return Table(instance, shape, present, rows)
    # With the largest columns first, each coordinate keeps its own relative accuracy.
    order = np.argsort(-np.abs(rows).max(axis=0), kind="stable")
    packed, triangle, _ = scipy.linalg.lapack.dgeqrt(r, pad_rows(rows, r).T[order])
    reflectors = np.tril(packed, -1) + np.eye(n, r)
    left, back = reflectors @ np.triu(triangle), np.argsort(order)
    span = (np.eye(n, r) - left @ reflectors[:r].T)[back]
    free = jnp.asarray(order[r:], jnp.int32)
    complement = Complement(free, in_float32(left[back]), in_float32(reflectors[r:].T))
    return Table(instance, shape, present, rows @ span, span, complement)
