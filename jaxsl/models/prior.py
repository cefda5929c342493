"""What a prior on one weight has to provide, and what it gets for free."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.parameters import describe
from jaxsl.numerics.derivatives import slope_and_curvature

# How far ‖w‖²/N may be from 1 on the sphere. Rounding to float32 leaves about 1e-7.
NORM_TOLERANCE = 1e-5
# The search for the sphere's multiplier runs in log A, over this range.
_LOG_PRECISION_RANGE = (-12.0, 30.0)
_MULTIPLIER_STEPS = 40


class Prior(eqx.Module):
    """The weight of one coordinate w.

    A subclass defines `log_partition`, and says in `on_sphere` whether a multiplier holds the
    weights to ‖w‖² = N. One that is not on the sphere has mean square 1 by itself, and overrides
    `project` and `contains` with its own support. A `discrete` prior localizes exponentially
    fast, and gets a schedule to suit.
    """

    on_sphere: ClassVar[bool] = True
    discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def log_partition(self, precision: Array, field: Array) -> Array:
        """log ζ(A, B) = log ∫ prior(w) exp(Bw − Aw²/2) dw, elementwise."""

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        """The mean and the variance of w at (A, B), elementwise."""
        return slope_and_curvature(lambda b: self.log_partition(precision, b), field)

    def total_precision(self, precision: Array, field: Float[Array, " n"]) -> Array:
        """A + λ, with the multiplier λ that makes the mean of ⟨w²⟩ 1. Just A off the sphere."""
        if not self.on_sphere:
            return precision
        excess = precision - jnp.min(precision)

        def bisect(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            mean, variance = self.moments(excess + jnp.exp(middle), field)
            loose = jnp.mean(mean**2 + variance) > 1
            return jnp.where(loose, middle, ends[0]), jnp.where(loose, ends[1], middle)

        lower, upper = (jnp.asarray(end, field.dtype) for end in _LOG_PRECISION_RANGE)
        return excess + jnp.exp(jax.lax.fori_loop(0, _MULTIPLIER_STEPS, bisect, (lower, upper))[1])

    def layers(self, precision: Array) -> tuple[tuple[Array, Array], ...]:
        """Each field B near which log ζ(A, ·) bends, with the width of the bend.

        The theory puts its quadrature nodes there. Only a Gaussian has none.
        """
        return ((jnp.zeros_like(precision), jnp.sqrt(jnp.maximum(precision, 1))),)

    def project(self, mean: Float[Array, " n"]) -> Float[Array, " n"]:
        """The point of the support nearest to a posterior mean that has localized."""
        return mean / jnp.sqrt(jnp.mean(mean**2))

    def contains(self, weights: Any) -> Any:
        """Whether each row of `weights` is on the support, for NumPy or JAX arrays."""
        return abs((weights**2).mean(axis=-1) - 1) <= NORM_TOLERANCE

    def __repr__(self) -> str:
        return describe(self)
