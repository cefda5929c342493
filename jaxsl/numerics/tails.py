"""The standard normal on a half-line or an interval: its mass, its moments and its quantiles.

The values and their derivatives hold far into the tails, in float32 and in float64.
`jax.scipy.special` is avoided on purpose: `erfcx` returns 0 on a short interval, and the second
derivative of `log_ndtr` has the wrong sign far in the tail.

Everything follows from the remainder e(u) of Laplace's continued fraction,

    N(u)/Φ(−u) = u + 1/(u + e(u)),      e(u) = 2/(u + 3/(u + ...)),      u ≥ 0,

in which the mean and the variance of a truncated Gaussian need no subtraction of close numbers.

`log_mass`, `quantile` and `moments` also hold for thin intervals. Their limits are finite, and
`far` stands for ∞. JAX drops custom rules from a loop at second order, so each of them can also be
differentiated as it is written.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

# Minimax rational fits of e(u) on [0, ∞), highest power first, made with mpmath by Lawson's
# iteration. The relative errors are 1.3e-7 and 6e-17: `python -m benchmarks.constants tails`.
# fmt: off
_SINGLE = (
    (2.0, 21.77932311358021, 119.41958002272143, 370.6722061489301, 584.1021349306826),
    (1.0, 10.889709721015677, 62.704317692677215, 218.21217336320532, 455.3557729559674,
     466.0460181987277),
)
_DOUBLE = (
    (2.0, 64.5528216728816, 1056.8985514261424, 11333.926208696414, 87317.67323107285,
     502682.7948180585, 2187947.40108899, 7125999.890263506, 16721879.467737652,
     25823492.161223188, 20379886.87431079),
    (1.0, 32.276410836440945, 531.4492757129665, 5763.792336884056, 45232.18443930643,
     267954.9700468802, 1218716.8063887907, 4252506.8774547335, 11174683.81498365,
     21153915.739223324, 26172756.71274475, 16260797.087921547),
)
# fmt: on
# Past these points e(u) = 2/u to rounding, and the polynomials would soon overflow.
_SINGLE_REACH, _DOUBLE_REACH = 1e5, 1e20
# An interval with less than this fraction of the mass of its tail has the moments of a uniform.
_FLAT = 0.1
_ROOT_HALF = 0x3FE6A09E667F3BCD  # the bits of √½ in float64


class Truncated(NamedTuple):
    """The moments of a standard normal z, given z > −x.

    Attributes:
        mean: the inverse Mills ratio N(x)/Φ(x), which is the derivative of log Φ(x).
        excess: mean + x, which is the mean distance from the limit.
        variance: 1 − mean·excess.
    """

    mean: Array
    excess: Array
    variance: Array


def _horner(coefficients: tuple[float, ...], u: Array) -> Array:
    """Return the polynomial with these coefficients, highest power first, at u."""
    total = coefficients[0] * u + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * u + coefficient
    return total


def _polynomials(u: Array) -> tuple[Array, Array, Array, Array]:
    """Return the numerator and denominator of e, their argument, and whether u was too large.

    The argument is u, clipped to the reach of the fit.
    """
    double = u.dtype == jnp.float64
    numerator, denominator = _DOUBLE if double else _SINGLE
    reach = _DOUBLE_REACH if double else _SINGLE_REACH
    near = jnp.minimum(u, reach)
    return _horner(numerator, near), _horner(denominator, near), near, u > reach


def log_pdf(x: Array) -> Array:
    """Return the log density of a standard normal."""
    return -0.5 * x * x - LOG_SQRT_2PI


@jax.custom_jvp
def truncated(x: Array) -> Truncated:
    """Return the moments of a standard normal z given z > −x, a half-line of mass Φ(x)."""
    u, tail = jnp.abs(x), x < 0
    p, q, near, far = _polynomials(u)
    d = near * q + p  # 1/(u + e) = q/d
    h = near * d + q  # N(u)/Φ(−u) = h/d
    density = jnp.exp(log_pdf(u))
    # XLA makes a pass over memory for each quotient, so one serves both sides: it is the excess in
    # the tail, and the mean elsewhere.
    small = jnp.where(tail, jnp.where(far, 1, q), density * h) / jnp.where(
        tail, jnp.where(far, u, d), h - density * d
    )
    remainder = jnp.where(far, 2 * small, p / q)
    return Truncated(
        mean=small + jnp.maximum(-x, 0),
        excess=small + jnp.maximum(x, 0),
        variance=jnp.where(tail, small * (remainder - small), 1 - small * (small + x)),
    )


@truncated.defjvp
def _truncated_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Truncated, Truncated]:
    (x,), (dx,) = primals, tangents
    mean, excess, variance = out = truncated(x)
    return out, Truncated(-mean * excess * dx, variance * dx, mean * (excess**2 - variance) * dx)


def hazard(u: Array) -> Array:
    """Return the hazard rate N(u)/Φ(−u), for u ≥ 0."""
    p, q, near, _ = _polynomials(u)
    return u + q / (near * q + p)


@jax.custom_jvp
def log_cdf(x: Array) -> Array:
    """Return log Φ(x)."""
    u = jnp.abs(x)
    ratio, log_density = hazard(u), log_pdf(u)
    return jnp.where(x < 0, log_density - jnp.log(ratio), jnp.log1p(-jnp.exp(log_density) / ratio))


@log_cdf.defjvp
def _log_cdf_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return log_cdf(x), truncated(x).mean * dx


def _mirrored(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Return whether an interval's middle is above 0, and its limits, reflected if it is.

    In the left tail, Φ keeps its relative accuracy.
    """
    flipped = lower + upper > 0
    return flipped, jnp.where(flipped, -upper, lower), jnp.where(flipped, -lower, upper)


def log_mills(x: Array) -> Array:
    """Return log(Φ(x)/N(x)), without the large terms that cancel far below 0."""
    below, above = jnp.where(x < 0, x, 0), jnp.where(x < 0, 0, x)
    return jnp.where(x < 0, -jnp.log(truncated(below).mean), log_cdf(above) - log_pdf(above))


def log_interval(lower: ArrayLike, upper: ArrayLike) -> Array:
    """Return log(Φ(upper) − Φ(lower)), for an interval in either tail.

    Unlike `log_mass`, it keeps its relative accuracy where the mass is nearly 1, as a factor's
    small derivatives need. It loses digits for a thin interval, which `log_mass` does not.
    """
    _, a, b = _mirrored(jnp.asarray(lower), jnp.asarray(upper))
    large, small = log_cdf(b), log_cdf(a)
    gap = small - large
    wide = gap < -1  # each form is accurate on its own side only
    return large + jnp.where(
        wide,
        jnp.log1p(-jnp.exp(jnp.where(wide, gap, -1))),
        jnp.log(-jnp.expm1(jnp.where(wide, -1, gap))),
    )


def far(like: Array) -> float:
    """Return a limit that cuts nothing off, but can be scaled and squared in this precision."""
    return float(jnp.finfo(like.dtype).max ** 0.25)


def thinnest(like: Array) -> float:
    """Return the width below which a trapezoid is more accurate than a difference of two tails."""
    return float((12 * jnp.finfo(like.dtype).eps) ** (1 / 3))


def _log(x: Array) -> Array:
    """Return the log of a positive number, in float64 by a series that XLA can vectorize.

    XLA's own float64 log is a call that keeps a CPU's whole loop scalar.
    """
    if x.dtype != jnp.float64:
        return jnp.log(x)
    exponent = (x.view(jnp.int64) - _ROOT_HALF) >> 52
    mantissa = x * ((1023 - exponent) << 52).view(x.dtype)  # within a factor √2 of 1
    z, series = (mantissa - 1) / (mantissa + 1), jnp.zeros_like(x)
    for power in range(19, 0, -2):
        series = series * (z * z) + 2 / power
    return z * series + exponent.astype(jnp.int32).astype(x.dtype) * math.log(2)


class _Masses(NamedTuple):
    """The masses around a mirrored interval [a, b], in units of the density at its peak.

    Attributes:
        peak: the point of the highest density, min(b, 0).
        below: the mass below a.
        beyond: the mass above |b|.
        inside: the mass between a and b.
        thin: whether the interval is so thin that `inside` is a trapezoid.
    """

    peak: Array
    below: Array
    beyond: Array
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
    """Return log(Φ(upper) − Φ(lower)) for finite limits, however thin the interval.

    Where the mass is nearly 1 it has only an absolute accuracy, unlike `log_interval`.
    """
    masses = _masses(*_mirrored(lower, upper)[1:])
    return _log(masses.inside) + log_pdf(masses.peak)


@log_mass.defjvp
def _log_mass_jvp(limits: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    log = log_mass(*limits)
    at_lower, at_upper = (jnp.exp(log_pdf(x) - log) for x in limits)
    return log, at_upper * tangents[1] - at_lower * tangents[0]


def _tail_point(mass: Array, peak: Array) -> Array:
    """Return the t ≥ 0 with Φ(−t) = mass·N(peak).

    It starts from Abramowitz and Stegun's formula 26.2.23, and takes one step of Halley's method.
    """
    s = jnp.sqrt(peak**2 - 2 * (_log(mass) - LOG_SQRT_2PI))
    above = 2.515517 + s * (0.802853 + s * 0.010328)
    t = jnp.maximum(s - above / (1 + s * (1.432788 + s * (0.189269 + s * 0.001308))), 0)
    slope = hazard(t)
    miss = (peak - t) * (peak + t) / 2 - _log(mass * slope)
    return t + miss / (slope + miss * (slope - t) / 2)


@jax.custom_jvp
def quantile(lower: Array, upper: Array, share: Array) -> Array:
    """Return the point that cuts off the fraction `share` of the interval's mass.

    A positive fraction is counted from below, and a negative one from above, so both ends keep
    their digits. The result has derivatives in the limits, but none in the fraction.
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
    """Return the derivatives of the quantile z in the lower and the upper limit."""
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
    """Return the mean and the variance of a standard normal between two limits.

    They are worked out from those of the tail below b, less the tail below a.
    """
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
