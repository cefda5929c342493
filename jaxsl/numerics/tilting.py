"""Integrals of a density on the line that is tilted by exp(Bw − Aw²/2), as finite sums.

A is the precision and B is the field. Unlike a convolution, these rules allow A = 0, and their
nodes stay where they are under differentiation in A and B. So moments of any order are those of the
sum, and keep their digits in float32. `tilted_terms` serves any density, and `half_line_rule`
serves exp(−h·w^p).
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from jaxsl.numerics.quadrature import (
    DEPTH,
    Nodes,
    clear_of,
    clustered,
    gauss_legendre,
    tied,
    window,
)
from jaxsl.numerics.roots import bisect

# A panel has this many nodes. Each zoom narrows the search for its mass by a factor of up to 8.
NODES, _ZOOMS = 96, 4
# `unit_of` looks for a density's mass at these distances.
_RADII = np.logspace(-9, 12, 169)
# `half_line_rule` bisects within this range of log w.
_LOG_RANGE = (-45.0, 30.0)


class Terms(NamedTuple):
    """An integral as the sum exp(constant)·Σ exp(exponents), with one term at each of `points`."""

    points: Float[Array, " k"]
    exponents: Float[Array, " k"]
    constant: Float[Array, ""]

    def log_mass(self) -> Float[Array, ""]:
        """Return the log of the integral."""
        return self.constant + jax.nn.logsumexp(self.exponents)

    def moments(self) -> tuple[Array, Array]:
        """Return the mean and the variance of the normalized measure."""
        masses = jax.nn.softmax(self.exponents)
        mean = jnp.sum(masses * self.points)
        return mean, jnp.sum(masses * (self.points - mean) ** 2)


def unit_of(
    log_f: Callable[[Array], Array], bounds: Sequence[ArrayLike | None], dtype: DTypeLike
) -> Float[Array, ""]:
    """Return the length scale of a density.

    It is the length nearest to 1 that is within a factor of ten of the density's median distance
    from 0. If 0 lies outside the bounds, the distance is taken from the nearer bound.
    """
    lower, upper = (None if x is None else jnp.asarray(x, dtype) for x in (bounds[0], bounds[-1]))
    radii = jnp.asarray(_RADII, dtype)
    w = jnp.clip(jnp.zeros((), dtype), lower, upper) + jnp.stack([radii, -radii])
    held = clear_of(w, lower, upper)
    logs = jax.lax.stop_gradient(log_f(held)).astype(dtype) + jnp.log(radii)[None]
    logs = jnp.where((held == w) & jnp.isfinite(logs), logs, -jnp.inf)
    masses = jnp.cumsum(jnp.sum(jnp.exp(logs - logs.max()), axis=0))
    median = jnp.where(logs.max() > -jnp.inf, radii[jnp.argmax(masses >= masses[-1] / 2)], 1)
    return jnp.clip(1, median / 10, median * 10)


def tilted_terms(
    log_f: Callable[[Array], Array],
    bounds: Sequence[ArrayLike | None],
    atoms: tuple[Array, Array] | None,
    width: Float[Array, ""],
    precision: Float[Array, ""],
    field: Float[Array, ""],
    nodes: int = NODES,
) -> Terms:
    """Return the terms of ∫ f(w) exp(field·w − precision·w²/2) dw, for scalar arguments.

    Args:
        log_f: the log of a density that is smooth between neighbouring bounds.
        bounds: the increasing ends of the panels. None is an infinite bound.
        atoms: the places of point masses and the logs of their masses, or None.
        width: the density's width within a factor of a hundred, unless the bounds show where it is.
        precision: A, which may be 0.
        field: B.
        nodes: the number of nodes in each panel.
    """
    dtype = field.dtype
    ends = [None if bound is None else jnp.asarray(bound, dtype) for bound in bounds]
    total_precision = jax.lax.stop_gradient(jnp.maximum(precision, 0) + width**-2)
    unit = jax.lax.rsqrt(total_precision)
    centre = jax.lax.stop_gradient(jnp.clip(field / total_precision, ends[0], ends[-1]))

    def tilt(w: Array) -> Array:
        return (w - centre) * (field - precision * (w + centre) / 2)

    def panel(lower: Array | None, upper: Array | None) -> tuple[Array, Array]:
        anchor = jax.lax.stop_gradient(jnp.clip(centre, lower, upper))

        def log_integrand(x: Array) -> Array:
            w = clear_of(anchor + x, lower, upper)
            return log_f(w).astype(dtype) + tilt(w)

        limits = (
            -jnp.inf if lower is None else lower - anchor,
            jnp.inf if upper is None else upper - anchor,
        )
        # The nodes thin out away from the anchor, which suits a narrow core with long tails.
        found = tied(*window(log_integrand, unit, *limits, _ZOOMS), *limits)
        start, stop = (jnp.arcsinh(end / (2 * unit)) for end in found)
        even = Nodes((np.arange(nodes) + 0.5) / nodes, np.full(nodes, 1 / nodes))
        fractions, weights = even if lower is None and upper is None else clustered(nodes)
        u = start + (stop - start) * jnp.asarray(fractions, dtype)
        lengths = 2 * unit * jnp.cosh(u) * (stop - start) * jnp.asarray(weights, dtype)
        x = 2 * unit * jnp.sinh(u)
        return anchor + x, log_integrand(x) + jnp.log(jnp.maximum(lengths, 1e-30))

    parts = [panel(*pair) for pair in pairwise(ends)]
    if atoms is not None:
        parts.append((atoms[0], atoms[1] + tilt(atoms[0])))
    points, exponents = map(jnp.concatenate, zip(*parts, strict=True))
    return Terms(points, exponents, centre * (field - precision * centre / 2))


def _panels(a: Array, b: Array, h: Array, p: Array) -> tuple[Array, Array, Array]:
    """Return the end of `half_line_rule`'s lower panel, and the start and end of its upper one."""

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
    """Return log w at the nodes, and the log weights, for ∫₀^∞ exp(Bw − Aw²/2 − h·w^p) dw.

    The arguments are scalars, with 0 < p ≤ 2. The weights leave out the integrand, and both results
    are constants under differentiation.

    The integrand has a cusp at 0, a peak that may lie thousands of widths away, and for p < 1 both
    at once. So it is split in two panels, each placed by bisection. The upper one has
    Gauss–Legendre nodes in w. The lower one has them in a root of w, which smooths the cusp.
    """
    precision, field, h, p = jax.lax.stop_gradient((precision, field, h, p))
    stop, start, end = _panels(precision, field, h, p)
    x, w = (jnp.asarray(column, field.dtype) for column in gauss_legendre(nodes))
    power = jnp.maximum(1 / p, 3)
    lower = jnp.log(stop) + power * jnp.log(x)
    return (
        jnp.concatenate([lower, jnp.log(start + (end - start) * x)]),
        jnp.concatenate([lower + jnp.log(power * w / x), jnp.log(end - start) + jnp.log(w)]),
    )
