"""The signed patterns as a linear map from weights to stabilities."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.instance import Instance

# A GPU's default float32 product keeps 10 bits, far too few once the variance is 1e-5.
PRECISION = "highest"


def product(a: Array, b: Array) -> Array:
    """a @ b at full float32 precision on every device."""
    return jnp.matmul(a, b, precision=PRECISION)


class Patterns(eqx.Module):
    """X = diag(labels)·patterns/√N, applied without making a signed copy of the matrix.

    Attributes:
        norms: ‖X_μ‖², about 1 for random patterns. It is 1 for an all-zero row, which
            `signs` removes from every product.
    """

    matrix: Float[Array, "m n"]
    signs: Float[Array, " m"]
    norms: Float[Array, " m"]

    def __init__(self, instance: Instance) -> None:
        self.matrix = jnp.asarray(instance.patterns, jnp.float32)
        norms = _mean_squares(self.matrix)
        signs = jnp.asarray(instance.labels, jnp.float32) / instance.n**0.5
        self.signs = jnp.where(norms > 0, signs, 0)
        self.norms = jnp.where(norms > 0, norms, 1)

    def forward(self, weights: Float[Array, " n"]) -> Float[Array, " m"]:
        """X w."""
        return self.signs * product(weights, self.matrix.T)

    def backward(self, forces: Float[Array, " m"]) -> Float[Array, " n"]:
        """Xᵀ g."""
        return product(self.signs * forces, self.matrix)


@eqx.filter_jit
def _mean_squares(matrix: Float[Array, "m n"]) -> Float[Array, " m"]:
    return jnp.einsum("mn,mn->m", matrix, matrix, precision=PRECISION) / matrix.shape[1]
