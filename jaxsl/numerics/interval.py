"""A standard normal between two limits: its mass, its quantiles and its moments.

They hold in either tail and for thin intervals. The limits are finite, and `far` stands for ∞.
JAX drops custom rules from a loop at second order, so each function can also be differentiated as
it is written.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.tails import LOG_SQRT_2PI, hazard, log_cdf, log_pdf, truncated

# An interval with less than this share of the tail that it starts has the moments of a uniform.
_FLAT = 0.1
_ROOT_HALF = 0x3FE6A09E667F3BCD  # the bits of √½


def far(like: Array) -> float:
    """A limit that cuts nothing off, and can still be scaled and squared in this precision."""
    return float(jnp.finfo(like.dtype).max ** 0.25)


def thinnest(like: Array) -> float:
    """The width below which a trapezoid is more accurate than a difference of two tails."""
    return float((12 * jnp.finfo(like.dtype).eps) ** (1 / 3))


def _log(x: Array) -> Array:
    """Of a positive number. XLA's float64 log is a call that keeps a CPU's whole loop scalar."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    exponent = (x.view(jnp.int64) - _ROOT_HALF) >> 52
    mantissa = x * ((1023 - exponent) << 52).view(x.dtype)  # within a factor √2 of 1
    z, series = (mantissa - 1) / (mantissa + 1), jnp.zeros_like(x)
    for power in range(19, 0, -2):
        series = series * (z * z) + 2 / power
    return z * series + exponent.astype(jnp.int32).astype(x.dtype) * math.log(2)


def _mirrored(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Whether the middle is above 0, and the limits with their middle below it."""
    flipped = lower + upper > 0
    return flipped, jnp.where(flipped, -upper, lower), jnp.where(flipped, -lower, upper)


class _Masses(NamedTuple):
    """Of a mirrored interval [a, b], in units of the density at its peak, min(b, 0)."""

    peak: Array
    below: Array  # a
    beyond: Array  # |b|
    inside: Array
    thin: Array


def _masses(a: Array, b: Array) -> _Masses:
    peak = jnp.minimum(b, 0)
    at_a, at_b = (jnp.exp((peak - x) * (peak + x) / 2) for x in (a, b))
    below, beyond = at_a / hazard(-a), at_b / hazard(jnp.abs(b))
    thin = (b - a) * (1 - a) < thinnest(a)
    up_to_b = jnp.where(b < 0, beyond, math.exp(LOG_SQRT_2PI) - beyond)
    inside = jnp.where(thin, (b - a) * (at_a + at_b) / 2, up_to_b - below)
    return _Masses(peak, below, beyond, jnp.maximum(inside, far(a) ** -3), thin)


@jax.custom_jvp
def log_mass(lower: Array, upper: Array) -> Array:
    """log(Φ(upper) − Φ(lower)). Near 0 it has only an absolute accuracy."""
    masses = _masses(*_mirrored(lower, upper)[1:])
    return _log(masses.inside) + log_pdf(masses.peak)


@log_mass.defjvp
def _log_mass_jvp(limits: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    log = log_mass(*limits)
    at_lower, at_upper = (jnp.exp(log_pdf(x) - log) for x in limits)
    return log, at_upper * tangents[1] - at_lower * tangents[0]


def _tail_point(mass: Array, peak: Array) -> Array:
    """The t ≥ 0 with Φ(−t) = mass·N(peak): Abramowitz and Stegun's 26.2.23, and a Halley step."""
    s = jnp.sqrt(peak**2 - 2 * (_log(mass) - LOG_SQRT_2PI))
    above = 2.515517 + s * (0.802853 + s * 0.010328)
    t = jnp.maximum(s - above / (1 + s * (1.432788 + s * (0.189269 + s * 0.001308))), 0)
    slope = hazard(t)
    miss = (peak - t) * (peak + t) / 2 - _log(mass * slope)
    return t + miss / (slope + miss * (slope - t) / 2)


@jax.custom_jvp
def quantile(lower: Array, upper: Array, share: Array) -> Array:
    """The point that cuts off a share of the interval's mass.

    A positive share is counted from below, and a negative one from above, so both ends keep their
    digits. There is no derivative in it.
    """
    flipped, a, b = _mirrored(lower, upper)
    masses, share = _masses(a, b), jnp.where(flipped, -share, share)
    left, right = (jnp.where(x > 0, x, 1 + x) for x in (share, -share))
    from_left = masses.below + left * masses.inside
    from_right = masses.beyond + right * masses.inside
    positive = (b > 0) & (from_right < from_left)
    t = _tail_point(jnp.where(positive, from_right, from_left), masses.peak)
    z = jnp.where(masses.thin, a + left * (b - a), jnp.clip(jnp.where(positive, t, -t), a, b))
    return jnp.where(flipped, -z, z)


def quantile_slopes(lower: Array, upper: Array, share: Array, z: Array) -> tuple[Array, Array]:
    """The derivatives of the quantile z in the two limits."""
    by_lower, by_upper = (
        jnp.where(x > 0, x, 1 + x) * jnp.exp((z - limit) * (z + limit) / 2)
        for x, limit in ((-share, lower), (share, upper))
    )
    return by_lower, by_upper


@quantile.defjvp
def _quantile_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (lower, upper, share), z = primals, quantile(*primals)
    by_lower, by_upper = quantile_slopes(lower, upper, share, z)
    return z, by_lower * tangents[0] + by_upper * tangents[1]


def moments(lower: Array, upper: Array) -> tuple[Array, Array]:
    """The mean and the variance, as those of one tail less a further one."""
    flipped, a, b = _mirrored(*(jnp.clip(x, -far(x), far(x)) for x in (lower, upper)))
    whole, cut, width = truncated(b), truncated(a), b - a
    share = jnp.exp(log_cdf(a) - log_cdf(b))
    odds = share / jnp.maximum(1 - share, _FLAT)
    apart = cut.excess + width - whole.excess
    mean = odds * apart - whole.mean
    variance = whole.variance + odds * (whole.variance - cut.variance - (1 + odds) * apart**2)
    flat = share > 1 - _FLAT
    variance = jnp.where(flat, width**2 / 12, variance)
    mean = jnp.where(flat, (a + b) / 2 * (1 - variance), mean)
    return jnp.where(flipped, -mean, mean), variance
