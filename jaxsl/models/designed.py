"""The family of potentials that `theory.design_potential` searches, and the best one found."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.models.factors import Potential
from jaxsl.models.parameters import Parameter, is_traced


class ShapedBarrier(eqx.Module):
    """−log ψ, for log ψ = β log d + b·d + Σ_k c_k d/(d + a_k), with d = s − κ.

    Attributes:
        coefficients: log(β − least_power), b, and the c_k. They are the only trainable numbers.
        scales: the a_k.
    """

    coefficients: Parameter
    scales: tuple[float, ...] = eqx.field(static=True)
    least_power: float = eqx.field(static=True)
    kappa: float = eqx.field(static=True)

    def __init__(
        self,
        coefficients: ArrayLike | Sequence[float],
        scales: Sequence[float],
        least_power: float,
        kappa: float,
    ) -> None:
        self.coefficients = (
            coefficients if is_traced(coefficients) else np.array(coefficients, np.float64)
        )
        self.scales = tuple(map(float, scales))
        self.least_power, self.kappa = float(least_power), float(kappa)

    def __call__(self, s: Array) -> Array:
        log_excess, slope, *heights = jnp.asarray(self.coefficients, s.dtype)
        d = s - self.kappa
        bumps = sum(c * d / (d + a) for c, a in zip(heights, self.scales, strict=True))
        return -((self.least_power + jnp.exp(log_excess)) * jnp.log(d) + slope * d + bumps)


# From `jaxsl design --prior binary`.
_BEST = (
    -3.1642325498251607,
    -2.5859598087880658,
    0.30724077471883815,
    -0.3692406990740596,
    -1.9874759919650464,
    4.695729687720251,
    3.737291033703476,
    0.5001635282862728,
)
SCALES = (0.04, 0.1, 0.25, 0.6, 1.5, 4.0)


def designed_potential() -> Potential:
    """The potential with the highest SL threshold found for binary weights at κ = 0."""
    return Potential(ShapedBarrier(_BEST, SCALES, 1.0, 0.0), kappa=0.0)
