"""What a prior on one weight has to provide, and what it gets for free."""

import abc
import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.parameters import describe
from jaxsl.numerics.bracketing import rising_root
from jaxsl.numerics.derivatives import slope_and_curvature

# Per weight, at large N. Free entropies on the sphere leave it out.
LOG_SPHERE_AREA = 0.5 * math.log(2 * math.pi * math.e)
# How far ‖w‖²/N may be from 1 on the sphere. Rounding to float32 leaves about 1e-7.
NORM_TOLERANCE = 1e-5
# The search for the sphere's multiplier runs in log A, over this range.
LOG_PRECISION_RANGE = (-11.0, 23.0)
# Its last Newton step is within this, which leaves an error near float32 rounding.
_MULTIPLIER_TOLERANCE = 1e-4


def gaussian_precision(field: Float[Array, " n"]) -> Float[Array, ""]:
    """The A that puts Gaussian weights on the sphere: the root of mean(B²)/A² + 1/A = 1."""
    return 0.5 + jnp.sqrt(0.25 + jnp.mean(field**2))


class Prior(eqx.Module):
    """The weight of one coordinate w.

    A subclass defines `log_partition`, and says in `on_sphere` whether a multiplier holds the
    weights to ‖w‖² = N. One that is not on the sphere has mean square 1 by itself, and overrides
    `project` and `contains` with its own support. A `discrete` prior localizes exponentially
    fast, and gets a schedule to suit.
    """

    on_sphere: ClassVar[bool] = True
    discrete: ClassVar[bool] = False
    _even: ClassVar[bool] = False  # prior(−w) = prior(w), which halves the theory's quadrature
    _piecewise_flat: ClassVar[bool] = False  # prior(w) is constant

    @abc.abstractmethod
    def log_partition(self, precision: Array, field: Array) -> Array:
        """log ζ(A, B) = log ∫ prior(w) exp(Bw − Aw²/2) dw, elementwise."""

    def log_weight(self, w: Array) -> Array:
        """log prior(w), elementwise. Only HMC needs it."""
        raise ValueError(f"HMC needs {type(self).__name__} to define log_weight(w).")

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        """The mean and the variance of w at (A, B), elementwise."""
        return slope_and_curvature(lambda b: self.log_partition(precision, b), field)

    def total_precision(self, precision: Array, field: Float[Array, " n"]) -> Array:
        """A + λ, with the multiplier λ that makes the mean of ⟨w²⟩ 1. Just A off the sphere.

        If none does, the weights are left short of the sphere, and the sampler reports it.
        """
        if not self.on_sphere:
            return precision
        excess = precision - jnp.min(precision)

        def tightness(log_precision: Array) -> Array:
            mean, variance = self.moments(excess + jnp.exp(log_precision), field)
            return -jnp.log(jnp.mean(mean**2 + variance))

        lower, upper = (jnp.asarray(end, field.dtype) for end in LOG_PRECISION_RANGE)
        guess = jnp.log(gaussian_precision(field))
        return excess + jnp.exp(
            rising_root(tightness, lower, upper, guess, _MULTIPLIER_TOLERANCE)[0]
        )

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

    # A prior may be a deformation of the sphere that solvers have to turn on gradually.

    @property
    def _strength(self) -> Any:
        """The size of the deformation; None if there is none."""
        return None

    @property
    def _infinite(self) -> int | None:
        """Which sparse limit an infinite deformation leads to; None if it is finite."""
        return None

    def _with_strength(self, strength: Array) -> "Prior":
        return self

    def _refined(self, resolution: float) -> "Prior":
        """The same prior with this many times the nodes, if it needs a quadrature."""
        return self

    def __repr__(self) -> str:
        return describe(self)
