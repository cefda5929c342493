"""The built-in channels whose target is one number."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxsl.backend.loops import summed
from jaxsl.models.channel import Channel, Outcomes, refuse_rows
from jaxsl.models.parameters import Parameter, parameter, positive
from jaxsl.models.student_table import StudentTable
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.tails import LOG_SQRT_2PI, log_cdf, log_pdf, truncated

# Φ is 1 to rounding from here on.
_SURE = 8.0


def _noise(value: ArrayLike) -> Parameter:
    expected = "positive and finite (without noise a target has no density)"
    return parameter("noise", value, expected, lambda x: 0 < x < math.inf)


def _log_normal(x: Array, variance: Array) -> Array:
    return log_pdf(x * jax.lax.rsqrt(variance)) - jnp.log(variance) / 2


def _even_nodes(lower: Array, upper: Array, count: int) -> tuple[Array, Array]:
    """The trapezoid rule along a new last axis, with its step. It has no derivatives."""
    lower, step = stop_gradient((lower, (upper - lower) / (count - 1)))
    places = jnp.arange(count, dtype=step.dtype).reshape((1,) * step.ndim + (count,))
    return lower[..., None] + step[..., None] * places, step


def stirling_remainder(x: Array) -> Array:
    """log Γ(x + 1) − (x log x − x + ½ log 2πx), which needs no large terms."""
    small, large = jnp.minimum(x, 20), jnp.maximum(x, 20)
    direct = jax.lax.lgamma(small + 1) - (small + 0.5) * jnp.log(small) + small - LOG_SQRT_2PI
    return jnp.where(x < 20, direct, (1 / 12 - (1 / 360 - large**-2 / 1260) / large**2) / large)


def refuse_other_than_counts(channel: Channel, y: np.ndarray) -> None:
    """Name the first target that is negative or not whole, if there is one."""
    refuse_rows(y, (y < 0) | (y != np.round(y)), f"{channel!r} needs counts: 0, 1, 2, …")


class _Noisy(Channel):
    """A real target, with additive noise of this size."""

    noise: Parameter

    def width(self, y: Any) -> Parameter:
        return self.noise

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes("real")


class Linear(_Noisy):
    """y = z + noise·ξ, with ξ standard normal: linear regression, and compressed sensing."""

    additive: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, noise: ArrayLike) -> None:
        self.noise = _noise(noise)

    def log_weight(self, z: Array, y: Array) -> Array:
        return log_pdf((y - z) * (1 / self.noise)) - jnp.log(self.noise)

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        return z + self.noise * jax.random.normal(key, z.shape, z.dtype)

    def breaks(self, y: Any) -> tuple[Parameter, ...]:
        return ()

    def log_partition(self, omega: Array, variance: Array, y: Array) -> Array:
        return _log_normal(y - omega, variance + self.noise**2)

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

    def __init__(self, noise: ArrayLike) -> None:
        self.noise = _noise(noise)

    def log_weight(self, z: Array, y: Array) -> Array:
        return log_pdf((y - jnp.abs(z)) * (1 / self.noise)) - jnp.log(self.noise)

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        return jnp.abs(z) + self.noise * jax.random.normal(key, z.shape, z.dtype)

    def breaks(self, y: Any) -> tuple[Parameter, ...]:
        return (0.0,)

    def _signs(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array, Array, Array]:
        """V + σ²; for z = ±y, the x whose Φ says that z has that sign; and ∂x/∂ω."""
        total, ratio = variance + self.noise**2, self.noise * jax.lax.rsqrt(variance)
        rate, level = ratio * jax.lax.rsqrt(total), y * (jax.lax.rsqrt(total) / ratio)
        return total, level + rate * omega, level - rate * omega, rate

    def log_partition(self, omega: Array, variance: Array, y: Array) -> Array:
        total, plus, minus, _ = self._signs(omega, variance, y)
        return jnp.logaddexp(
            _log_normal(y - omega, total) + log_cdf(plus),
            _log_normal(y + omega, total) + log_cdf(minus),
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


class StudentT(_Noisy):
    """y = z + noise·t, with t from Student's law of `df` degrees of freedom: robust regression."""

    df: Parameter
    additive: ClassVar[bool] = True
    needs_quadrature: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, noise: ArrayLike, df: ArrayLike) -> None:
        self.noise, self.df = _noise(noise), positive("df", df)

    def log_weight(self, z: Array, y: Array) -> Array:
        half, square = jnp.asarray(self.df) / 2, ((y - z) * (1 / self.noise)) ** 2
        ratio = stirling_remainder(half + 0.5) - stirling_remainder(half)
        top = ratio + half * jnp.log1p(0.5 / half) - 0.5 - LOG_SQRT_2PI - jnp.log(self.noise)
        return top - (half + 0.5) * jnp.log1p(square * (1 / self.df))

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        return z + self.noise * jax.random.t(key, self.df, z.shape, z.dtype)

    def breaks(self, y: Any) -> tuple[Parameter, ...]:
        return (y,)

    def _mixture(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array, Array]:
        """The noise is Gaussian with a precision λ from a Gamma law, which is summed over log λ.

        For each node this gives σ²/(V + σ²/λ) and its mass, and then the log of their unit.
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
        u, step = _even_nodes(as_outlier - root - 0.8 * depth, highest, 96 if wide else 32)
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


class _PoissonRule(NamedTuple):
    """Even nodes in d, the distance of z from the peak of N(z; ω, V)·ψ(y | z).

    At the peak z − ω is `shift`, eᶻ is `rate`, and the log of that product has this `slope`, which
    is nearly 0. `stiffness` is 1/2V.
    """

    shift: Array
    rate: Array
    slope: Array
    stiffness: Array
    first: Array
    step: Array
    nodes: int

    def at(self, index: Array) -> tuple[Array, Array, Array]:
        """Return a node's mass, over that of the peak, with its d and its eᵈ − 1."""
        d = self.first + self.step * index
        growth = jnp.expm1(d)
        return jnp.exp(d * (self.slope - self.stiffness * d) - self.rate * (growth - d)), d, growth


class Poisson(Channel):
    """y is a count with the mean eᶻ: Poisson regression."""

    log_concave: ClassVar[bool] = True
    needs_quadrature: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def log_weight(self, z: Array, y: Array) -> Array:
        """It is taken about its peak at z = log y, so that large counts keep their digits."""
        count = jnp.maximum(y, 1)
        top = -stirling_remainder(count) - jnp.log(count) / 2 - LOG_SQRT_2PI
        shift = z - jnp.log(count)
        return y * shift - count * jnp.expm1(shift) + jnp.where(y > 0, top, -1)

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        return jax.random.poisson(key, jnp.exp(z), z.shape, jnp.int32).astype(z.dtype)

    def breaks(self, y: Any) -> tuple[Parameter, ...]:
        return ()

    def _peak(self, omega: Array, variance: Array, y: Array) -> Array:
        """z − ω at the peak of N(z; ω, V)·ψ. There u = log V + z solves u + eᵘ = level."""
        level = stop_gradient(jnp.log(variance) + omega + variance * y)
        u = jnp.where(level > 1, jnp.log(jnp.maximum(level, 1)), level)
        for _ in range(3):
            u -= (u + jnp.exp(u) - level) / (1 + jnp.exp(u))
        shift = stop_gradient(u - jnp.log(variance) - omega)
        for _ in range(2):  # these give it its digits at a small V, and its derivatives
            rate = jnp.exp(omega + shift)
            shift += (variance * (y - rate) - shift) / (1 + variance * rate)
        return shift

    def _rule(self, omega: Array, variance: Array, y: Array) -> _PoissonRule:
        """Return the trapezoid rule, whose nodes follow the peak and its width."""
        omega, variance = jnp.broadcast_arrays(omega, variance)
        depth, nodes = (28, 56) if omega.dtype == jnp.float64 else (11, 16)
        shift = self._peak(omega, variance, y)
        rate = jnp.exp(omega + shift)
        deviation = jnp.sqrt(variance / (1 + variance * rate))
        reach, slow = math.sqrt(2 * depth) * deviation, depth / jnp.maximum(rate, 1e-30)
        left = jnp.minimum(jnp.sqrt(2 * depth * variance), reach + slow)
        right = jnp.minimum(reach, jnp.log1p(slow + reach))
        first, step = stop_gradient((-left / deviation, (left + right) / ((nodes - 1) * deviation)))
        slope, stiffness = y - rate - shift / variance, 0.5 / variance
        return _PoissonRule(
            shift, rate, slope, stiffness, first * deviation, step * deviation, nodes
        )

    def log_partition(self, omega: Array, variance: Array, y: Array) -> Array:
        rule = self._rule(omega, variance, y)
        mass = jax.vmap(rule.at, out_axes=-1)(jnp.arange(rule.nodes, dtype=rule.rate.dtype))[0]
        peak = self.log_weight(omega + rule.shift, y) + _log_normal(rule.shift, variance)
        return peak + jnp.log(mass.sum(axis=-1) * rule.step)

    def response(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array]:
        """Return g = y − ⟨eᶻ⟩ = (⟨z⟩ − ω)/V, and ∂g/∂ω = −Cov(z, eᶻ)/V.

        Each form of g cancels where the other does not, so they are mixed by their precisions.
        """
        rule = self._rule(omega, variance, y)

        def terms(index: Array) -> tuple[Array, ...]:
            mass, d, growth = rule.at(index)
            return mass, mass * d, mass * growth, mass * d * growth

        total, *sums = summed(terms, jnp.arange(rule.nodes, dtype=rule.rate.dtype))
        (d, growth, both), rate = (x * (1 / total) for x in sums), rule.rate
        force = (y - rate + rate * (rule.shift + d - growth)) / (1 + variance * rate)
        return force, -rate * (both - d * growth) / variance

    def width(self, y: Any) -> Parameter:
        return y.clip(1) ** -0.5

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes("counts")

    def check_targets(self, y: np.ndarray) -> None:
        super().check_targets(y)
        refuse_other_than_counts(self, y)

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.exp(z), np.exp(z)

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(y < 0, 0, scipy.special.pdtr(np.floor(np.maximum(y, 0)), np.exp(z)))
