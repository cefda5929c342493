"""The built-in channels whose target is a count."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from jaxsl.backend.loops import summed
from jaxsl.models.channels import log_normal, stirling_remainder
from jaxsl.models.likelihood import Channel, Outcomes, refuse_rows
from jaxsl.models.parameters import Parameter, Values, positive
from jaxsl.numerics.tails import LOG_SQRT_2PI


class _Count(Channel):
    """A channel whose target is a count with the mean eᶻ."""

    def check_targets(self, y: np.ndarray) -> None:
        super().check_targets(y)
        refuse_rows(y, (y < 0) | (y != np.round(y)), f"{self!r} needs counts: 0, 1, 2, …")


class _PoissonRule(NamedTuple):
    """A trapezoid rule in d, the distance of z from the peak of N(z; ω, V)·ψ(y | z).

    Attributes:
        shift: z − ω at the peak.
        rate: eᶻ at the peak.
        slope: the slope of the log of the integrand there, which is nearly 0.
        stiffness: 1/2V.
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


class Poisson(_Count):
    """y is a count with the mean eᶻ: Poisson regression."""

    log_concave: ClassVar[bool] = True
    needs_quadrature: ClassVar[bool] = True
    outcomes = Outcomes("counts")
    self_described: ClassVar[bool] = True

    def log_weight(self, z: Array, y: Array) -> Array:
        """Return log ψ, expanded about its peak at z = log y so that large counts keep digits."""
        count = jnp.maximum(y, 1)
        top = -stirling_remainder(count) - jnp.log(count) / 2 - LOG_SQRT_2PI
        shift = z - jnp.log(count)
        return y * shift - count * jnp.expm1(shift) + jnp.where(y > 0, top, -1)

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        return jax.random.poisson(key, jnp.exp(z), z.shape, jnp.int32).astype(z.dtype)

    def breaks(self, y: Values) -> tuple[Parameter, ...]:
        return ()

    def _peak(self, omega: Array, variance: Array, y: Array) -> Array:
        """Return z − ω at the peak of N(z; ω, V)·ψ, where u = log V + z solves u + eᵘ = level."""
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
        peak = self.log_weight(omega + rule.shift, y) + log_normal(rule.shift, variance)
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

    def width(self, y: Values) -> Parameter:
        return y.clip(1) ** -0.5

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.exp(z), np.exp(z)

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(y < 0, 0, scipy.special.pdtr(np.floor(np.maximum(y, 0)), np.exp(z)))


class NegativeBinomial(_Count):
    """y is a count with the mean μ = eᶻ and the variance μ + dispersion·μ²."""

    dispersion: Parameter
    outcomes = Outcomes("counts")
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

    def breaks(self, y: Values) -> tuple[Parameter, ...]:
        xp = np if isinstance(y, np.ndarray | np.generic) else jnp
        return (xp.log(xp.maximum(y, 1)),)

    def width(self, y: Values) -> Parameter:
        return (1 / y.clip(1) + self.dispersion) ** 0.5

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = np.exp(z)
        return mean, mean + self.dispersion * mean**2

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        size, share = 1 / self.dispersion, scipy.special.expit(-z - np.log(self.dispersion))
        return np.where(
            y < 0, 0, scipy.special.betainc(size, np.floor(np.maximum(y, 0)) + 1, share)
        )
