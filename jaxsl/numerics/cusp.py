"""The integral of exp(bw − Aw²/2 − h·w^p) over w > 0, for 0 < p ≤ 2.

The integrand has a cusp at 0, a peak that may lie thousands of widths away, and for p < 1 both at
once. So it is split in two panels, each placed by bisection. The upper one has Gauss–Legendre
nodes in w. The lower one has them in a root of w, which smooths the cusp.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.numerics.bisection import bisect
from jaxsl.numerics.convolution import DEPTH
from jaxsl.numerics.quadrature import gauss_legendre

_LOG_RANGE = (-45.0, 30.0)  # of w


def _panels(a: Array, b: Array, h: Array, p: Array) -> tuple[Array, Array, Array]:
    """The end of the lower panel, and the start and the end of the upper one."""

    def log_f(w: Array) -> Array:
        return b * w - a * w * w / 2 - h * w**p

    def rises(u: Array, mass: float) -> Array:
        w = jnp.exp(u)
        return (b - a * w) * w - h * p * jnp.exp(p * u) + mass > 0

    least, most = (jnp.full_like(b, end) for end in _LOG_RANGE)
    # log f is concave above the inflection. The peak is the last one of the mass in log w.
    inflection = jnp.clip(
        jnp.log(jnp.maximum(h * p * (1 - p), 0) / a) / (2 - jnp.minimum(p, 1)), least, most
    )
    distant = rises(inflection, 1.0)
    ends = jnp.where(distant, inflection, least), jnp.where(distant, most, inflection)
    peak = jnp.exp(bisect(lambda u: rises(u, 1.0), *ends, 28))

    def high(u: Array) -> Array:
        d = jnp.exp(u)
        drop = (b - a * peak - a * d / 2) * d - h * ((peak + d) ** p - peak**p)
        return drop + jnp.log1p(d / peak) > -DEPTH

    reach = jnp.exp(bisect(high, least, most, 12))
    start = jnp.maximum(peak - 1.25 * reach, (peak + reach) / 8)
    # The lower panel may stop early, if the cusp has died out before a distant peak begins.
    depth = DEPTH + 8 + 5 / p
    stop = jnp.exp(
        bisect(lambda u: (log_f(jnp.exp(u)) > -depth) & ~rises(u, 0.0), least, jnp.log(start), 12)
    )
    return jnp.where(log_f(1.1 * stop) < -depth, stop, start), start, peak + reach


def half_line_rule(
    precision: Array, field: Array, h: Array, p: Array, nodes: int
) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """log w at the nodes, and the log weights, for scalar arguments. Both are constants."""
    precision, field, h, p = jax.lax.stop_gradient((precision, field, h, p))
    stop, start, end = _panels(precision, field, h, p)
    x, w = (jnp.asarray(column, field.dtype) for column in gauss_legendre(nodes))
    power = jnp.maximum(1 / p, 3)
    lower = jnp.log(stop) + power * jnp.log(x)
    return (
        jnp.concatenate([lower, jnp.log(start + (end - start) * x)]),
        jnp.concatenate([lower + jnp.log(power * w / x), jnp.log(end - start) + jnp.log(w)]),
    )
