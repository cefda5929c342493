"""The built-in factors. Θ(0) = 1, so a stability exactly on a margin is allowed."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsl.models.likelihood import Factor, Support
from jaxsl.models.parameters import (
    Parameter,
    Values,
    count,
    non_negative,
    parameter,
    positive,
    stored,
)
from jaxsl.numerics.derivatives import softplus
from jaxsl.numerics.tails import log_cdf, log_interval, log_mills, log_pdf, truncated


def _wall_response(distance: Array, scale: Array) -> tuple[Array, Array]:
    """Return g and ∂g/∂ω at this distance from a wall, where `scale` is 1/√V."""
    tail = truncated(distance * scale)
    g = tail.mean * scale
    return g, -g * tail.excess * scale


class Margin(Factor):
    """ψ(s) = Θ(s − κ): the flat measure over solutions with margin κ."""

    kappa: Parameter
    piecewise_constant: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, kappa: ArrayLike = 0.0) -> None:
        self.kappa = parameter("kappa", kappa)

    def log_weight(self, s: Array) -> Array:
        return jnp.zeros_like(s)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return self.kappa, math.inf

    def log_partition(self, omega: Array, variance: Array) -> Array:
        return log_cdf((omega - self.kappa) / jnp.sqrt(variance))

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        return _wall_response(omega - self.kappa, 1 / jnp.sqrt(variance))

    def response_by_rows(self, omega: Array, rows: Array, scale: Array) -> tuple[Array, Array]:
        return _wall_response(omega - self.kappa, jax.lax.rsqrt(rows) * jax.lax.rsqrt(scale))


class Window(Factor):
    """ψ(s) = Θ(κ − |s|): the symmetric perceptron."""

    kappa: Parameter
    piecewise_constant: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, kappa: ArrayLike) -> None:
        self.kappa = positive("the kappa of a Window", kappa)

    def log_weight(self, s: Array) -> Array:
        return jnp.zeros_like(s)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return -self.kappa, self.kappa

    def log_partition(self, omega: Array, variance: Array) -> Array:
        deviation = jnp.sqrt(variance)
        return log_interval((-self.kappa - omega) / deviation, (self.kappa - omega) / deviation)


class Outside(Factor):
    """ψ(s) = Θ(|s| − κ): the u-function perceptron of Aubin et al., arXiv 1901.00314."""

    kappa: Parameter
    piecewise_constant: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, kappa: ArrayLike) -> None:
        self.kappa = positive("the kappa of Outside", kappa)

    def log_weight(self, s: Array) -> Array:
        return jnp.zeros_like(s)

    @property
    def support(self) -> Support:
        return (-math.inf, -self.kappa), (self.kappa, math.inf)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        scale = jax.lax.rsqrt(variance)
        return jnp.logaddexp(*(log_cdf((side * omega - self.kappa) * scale) for side in (-1, 1)))


class ErrorCount(Factor):
    """ψ(s) = exp(−β Θ(κ − s)): each pattern below the margin costs β."""

    beta: Parameter
    kappa: Parameter
    piecewise_constant: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, beta: ArrayLike, kappa: ArrayLike = 0.0) -> None:
        self.beta = non_negative("beta", beta)
        self.kappa = parameter("kappa", kappa)

    def log_weight(self, s: Array) -> Array:
        return -self.beta * (s < self.kappa).astype(s.dtype)

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return (self.kappa,)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        x = (omega - self.kappa) / jnp.sqrt(variance)
        return jnp.logaddexp(log_cdf(x), log_cdf(-x) - self.beta)

    def is_error(self, s: Values) -> Values:
        return ~(s >= self.kappa)

    def convolution_layers(self, variance: Array) -> list[tuple[Array, Array]]:
        """Return the layer at κ, and a sharper one further down.

        That one is x standard deviations below κ, where Φ(−x) = exp(−β).
        """
        square = jnp.maximum(2 * self.beta - jnp.log1p(4 * jnp.pi * self.beta), 0)
        x, deviation = jax.lax.stop_gradient((jnp.sqrt(square), jnp.sqrt(variance)))
        return [
            *super().convolution_layers(variance),
            (self.kappa - x * deviation, deviation / (1 + x)),
        ]


class CrossEntropy(Factor):
    """ψ(s) = (1 + exp(−2γs))^(−β/γ), times Θ(s) if `hard`.

    Demyanenko et al., arXiv 2502.16292, eqs. 35 and 36.
    """

    beta: Parameter
    gamma: Parameter
    hard: bool = eqx.field(static=True)
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, beta: ArrayLike, gamma: ArrayLike, hard: bool = False) -> None:
        self.beta = non_negative("beta", beta)
        self.gamma = positive("gamma", gamma)
        self.hard = bool(hard)

    def log_weight(self, s: Array) -> Array:
        return -self.beta / self.gamma * softplus(-2 * self.gamma * s)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return 0.0 if self.hard else -math.inf, math.inf

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return () if self.hard else (0.0,)  # the bend has width 1/γ, which may be small


class Logistic(Factor):
    """ψ(s) = 1/(1 + exp(−scale·s)): the likelihood of logistic regression."""

    scale: Parameter
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = positive("scale", scale)

    def log_weight(self, s: Array) -> Array:
        return -softplus(-self.scale * s)

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return (0.0,)  # the bend has width 1/scale, which may be small


class Probit(Factor):
    """ψ(s) = Φ(s/noise): the likelihood of a label with Gaussian noise, as a `Teacher` gives it."""

    noise: Parameter
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, noise: ArrayLike = 1.0) -> None:
        self.noise = positive("noise", noise)

    def log_weight(self, s: Array) -> Array:
        return log_cdf(s / self.noise)

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return (0.0,)  # the bend has the width of the noise, which may be small

    def log_partition(self, omega: Array, variance: Array) -> Array:
        return log_cdf(omega / jnp.sqrt(variance + self.noise**2))

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        return _wall_response(omega, 1 / jnp.sqrt(variance + self.noise**2))


class Hinge(Factor):
    """ψ(s) = exp(−β max(0, κ − s)): the loss of a support vector machine."""

    beta: Parameter
    kappa: Parameter
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, beta: ArrayLike = 1.0, kappa: ArrayLike = 1.0) -> None:
        self.beta = non_negative("beta", beta)
        self.kappa = parameter("kappa", kappa)

    def log_weight(self, s: Array) -> Array:
        return self.beta * jnp.where(s < self.kappa, s - self.kappa, 0)

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return (self.kappa,)

    def _sides(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        """Return how far the Gaussians above and below κ reach into their own sides, over √V."""
        deviation = jnp.sqrt(variance)
        above = (omega - self.kappa) / deviation
        return above, -above - self.beta * deviation

    def log_partition(self, omega: Array, variance: Array) -> Array:
        above, below = self._sides(omega, variance)
        # These are two forms of one term, and each is free of cancellation on its own side.
        deep = self.beta * (omega - self.kappa + self.beta * variance / 2) + log_cdf(below)
        shallow = log_pdf(above) + log_mills(jnp.where(below > 0, 0, below))
        return jnp.logaddexp(log_cdf(above), jnp.where(below > 0, deep, shallow))

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        above, below = self._sides(omega, variance)
        odds = log_mills(below) - log_mills(above)
        force = self.beta * jax.nn.sigmoid(odds)
        rate = (truncated(above).excess + truncated(below).excess) * jax.lax.rsqrt(variance)
        return force, -force * jax.nn.sigmoid(-odds) * rate

    def convolution_layers(self, variance: Array) -> list[tuple[Array, Array]]:
        """Return κ − βV, where the force starts to fall from β, and κ, where it reaches 0."""
        return [
            (self.kappa - shift, jnp.sqrt(variance))
            for shift in (self.beta * variance, 0 * variance)
        ]


class LogBarrier(Factor):
    """ψ(s) = Θ(s − κ)(s − κ)^β, which keeps samples off the edges of the constraints.

    The barrier comes from later versions of Demyanenko et al., arXiv 2502.16292.
    """

    beta: Parameter
    kappa: Parameter
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, beta: ArrayLike, kappa: ArrayLike = 0.0) -> None:
        self.beta = non_negative("beta", beta)
        self.kappa = parameter("kappa", kappa)

    def log_weight(self, s: Array) -> Array:
        return jax.scipy.special.xlogy(self.beta, s - self.kappa)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return self.kappa, math.inf


class _Function(eqx.Module):
    """A wrapper that keeps a plain function in a static field, so that all leaves are arrays."""

    fn: Callable[[Array], Array] = eqx.field(static=True)

    def __call__(self, s: Array) -> Array:
        return self.fn(s)

    @property
    def __name__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


class Potential(Factor):
    """ψ(s) = exp(−fn(s)), times Θ(s − κ) if κ is given.

    `fn` takes one stability to one number, in JAX operations, and is smooth except at `breaks`.
    It is a function, or an `equinox.Module` whose array leaves can be trained. A new function
    object compiles anew, so keep numbers that change in a module.
    """

    fn: Callable[[Array], Array]
    kappa: Parameter | None
    breaks: tuple[Parameter, ...] = ()

    def __init__(
        self,
        fn: Callable[[Array], Array],
        kappa: ArrayLike | None = None,
        breaks: Sequence[ArrayLike] = (),
    ) -> None:
        if not callable(fn):
            raise TypeError(f"A Potential needs a function of the stability, not {fn!r}.")
        self.fn = _Function(fn) if jax.tree_util.all_leaves([fn]) else fn
        self.kappa = None if kappa is None else parameter("kappa", kappa)
        self.breaks = tuple(parameter("a break", point) for point in breaks)

    def log_weight(self, s: Array) -> Array:
        return -jnp.asarray(jax.vmap(self.fn)(s.ravel()), s.dtype).reshape(s.shape)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return -math.inf if self.kappa is None else self.kappa, math.inf


class ShapedBarrier(eqx.Module):
    """The potential −log ψ, with log ψ = β log d + b·d + Σ_k c_k d/(d + a_k) and d = s − κ.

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
        self.coefficients = stored(coefficients)
        self.scales = tuple(map(float, scales))
        self.least_power, self.kappa = float(least_power), float(kappa)

    def __call__(self, s: Array) -> Array:
        log_excess, slope, *heights = jnp.asarray(self.coefficients, s.dtype)
        d = s - self.kappa
        bumps = sum(c * d / (d + a) for c, a in zip(heights, self.scales, strict=True))
        return -((self.least_power + jnp.exp(log_excess)) * jnp.log(d) + slope * d + bumps)


# The scales a_k of the family that `theory.design_potential` searches, and the best coefficients.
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
    """Return the best potential that has been found for binary weights at κ = 0.

    Args:
        n: the number of weights. Give it if you want to find solutions: you get the potential that
            was designed for N = 1001 or N = 4001, whichever is nearer in ratio. Without it you get
            the one with the highest SL threshold as N → ∞, which solves far fewer chains at such
            sizes.
    """
    if n is None:
        coefficients = _HIGHEST_THRESHOLD
    else:
        n = count("n", n)
        coefficients = _FOR_SIZE[min(_FOR_SIZE, key=lambda size: abs(np.log(size / n)))]
    return Potential(ShapedBarrier(coefficients, SCALES, 1.0, 0.0), kappa=0.0)
