"""The built-in channels whose target is a real number."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.models.likelihood import Channel, Outcomes, Response
from jaxsl.models.parameters import Parameter, Values, parameter, positive
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.grid import asinh, bilinear
from jaxsl.numerics.tails import LOG_SQRT_2PI, log_cdf, log_pdf, truncated

# Φ is 1 to rounding from here on.
_SURE = 8.0


# The rows of `StudentTable` are even in log(1 + s/0.05), up to s = 10¹¹. Its columns are even in
# asinh(|x|/√(1 + s)), up to 10⁶ standard deviations. Beyond either, the last one serves. Within
# four standard deviations the error is under 1% at ν = 1, and 0.5% from ν = 4 on. Further out, the
# turn to the tail can be a cell off.
_ROWS, _ROW_STEP, _SMALL_VARIANCE = 256, 0.112, 0.05
_COLUMNS, _COLUMN_STEP = 768, 0.019
# At x = 0 the ratio g/x is taken from this many deviations away.
_NEAR_ZERO = 1e-3


def log_normal(x: Array, variance: Array) -> Array:
    """Return the log density of N(0, variance) at x."""
    return log_pdf(x * jax.lax.rsqrt(variance)) - jnp.log(variance) / 2


def stirling_remainder(x: Array) -> Array:
    """Return log Γ(x + 1) − (x log x − x + ½ log 2πx), without forming the large terms."""
    small, large = jnp.minimum(x, 20), jnp.maximum(x, 20)
    direct = jax.lax.lgamma(small + 1) - (small + 0.5) * jnp.log(small) + small - LOG_SQRT_2PI
    return jnp.where(x < 20, direct, (1 / 12 - (1 / 360 - large**-2 / 1260) / large**2) / large)


class _Noisy(Channel):
    """A channel with a real target, and additive noise of the size `noise`."""

    noise: Parameter

    def __init__(self, noise: ArrayLike) -> None:
        expected = "positive and finite (without noise a target has no density)"
        self.noise = parameter("noise", noise, expected, lambda x: 0 < x < math.inf)

    def width(self, y: Values) -> Parameter:
        return self.noise

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes("real")


class Linear(_Noisy):
    """y = z + noise·ξ, with ξ standard normal: linear regression, and compressed sensing."""

    additive: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def log_weight(self, z: Array, y: Array) -> Array:
        return log_pdf((y - z) * (1 / self.noise)) - jnp.log(self.noise)

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        return z + self.noise * jax.random.normal(key, z.shape, z.dtype)

    def breaks(self, y: Values) -> tuple[Parameter, ...]:
        return ()

    def log_partition(self, omega: Array, variance: Array, y: Array) -> Array:
        return log_normal(y - omega, variance + self.noise**2)

    def response(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array]:
        precision = 1 / (variance + self.noise**2)
        force = (y - omega) * precision
        return force, jnp.broadcast_to(-precision, force.shape)

    @property
    def gaussian_noise(self) -> Parameter:
        return self.noise

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return z, np.full_like(z, self.noise**2)

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return scipy.special.ndtr((y - z) / self.noise)


class Magnitude(_Noisy):
    """y = |z| + noise·ξ: phase retrieval, in which w and −w are equally likely."""

    mirror_symmetric: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def log_weight(self, z: Array, y: Array) -> Array:
        return log_pdf((y - jnp.abs(z)) * (1 / self.noise)) - jnp.log(self.noise)

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        return jnp.abs(z) + self.noise * jax.random.normal(key, z.shape, z.dtype)

    def breaks(self, y: Values) -> tuple[Parameter, ...]:
        return (0.0,)

    def _signs(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array, Array, Array]:
        """Return V + σ², the arguments x of Φ for z = +y and for z = −y, and ∂x/∂ω.

        Φ(x) is the probability that the field has that sign.
        """
        total, ratio = variance + self.noise**2, self.noise * jax.lax.rsqrt(variance)
        rate, level = ratio * jax.lax.rsqrt(total), y * (jax.lax.rsqrt(total) / ratio)
        return total, level + rate * omega, level - rate * omega, rate

    def log_partition(self, omega: Array, variance: Array, y: Array) -> Array:
        total, plus, minus, _ = self._signs(omega, variance, y)
        return jnp.logaddexp(
            log_normal(y - omega, total) + log_cdf(plus),
            log_normal(y + omega, total) + log_cdf(minus),
        )

    def response(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array]:
        total, plus, minus, rate = self._signs(omega, variance, y)
        precision, both = 1 / total, jnp.minimum(plus, minus) > _SURE
        # Each sign has the weight Φ(x)/N(x). Past `_SURE`, only N(x) still changes.
        first, second = (truncated(jnp.minimum(x, _SURE)).mean for x in (plus, minus))
        plus, minus = jnp.maximum(plus, _SURE), jnp.maximum(minus, _SURE)
        rest = jnp.where(both, 2 * rate * omega, plus - minus) * (plus + minus) / 2
        ahead = second * jnp.exp(jnp.clip(rest, -60, 60))
        sign = (ahead - first) / (ahead + first)
        turn = y * precision + rate * (first + second) / 2
        return (y * sign - omega) * precision, (y * (1 - sign**2) * turn - 1) * precision

    def layers(self, variance: Array, y: Array) -> list[Layer]:
        total = variance + self.noise**2
        width = jnp.minimum(jnp.sqrt(variance), total / (jnp.abs(y) + jnp.sqrt(total)))
        return [(jnp.zeros_like(width), width)]

    def target_layers(self) -> list[Layer]:
        return [(jnp.zeros_like(self.noise), self.noise)]

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.abs(z), np.full_like(z, self.noise**2)

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return scipy.special.ndtr((y - np.abs(z)) / self.noise)


class StudentTable(eqx.Module):
    """The response of Student's t read from a table, so that SL pays for no quadrature.

    Called with (ω, V, y), it returns g and ∂g/∂ω. In units of the noise, those depend only on the
    residual x = y − ω and the variance s = V. Both g/x and ∂g/∂ω are about (ν + 1)/(ν(1 + s) + x²),
    for ν degrees of freedom. The table holds their ratios to that, which tend to 1 for a far
    outlier, and are smooth in the table's coordinates.
    """

    noise: Array
    df: Array
    forces: Float[Array, "rows columns"]
    curvatures: Float[Array, "rows columns"]

    def __init__(self, response: Response, noise: Array, df: Array) -> None:
        self.noise, self.df = noise, df
        steps = jnp.arange(_COLUMNS, dtype=noise.dtype)
        deviations = jnp.maximum(jnp.sinh(_COLUMN_STEP * steps), _NEAR_ZERO)

        def row(s: Array) -> tuple[Array, Array]:
            x = deviations * jnp.sqrt(1 + s)
            force, curvature = response(jnp.zeros_like(x), s * noise**2, x * noise)
            usual = self._usual(x, s)
            return force * noise / (x * usual), curvature * noise**2 / usual

        variances = _SMALL_VARIANCE * jnp.expm1(_ROW_STEP * jnp.arange(_ROWS, dtype=noise.dtype))
        self.forces, self.curvatures = jax.lax.map(row, variances)

    def _usual(self, x: Array, s: Array) -> Array:
        return (self.df + 1) / (self.df * (1 + s) + x * x)

    def __call__(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array]:
        unit = 1 / self.noise
        x, s = (y - omega) * unit, variance * unit**2
        row = jnp.minimum(jnp.log1p(s * (1 / _SMALL_VARIANCE)) * (1 / _ROW_STEP), _ROWS - 1)
        column = asinh(jnp.abs(x) * jax.lax.rsqrt(1 + s)) * (1 / _COLUMN_STEP)
        column, usual = jnp.minimum(column, _COLUMNS - 1), self._usual(x, s) * unit
        return (
            bilinear(self.forces, row, column) * usual * x,
            bilinear(self.curvatures, row, column) * usual * unit,
        )


class StudentT(_Noisy):
    """y = z + noise·t, with t from Student's law of `df` degrees of freedom: robust regression."""

    df: Parameter
    additive: ClassVar[bool] = True
    needs_quadrature: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, noise: ArrayLike, df: ArrayLike) -> None:
        super().__init__(noise)
        self.df = positive("df", df)

    def log_weight(self, z: Array, y: Array) -> Array:
        half, square = jnp.asarray(self.df) / 2, ((y - z) * (1 / self.noise)) ** 2
        ratio = stirling_remainder(half + 0.5) - stirling_remainder(half)
        top = ratio + half * jnp.log1p(0.5 / half) - 0.5 - LOG_SQRT_2PI - jnp.log(self.noise)
        return top - (half + 0.5) * jnp.log1p(square * (1 / self.df))

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        return z + self.noise * jax.random.t(key, self.df, z.shape, z.dtype)

    def breaks(self, y: Values) -> tuple[Parameter, ...]:
        return (y,)

    def _mixture(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array, Array]:
        """Return Student's law as a mixture of Gaussians, on a trapezoid rule in log λ.

        The noise is Gaussian with a precision λ that follows a Gamma law. The results are σ²/(V +
        σ²/λ) at each node, each node's mass, and the log of the masses' unit.
        """
        half, wide = jnp.asarray(self.df) / 2, jnp.result_type(omega) == jnp.float64
        square, spread = jnp.broadcast_arrays(
            ((y - omega) / self.noise) ** 2, variance / self.noise**2
        )
        depth = (24 if wide else 10) / half  # the Gamma law has fallen off where eᵘ − 1 − u is this
        root = jnp.sqrt(2 * depth)
        # As an outlier, the target has its mass near this log λ. If it is so far out that the
        # cavity could not explain it, there is no second peak near log λ = 0 to reach.
        as_outlier = jnp.minimum(jnp.log((2 * half + 1) / (2 * half + square)), 0)
        far = square > (1 + spread) * (4 * half + 2) * (1 + root + depth - as_outlier)
        highest = jnp.log1p(root + depth) + jnp.where(far, as_outlier + 1, 0)
        lowest, nodes = as_outlier - root - 0.8 * depth, 96 if wide else 32
        lowest, step = stop_gradient((lowest, (highest - lowest) / (nodes - 1)))
        places = jnp.arange(nodes, dtype=step.dtype).reshape((1,) * step.ndim + (nodes,))
        u = lowest[..., None] + step[..., None] * places
        rate = jnp.exp(u)
        precisions = rate / (1 + spread[..., None] * rate)
        terms = -half * (rate - 1 - u) - square[..., None] * precisions / 2
        peak = stop_gradient(terms.max(axis=-1))
        unit = peak + jnp.log(half**0.5 * step / self.noise) - 2 * LOG_SQRT_2PI
        masses = jnp.exp(terms - peak[..., None]) * jnp.sqrt(precisions)
        return precisions, masses, unit - stirling_remainder(half)

    def log_partition(self, omega: Array, variance: Array, y: Array) -> Array:
        _, masses, unit = self._mixture(omega, variance, y)
        return unit + jnp.log(masses.sum(axis=-1))

    def response(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array]:
        precisions, masses, _ = self._mixture(omega, variance, y)
        total, first, second = (jnp.sum(masses * precisions**k, axis=-1) for k in range(3))
        mean, scaled = first / total, (y - omega) / self.noise
        curvature = scaled**2 * (second / total - mean**2) - mean
        return scaled * mean / self.noise, curvature / self.noise**2

    def tabulated_response(self) -> StudentTable:
        return StudentTable(self.response, jnp.asarray(self.noise), jnp.asarray(self.df))

    def layers(self, variance: Array, y: Array) -> list[Layer]:
        return [(y, jnp.sqrt(variance + self.noise**2))]

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        df = float(self.df)
        variance = self.noise**2 * df / (df - 2) if df > 2 else math.inf
        return z, np.full_like(z, variance)

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return scipy.special.stdtr(self.df, (y - z) / self.noise)
