"""What a prior on one weight has to provide, and what it gets for free."""

import abc
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsl.models.parameters import describe
from jaxsl.models.shortcuts import drop_stale_shortcuts
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.numerics.newton import rising_root

# Per weight, at large N. Free entropies on the sphere leave it out.
LOG_SPHERE_AREA = 0.5 * math.log(2 * math.pi * math.e)
# How far ‖w‖²/N may be from 1 on the sphere. Rounding to float32 leaves about 1e-7.
NORM_TOLERANCE = 1e-5
# The search for the sphere's multiplier runs in log A, over this range.
LOG_PRECISION_RANGE = (-11.0, 23.0)
# Its last Newton step is within this, which leaves an error near float32 rounding.
_MULTIPLIER_TOLERANCE = 1e-4
# A field that leaves a weight of ±1 no choice, and what float32 rounding does to log ζ there.
_STRONG_FIELD, _SPIN_TOLERANCE = 20.0, 1e-4


def gaussian_precision(field: Float[Array, " n"]) -> Float[Array, ""]:
    """The A that puts Gaussian weights on the sphere: the root of mean(B²)/A² + 1/A = 1."""
    return 0.5 + jnp.sqrt(0.25 + jnp.mean(field**2))


class Prior(eqx.Module):
    """The weight of one coordinate w.

    A subclass defines `log_partition`. One that is not on the sphere has mean square 1 by itself,
    and overrides `project` and `contains` with its own support. The rest is optional.

    Attributes:
        on_sphere: a multiplier holds the weights to ‖w‖² = N.
        discrete: w takes finitely many values, and so localizes exponentially fast.
        mirror_symmetric: prior(−w) = prior(w). It halves the theory's quadrature.
        uniform_on_support: prior(w) is constant, so HMC needs no kicks from it.
        needs_quadrature: `log_partition` is itself an integral, and costly. The sampler tabulates
            it, if the prior is on the sphere and mirror symmetric, and a summary leaves out the
            SL threshold.
        amp_damping: the default damping of `jaxsl.amp`.
    """

    on_sphere: ClassVar[bool] = True
    discrete: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = False
    uniform_on_support: ClassVar[bool] = False
    needs_quadrature: ClassVar[bool] = False
    amp_damping: ClassVar[float] = 0.2

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        shortcuts = "moments", "total_precision", "mirror_symmetric", "uniform_on_support"
        drop_stale_shortcuts(cls, Prior, ("log_partition",), shortcuts)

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
            rising_root(tightness, lower, upper, guess, _MULTIPLIER_TOLERANCE).value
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

    def spin_log_weights(self, dtype: DTypeLike) -> Float[Array, "2"]:
        """log prior(−1) and log prior(+1), if those are the only values of w. Else NaN.

        They are read off `log_partition`. Moves that flip a weight need them.
        """
        if not self.discrete:
            return jnp.full(2, jnp.nan, dtype)
        fields = jnp.array([-_STRONG_FIELD, 0, _STRONG_FIELD], dtype)
        # These rows are equal only if w² is always 1.
        rows = jax.vmap(lambda a: self.log_partition(a, fields).astype(dtype) + a / 2)(
            jnp.array([0, 2, 8], dtype)
        )
        spins = jnp.ptp(rows, axis=0).max() < _SPIN_TOLERANCE
        return jnp.where(spins, rows[0, ::2] - _STRONG_FIELD, jnp.nan)

    @property
    def sphere_deformation(self) -> Any:
        """How far the prior is from the plain sphere, if the theory has to get there gradually.

        None if it need not. Otherwise `with_sphere_deformation` gives the priors on the way.
        """
        return None

    def with_sphere_deformation(self, size: Array) -> "Prior":
        """The same prior with this `sphere_deformation`. At 0 it is `Spherical`."""
        return self

    @property
    def sparse_limit(self) -> int | None:
        """p, if this is the limit h = ∞ of exp(−h Σ|wᵢ|^p), which only `solve` takes. Else None."""
        return None

    def with_resolution(self, resolution: float) -> "Prior":
        """The same prior with this many times the nodes, if it `needs_quadrature`."""
        return self

    def __repr__(self) -> str:
        return describe(self)
