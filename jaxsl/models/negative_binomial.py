"""The channel of counts that vary more than Poisson's."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxsl.models.channel import Channel, Outcomes
from jaxsl.models.channels import refuse_other_than_counts, stirling_remainder
from jaxsl.models.parameters import Parameter, positive
from jaxsl.numerics.tails import LOG_SQRT_2PI


class NegativeBinomial(Channel):
    """y is a count with the mean μ = eᶻ and the variance μ + dispersion·μ²."""

    dispersion: Parameter
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, dispersion: ArrayLike) -> None:
        self.dispersion = positive("dispersion", dispersion)

    def log_weight(self, z: Array, y: Array) -> Array:
        """Return log ψ, about its peak at z = log y so that large counts keep their digits."""
        count, size = jnp.maximum(y, 1), 1 / jnp.asarray(self.dispersion)
        top = (
            stirling_remainder(count + size) - stirling_remainder(size) - stirling_remainder(count)
        )
        top -= (jnp.log(count) + jnp.log1p(count / size)) / 2 + LOG_SQRT_2PI
        top = jnp.where(y > 0, top, -size * jnp.log1p(1 / size))
        # log(size + μ) is taken about whichever of its terms is the larger, so that none cancel.
        odds, shift = jnp.log(count / size), z - jnp.log(count)
        linear, shift = jnp.where(odds > 0, -size, y) * shift, jnp.where(odds > 0, -shift, shift)
        near = jnp.log1p(jax.nn.sigmoid(-jnp.abs(odds)) * jnp.expm1(jnp.clip(shift, -2, 2)))
        far = jax.nn.softplus(shift - jnp.abs(odds)) - jax.nn.softplus(-jnp.abs(odds))
        return top + linear - (y + size) * jnp.where(jnp.abs(shift) < 1, near, far)

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        first, second = jax.random.split(key)
        mixing = self.dispersion * jax.random.gamma(first, 1 / self.dispersion, z.shape, z.dtype)
        return jax.random.poisson(second, mixing * jnp.exp(z), z.shape, jnp.int32).astype(z.dtype)

    def breaks(self, y: Any) -> tuple[Parameter, ...]:
        xp: Any = np if isinstance(y, np.ndarray | np.generic) else jnp
        return (xp.log(xp.maximum(y, 1)),)

    def width(self, y: Any) -> Parameter:
        return (1 / y.clip(1) + self.dispersion) ** 0.5

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes("counts")

    def check_targets(self, y: np.ndarray) -> None:
        super().check_targets(y)
        refuse_other_than_counts(self, y)

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = np.exp(z)
        return mean, mean + self.dispersion * mean**2

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        size, share = 1 / self.dispersion, scipy.special.expit(-z - np.log(self.dispersion))
        return np.where(
            y < 0, 0, scipy.special.betainc(size, np.floor(np.maximum(y, 0)) + 1, share)
        )
