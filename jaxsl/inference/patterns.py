"""The signed patterns as a linear map from weights to stabilities."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.models.instance import FARTHEST
from jaxsl.numerics.hardware import on_one_cpu

# A GPU's default float32 product keeps 10 bits, far too few once the variance is 1e-5.
_FULL_FLOAT32 = "highest"
# A matrix is stored a second time, transposed, if it has at most this many entries.
_TRANSPOSED_ENTRIES = 50_000_000


def product(a: Array, b: Array) -> Array:
    """a @ b at full float32 precision on every device."""
    return jnp.matmul(a, b, precision=_FULL_FLOAT32)


class RightFactor(eqx.Module):
    """A matrix for products a @ matrix, which a CPU may take a third faster from its transpose."""

    stored: Array
    transposed: bool = eqx.field(static=True)

    def __init__(self, matrix: Array) -> None:
        self.transposed = on_one_cpu() and matrix.size <= _TRANSPOSED_ENTRIES
        self.stored = matrix.T if self.transposed else matrix

    @staticmethod
    def memory(entries: int) -> int:
        """The most bytes that it adds."""
        return 4 * entries if entries <= _TRANSPOSED_ENTRIES and on_one_cpu() else 0

    def after(self, a: Array) -> Array:
        """a @ matrix."""
        axes = ((a.ndim - 1,), (int(self.transposed),)), ((), ())
        return jax.lax.dot_general(a, self.stored, axes, precision=_FULL_FLOAT32)


def in_float32(array: Any) -> Array:
    """On the default device."""
    return jnp.asarray(array, jnp.float32)


class Patterns(eqx.Module):
    """X = diag(labels)·patterns/√N, applied without making a signed copy of the matrix.

    Rows of zeros follow the instance's own, so that instances of about one size share programs.

    Attributes:
        norms: ‖X_μ‖², about 1 for random patterns. A row of zeros, which `signs` removes from
            every product, has the mean of the others, and so changes no scale.
        given: which rows are the instance's own.
    """

    matrix: Float[Array, "m n"]
    signs: Float[Array, " m"]
    norms: Float[Array, " m"]
    given: Bool[Array, " m"]
    offsets: Float[Array, " m"] | None

    @property
    def present(self) -> Bool[Array, " m"]:
        """Which rows are not all zero, or infinitely offset. The samplers ignore the others."""
        return self.signs != 0

    @property
    def shape(self) -> tuple[int, int]:
        """The rows, with the padding, and N."""
        return self.signs.shape[0], self.matrix.shape[1]

    def forward(self, weights: Float[Array, " n"]) -> Float[Array, " m"]:
        """X w."""
        return self.signs * product(weights, self.matrix.T)

    def shifted(self, images: Float[Array, " m"]) -> Float[Array, " m"]:
        """The stabilities that go with X w."""
        return images if self.offsets is None else images - self.offsets

    def stabilities(self, weights: Float[Array, " n"]) -> Float[Array, " m"]:
        """X w − b."""
        return self.shifted(self.forward(weights))

    def backward(self, forces: Float[Array, " m"]) -> Float[Array, " n"]:
        """Xᵀ g."""
        return product(self.signs * forces, self.matrix)


def signed(matrix: Float[Array, "m n"], labels: Array, offsets: Array | None) -> Patterns:
    """Of arrays in float32, whose padding has the label 0."""
    n = matrix.shape[1]
    norms = jnp.einsum("mn,mn->m", matrix, matrix, precision=_FULL_FLOAT32) / n
    present = norms > 0
    if offsets is not None:  # no weights change an infinite stability
        present, offsets = present & jnp.isfinite(offsets), jnp.clip(offsets, -FARTHEST, FARTHEST)
    usual = jnp.sum(
        jnp.where(present, norms, 0) / jnp.maximum(jnp.sum(present, dtype=norms.dtype), 1)
    )
    filler = jax.lax.stop_gradient(jnp.where(usual > 0, usual, 1))
    signs = jnp.where(present, labels / n**0.5, 0)
    return Patterns(matrix, signs, jnp.where(present, norms, filler), labels != 0, offsets)
