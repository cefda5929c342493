"""Gaussian tails whose values and derivatives hold in float32 and float64.

`jax.scipy.special` is avoided on purpose: `erfcx` returns 0 on a short interval, and the second
derivative of `log_ndtr` has the wrong sign far in the tail.

Everything follows from the remainder e(u) of Laplace's continued fraction,

    N(u)/Φ(−u) = u + 1/(u + e(u)),      e(u) = 2/(u + 3/(u + ...)),      u ≥ 0,

in which the mean and the variance of a truncated Gaussian need no subtraction of close numbers.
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


class Truncated(NamedTuple):
    """Moments of a standard normal z, given z > −x."""

    mean: Array  # the inverse Mills ratio N(x)/Φ(x), and the derivative of log Φ(x)
    excess: Array  # mean + x
    variance: Array  # 1 − mean·excess


def _horner(coefficients: tuple[float, ...], u: Array) -> Array:
    total = coefficients[0] * u + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * u + coefficient
    return total


def _polynomials(u: Array) -> tuple[Array, Array, Array, Array]:
    """The numerator and the denominator of e, the u that they are taken at, and if u is beyond."""
    double = u.dtype == jnp.float64
    numerator, denominator = _DOUBLE if double else _SINGLE
    reach = _DOUBLE_REACH if double else _SINGLE_REACH
    near = jnp.minimum(u, reach)
    return _horner(numerator, near), _horner(denominator, near), near, u > reach


def log_pdf(x: Array) -> Array:
    """The log density of a standard normal."""
    return -0.5 * x * x - LOG_SQRT_2PI


@jax.custom_jvp
def truncated(x: Array) -> Truncated:
    """The moments of a standard normal restricted to the half-line of mass Φ(x)."""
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
    """N(u)/Φ(−u), for u ≥ 0."""
    p, q, near, _ = _polynomials(u)
    return u + q / (near * q + p)


@jax.custom_jvp
def log_cdf(x: Array) -> Array:
    """log Φ(x)."""
    u = jnp.abs(x)
    ratio, log_density = hazard(u), log_pdf(u)
    return jnp.where(x < 0, log_density - jnp.log(ratio), jnp.log1p(-jnp.exp(log_density) / ratio))


@log_cdf.defjvp
def _log_cdf_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return log_cdf(x), truncated(x).mean * dx


def log_interval(lower: ArrayLike, upper: ArrayLike) -> Array:
    """log(Φ(upper) − Φ(lower)), for an interval in either tail."""
    a, b = jnp.asarray(lower), jnp.asarray(upper)
    # Reflect into the left tail, where Φ keeps its relative accuracy.
    reflect = a + b > 0
    large, small = log_cdf(jnp.where(reflect, -a, b)), log_cdf(jnp.where(reflect, -b, a))
    gap = small - large
    wide = gap < -1  # each form is accurate on its own side only
    return large + jnp.where(
        wide,
        jnp.log1p(-jnp.exp(jnp.where(wide, gap, -1))),
        jnp.log(-jnp.expm1(jnp.where(wide, -1, gap))),
    )
