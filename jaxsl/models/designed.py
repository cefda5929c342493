"""The family of potentials that `theory.design_potential` searches, and the best ones found."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.backend.compiling import is_traced
from jaxsl.models.factors import Potential
from jaxsl.models.parameters import Parameter, count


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


SCALES = (0.04, 0.1, 0.25, 0.6, 1.5, 4.0)
# Fitted: `jaxsl design`, and `jaxsl design --n N`.
_HIGHEST_THRESHOLD = (
    -1.7227927923316926,
    2.595797841094167,
    -4.4248407216148316,
    14.626323035184486,
    -32.61067066529013,
    43.64998422264763,
    -12.30579341222561,
    -42.881915143770776,
)
_FOR_SIZE = {
    1001: (
        -16.43440407383178,
        -2.5053005264099477,
        -6.021401485285313,
        15.196474850936566,
        -10.221761967672993,
        5.992816893934478,
        8.531924758169202,
        -5.67860529003201,
    ),
    4001: (
        -7.602388443053951,
        3.894379373740973,
        -11.618649066989141,
        46.330095536961444,
        -75.79973079762196,
        77.40699405392586,
        -17.642239220223356,
        -62.255992467141496,
    ),
}


def designed_potential(n: int | None = None) -> Potential:
    """The best potential found for binary weights at κ = 0.

    Args:
        n: the number of weights. This gives the potential designed for 1001 or for 4001 of them,
            whichever is nearer in ratio, and is the one to find solutions with. Without it you get
            the highest SL threshold, which is for N → ∞, and solves far fewer chains at such sizes.
    """
    if n is None:
        coefficients = _HIGHEST_THRESHOLD
    else:
        n = count("n", n)
        coefficients = _FOR_SIZE[min(_FOR_SIZE, key=lambda size: abs(np.log(size / n)))]
    return Potential(ShapedBarrier(coefficients, SCALES, 1.0, 0.0), kappa=0.0)
