"""The signed patterns as a linear map from weights to stabilities."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.models.instance import Instance
from jaxsl.numerics.compiling import being_compiled, compiled, is_traced
from jaxsl.numerics.hardware import platform

# A GPU's default float32 product keeps 10 bits, far too few once the variance is 1e-5.
_FULL_FLOAT32 = "highest"
# A matrix is stored a second time, transposed, if it has at most this many entries.
_TRANSPOSED_ENTRIES = 50_000_000


def product(a: Array, b: Array) -> Array:
    """a @ b at full float32 precision on every device."""
    return jnp.matmul(a, b, precision=_FULL_FLOAT32)


def on_one_cpu(matrix: Array) -> bool:
    """Whether it is known to lie whole on a CPU, which under a transformation it is not."""
    eager = not (is_traced(matrix) or being_compiled())
    return eager and [device.platform for device in matrix.devices()] == ["cpu"]


class RightFactor(eqx.Module):
    """A matrix for products a @ matrix, which a CPU may take a third faster from its transpose."""

    stored: Array
    transposed: bool = eqx.field(static=True)

    def __init__(self, matrix: Array) -> None:
        self.transposed = on_one_cpu(matrix) and matrix.size <= _TRANSPOSED_ENTRIES
        self.stored = _transposed(matrix) if self.transposed else matrix

    @staticmethod
    def memory(entries: int) -> int:
        """The most bytes that it adds."""
        return 4 * entries if entries <= _TRANSPOSED_ENTRIES and platform() == "cpu" else 0

    def after(self, a: Array) -> Array:
        """a @ matrix."""
        axes = ((a.ndim - 1,), (int(self.transposed),)), ((), ())
        return jax.lax.dot_general(a, self.stored, axes, precision=_FULL_FLOAT32)


@compiled
def _transposed(matrix: Array) -> Array:
    return matrix.T


def in_float32(array: Any) -> Array:
    """On the default device."""
    return jnp.asarray(array, jnp.float32)


class Patterns(eqx.Module):
    """X = diag(labels)·patterns/√N, applied without making a signed copy of the matrix.

    Attributes:
        norms: ‖X_μ‖², about 1 for random patterns. It is 1 for an all-zero row, which
            `signs` removes from every product.
    """

    matrix: Float[Array, "m n"]
    signs: Float[Array, " m"]
    norms: Float[Array, " m"]
    offsets: Float[Array, " m"] | None

    def __init__(self, instance: Instance, put: Callable[[Any], Array] = in_float32) -> None:
        """`put` moves an array to the devices, and may append rows of zeros."""
        self.matrix = put(instance.patterns)
        self.signs, self.norms = _signs_and_norms(self.matrix, put(instance.labels))
        self.offsets = None if instance.offsets is None else put(instance.offsets)

    @property
    def present(self) -> Bool[Array, " m"]:
        """Which rows are not all zero. The samplers ignore the others."""
        return self.signs != 0

    @property
    def shape(self) -> tuple[int, int]:
        """M and N."""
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


@compiled
def _signs_and_norms(matrix: Float[Array, "m n"], labels: Array) -> tuple[Array, Array]:
    n = matrix.shape[1]
    norms = jnp.einsum("mn,mn->m", matrix, matrix, precision=_FULL_FLOAT32) / n
    return jnp.where(norms > 0, labels / n**0.5, 0), jnp.where(norms > 0, norms, 1)
