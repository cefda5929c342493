"""The built-in priors."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.prior import Prior, gaussian_precision
from jaxsl.numerics.tails import LOG_SQRT_2PI


class Spherical(Prior):
    """Uniform on the sphere ‖w‖² = N."""

    uniform_on_support: ClassVar[bool] = True

    def log_weight(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def log_partition(self, precision: Array, field: Array) -> Array:
        return field**2 / (2 * precision) - 0.5 * jnp.log(precision) + LOG_SQRT_2PI

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        variance = 1 / precision
        return field * variance, jnp.broadcast_to(variance, jnp.shape(field))

    def total_precision(self, precision: Array, field: Float[Array, " n"]) -> Array:
        if jnp.ndim(precision) > 0:
            return super().total_precision(precision, field)
        return gaussian_precision(field)

    def layers(self, precision: Array) -> tuple[tuple[Array, Array], ...]:
        return ()


class Binary(Prior):
    """Each weight is +1 or −1."""

    on_sphere: ClassVar[bool] = False
    discrete: ClassVar[bool] = True
    mirror_symmetric: ClassVar[bool] = True

    def log_partition(self, precision: Array, field: Array) -> Array:
        return jnp.logaddexp(field, -field) - precision / 2

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        # 1 − tanh² would round to 0 long before the variance is negligible.
        decay = jnp.exp(-2 * jnp.abs(field))
        return jnp.tanh(field), 4 * decay / (1 + decay) ** 2

    def layers(self, precision: Array) -> tuple[tuple[Array, Array], ...]:
        return ((jnp.zeros_like(precision), jnp.ones_like(precision)),)

    def project(self, mean: Float[Array, " n"]) -> Float[Array, " n"]:
        return jnp.where(mean == 0, 1, jnp.sign(mean))

    def contains(self, weights: Any) -> Any:
        return (abs(weights) == 1).all(axis=-1)
