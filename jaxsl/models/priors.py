"""The built-in priors that have closed forms."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsl.backend.compiling import is_traced
from jaxsl.models.parameters import Parameter, describe, numbers, parameter, positive
from jaxsl.models.prior import Prior, gaussian_precision
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.derivatives import softplus
from jaxsl.numerics.tails import LOG_SQRT_2PI, log_cdf, log_pdf, truncated


class Spherical(Prior):
    """Uniform on the sphere ‖w‖² = N."""

    on_sphere: ClassVar[bool] = True
    uniform_on_support: ClassVar[bool] = True
    mirror_symmetric: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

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

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return ()


class NonNegative(Prior):
    """Uniform on the part of the sphere where every w ≥ 0. Z is a fraction of the whole sphere."""

    on_sphere: ClassVar[bool] = True
    uniform_on_support: ClassVar[bool] = True
    support: ClassVar[tuple[float, float]] = 0.0, math.inf
    self_described: ClassVar[bool] = True

    def log_weight(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def log_partition(self, precision: Array, field: Array) -> Array:
        x = field / jnp.sqrt(precision)
        below, above = jnp.where(x < 0, x, 0), jnp.where(x < 0, 0, x)
        ratio = jnp.where(x < 0, -jnp.log(truncated(below).mean), log_cdf(above) - log_pdf(above))
        return ratio - 0.5 * jnp.log(precision)

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        deviation = jax.lax.rsqrt(precision)
        tail = truncated(field * deviation)
        return deviation * tail.excess, deviation**2 * tail.variance

    def total_precision(self, precision: Array, field: Float[Array, " n"]) -> Array:
        """By parts, A⟨w²⟩ = 1 + B⟨w⟩. So A = mean(B₊²)/A + c, where c barely depends on A."""
        if jnp.ndim(precision) > 0:
            return super().total_precision(precision, field)
        squares = jnp.mean(jnp.maximum(field, 0) ** 2)

        def root(c: Any) -> Array:
            return c / 2 + jnp.sqrt(c**2 / 4 + squares)

        total = root(0.75)
        for _ in range(2):
            x = field * jax.lax.rsqrt(total)
            total = root(1 + jnp.mean(x * (truncated(x).excess - jnp.maximum(x, 0))))
        return total

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return ((jnp.zeros_like(precision), jnp.sqrt(precision)),)


class Gaussian(Prior):
    """Independent weights, each N(0, scale²). `scale` is one number, or one for each weight."""

    scale: Parameter
    on_sphere: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        if np.ndim(scale) == 0:
            self.scale = positive("scale", scale)
        else:
            self.scale = numbers(
                "scale", scale, "positive and finite", lambda x: (x > 0) & (x < math.inf)
            )

    @property
    def gaussian_scale(self) -> Parameter | None:
        return None if self.weight_count else self.scale

    @property
    def weight_count(self) -> int | None:
        return self.scale.size if self.scale.ndim else None

    def log_weight(self, w: Array) -> Array:
        return log_pdf(w / self.scale) - jnp.log(self.scale)

    def log_partition(self, precision: Array, field: Array) -> Array:
        ratio = precision * self.scale**2
        return ((field * self.scale) ** 2 / (1 + ratio) - jnp.log1p(ratio)) / 2

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        variance = 1 / (precision + self.scale**-2)
        mean = field * variance
        return mean, jnp.broadcast_to(variance, jnp.shape(mean))

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return ()

    __repr__ = describe


class Sparse(Prior):
    """Each weight is exactly 0, or with probability `density` is N(0, scale²/density).

    `scale` is 1 by default.
    """

    density: Parameter
    scale: Parameter | None = None
    on_sphere: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = True
    atoms: ClassVar[tuple[float, ...]] = (0.0,)
    support: ClassVar[tuple[float, float]] = -math.inf, math.inf
    self_described: ClassVar[bool] = True

    def __init__(self, density: ArrayLike, scale: ArrayLike | None = None) -> None:
        self.density = parameter("density", density, "in (0, 1]", lambda x: 0 < x <= 1)
        self.scale = None if scale is None else positive("scale", scale)

    @property
    def slab_precision(self) -> Parameter:
        return self.density if self.scale is None else self.density / self.scale**2

    @property
    def _log_spike(self) -> Array:
        return jnp.log(jnp.maximum(1 - self.density, 1e-30))

    def _log_slab(self, precision: Array, field: Any) -> Array:
        own = self.slab_precision
        gaussian = field * (field / (precision + own)) - jnp.log1p(precision / own)
        return jnp.log(self.density) + gaussian / 2

    def log_weight(self, w: Array) -> Array:
        root = jnp.sqrt(self.slab_precision)
        return log_pdf(w * root) + jnp.log(root * self.density)

    def atom_log_weights(self, atoms: Array) -> Array:
        return jnp.full_like(atoms, self._log_spike)

    def log_partition(self, precision: Array, field: Array) -> Array:
        return self._log_spike + softplus(self._log_slab(precision, field) - self._log_spike)

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        odds, variance = (
            self._log_slab(precision, field) - self._log_spike,
            1 / (precision + self.slab_precision),
        )
        decay, mean = jnp.exp(-jnp.abs(odds)), field * variance
        on = jnp.where(odds > 0, 1, decay) / (1 + decay)
        return on * mean, on * variance + mean**2 * decay / (1 + decay) ** 2

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        """The slab takes over from the spike."""
        unit = jnp.sqrt(precision + self.slab_precision)
        x = jnp.sqrt(2 * jnp.maximum(self._log_spike - self._log_slab(precision, 0), 1e-4))
        return (-x * unit, unit / (1 + x)), (x * unit, unit / (1 + x))

    __repr__ = describe


class Discrete(Prior):
    """Each weight is one of `values`. Without `probabilities` each has the weight 1, so that Z
    counts solutions."""

    values: Parameter
    probabilities: Parameter | None
    discrete: ClassVar[bool] = True

    def __init__(self, values: Any, probabilities: Any = None) -> None:
        self.values = numbers("values", values, "finite", np.isfinite)
        if not is_traced(values) and not 1 < len(np.unique(values)) == len(values):
            raise ValueError(f"values must be two or more different numbers, not {values}.")
        if probabilities is not None:
            probabilities = numbers(
                "probabilities",
                probabilities,
                "positive, and add up to 1",
                lambda p: (p > 0) & (abs(p.sum() - 1) < 1e-5),
            )
            if probabilities.shape != self.values.shape:
                raise ValueError(
                    f"There are {len(values)} values, but {len(probabilities)} probabilities."
                )
        self.probabilities = probabilities

    @property
    def atoms(self) -> Parameter:
        return self.values

    def atom_log_weights(self, atoms: Array) -> Array:
        own = 0 if self.probabilities is None else jnp.log(self.probabilities).astype(atoms.dtype)
        return own + super().atom_log_weights(atoms)

    __repr__ = describe


class Binary(Prior):
    """Each weight is +1 or −1."""

    on_sphere: ClassVar[bool] = False
    discrete: ClassVar[bool] = True
    fixed_square: ClassVar[bool] = True
    mirror_symmetric: ClassVar[bool] = True
    atoms: ClassVar[tuple[float, ...]] = -1.0, 1.0
    self_described: ClassVar[bool] = True

    def log_partition(self, precision: Array, field: Array) -> Array:
        return jnp.logaddexp(field, -field) - precision / 2

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        # 1 − tanh² would round to 0 long before the variance is negligible.
        decay = jnp.exp(-2 * jnp.abs(field))
        return jnp.tanh(field), 4 * decay / (1 + decay) ** 2

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return ((jnp.zeros_like(precision), jnp.ones_like(precision)),)

    def project(self, mean: Float[Array, " n"]) -> Float[Array, " n"]:
        return jnp.where(mean == 0, 1, jnp.sign(mean))

    def contains(self, weights: Any) -> Any:
        return (abs(weights) == 1).all(axis=-1)
