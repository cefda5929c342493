"""Quadrature tables, and the Gaussian convolution of a function that is known through its log.

The tables are cached in float64, and the sampler and the theory read the same ones. The convolution
lays them over the `window` that holds the integrand's mass.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Float

from jaxsl.numerics.tails import log_pdf

# An integrand is cut off where its log is this far below its peak, which is a ratio of 1e-14.
DEPTH = 32.0
# With this many nodes in each panel, the convolution of a built-in factor is good to about 1e-10.
# tests/numerics/test_convolution.py checks that.
NODES = 64
# The search for a window first probes these multiples of its unit, which are dense near 0 and reach
# ±1000. Each zoom then probes the window so far at evenly spaced points.
_FIRST_PROBES = np.sinh(np.linspace(-7.6, 7.6, 33))
_ZOOM_PROBES = np.linspace(0.0, 1.0, 17)
ZOOMS = 2


class Nodes(NamedTuple):
    """A table of nodes and weights, for which Σ weights·f(nodes) approximates an integral of f."""

    nodes: np.ndarray
    weights: np.ndarray


def _frozen(nodes: np.ndarray, weights: np.ndarray) -> Nodes:
    """Return a read-only table, since every caller shares the cached arrays."""
    nodes.flags.writeable = weights.flags.writeable = False
    return Nodes(nodes, weights)


@cache
def gauss_hermite(count: int) -> Nodes:
    """Return the rule for E f(z), z standard normal. It is exact below degree 2·count."""
    nodes, weights = scipy.special.roots_hermitenorm(count)
    return _frozen(nodes, weights / weights.sum())


@cache
def gauss_legendre(count: int) -> Nodes:
    """Return the rule for ∫₀¹ f(x) dx. It is exact below degree 2·count."""
    nodes, weights = scipy.special.roots_legendre(count)
    return _frozen((nodes + 1) / 2, weights / 2)


@cache
def hermite_window(count: int) -> Nodes:
    """Return Gauss–Hermite nodes scaled onto (0, 1), for a smooth f that decays at both ends."""
    nodes, weights = gauss_hermite(count)
    span = 2 * nodes[-1]
    weights = np.exp(np.log(weights) + nodes**2 / 2) * np.sqrt(2 * np.pi)
    return _frozen(nodes / span + 0.5, weights / span)


@cache
def clustered(count: int) -> Nodes:
    """Return Gauss–Legendre nodes mapped by x²(3 − 2x), for an f with a power law at either end."""
    x, weights = gauss_legendre(count)
    return _frozen(x**2 * (3 - 2 * x), weights * 6 * x * (1 - x))


@cache
def hermite_variance_series(count: int) -> np.ndarray:
    """Return rows c_j such that Σ_j (τ − 1)^j c_j are weights for N(0, τ) on Gauss–Hermite nodes.

    The rule is exact below degree `count` for every τ, and polynomial in τ through 0.
    """
    nodes, weights = gauss_hermite(count)
    orders = np.arange(count // 2)[:, None]
    series = scipy.special.eval_hermitenorm(2 * orders, nodes) / (
        2.0**orders * scipy.special.factorial(orders)
    )
    return _frozen(nodes, series * weights).weights


def _bracket(log_f: Callable[[Array], Array], probes: Array) -> tuple[Array, Array]:
    """Return the two probes just outside those where `log_f` is within `DEPTH` of its maximum."""
    values = stop_gradient(log_f(probes))
    values = jnp.where(jnp.isfinite(values), values, -jnp.inf)
    high = values >= values.max() - DEPTH
    before = jnp.concatenate([probes[:1], probes[:-1]])
    after = jnp.concatenate([probes[1:], probes[-1:]])
    return jnp.where(high, before, jnp.inf).min(), jnp.where(high, after, -jnp.inf).max()


def window(
    log_f: Callable[[Array], Array],
    unit: Float[Array, ""],
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    zooms: int = ZOOMS,
    rolled: bool = False,
) -> tuple[Array, Array]:
    """Return the interval between the bounds that holds the mass of f.

    It is searched for within 1000 `unit`s of 0, and is a constant under differentiation. A `rolled`
    search is one loop, which is a little slower, but compiles `log_f` only once.
    """
    probes = stop_gradient(jnp.clip(jnp.asarray(_FIRST_PROBES, unit.dtype) * unit, lower, upper))
    if rolled:

        def zoomed(_: int, probes: Array) -> Array:
            return jnp.linspace(*_bracket(log_f, probes), probes.size)

        probes = stop_gradient(jax.lax.fori_loop(0, 1 + zooms, zoomed, probes))
        return probes[0], probes[-1]
    start, stop = _bracket(log_f, probes)
    for _ in range(zooms):
        probes = start + (stop - start) * jnp.asarray(_ZOOM_PROBES, unit.dtype)
        start, stop = _bracket(log_f, probes.at[-1].set(stop))
    return start, stop


def _log_panel(
    log_f: Callable[[Array], Array],
    lower: Array | None,
    upper: Array | None,
    nodes: int,
    rolled: bool,
    mean: Float[Array, ""],
    deviation: Float[Array, ""],
) -> Array:
    """Return log ∫ N(s; mean, deviation²) f(s) ds between two bounds, where f is smooth."""
    dtype = mean.dtype
    # Nodes are s = anchor + deviation·z, about the point of the panel nearest to the mean. Taking
    # the Gaussian's value there out of the sum keeps the precision when the mean is far outside.
    anchor = mean
    if lower is not None:
        anchor = jnp.where(anchor < lower, lower, anchor)
    if upper is not None:
        anchor = jnp.where(anchor > upper, upper, anchor)
    shift = (anchor - mean) / deviation
    z_lower = -jnp.inf if lower is None else (lower - anchor) / deviation
    z_upper = jnp.inf if upper is None else (upper - anchor) / deviation

    def log_integrand(z: Array) -> Array:
        s = clear_of(anchor + deviation * z, lower, upper)
        return log_f(s).astype(dtype) - z * (shift + z / 2)

    start, stop = window(log_integrand, 1 / (1 + jnp.abs(shift)), z_lower, z_upper, rolled=rolled)
    start, stop = tied(start, stop, z_lower, z_upper)

    table = hermite_window(nodes) if lower is None and upper is None else clustered(nodes)
    z = start + (stop - start) * jnp.asarray(table.nodes, dtype)
    terms = log_integrand(z) + jnp.asarray(np.log(table.weights), dtype)
    return log_pdf(shift) + jnp.log(stop - start) + jax.nn.logsumexp(terms)


def _clearance(bound: Array) -> Array:
    """Return the least distance from a bound that rounding cannot undo."""
    eps = float(jnp.finfo(bound.dtype).eps)
    return stop_gradient(eps * (jnp.abs(bound) + eps))


def clear_of(x: Array, lower: Array | None, upper: Array | None) -> Array:
    """Return x clipped to lie strictly between the bounds, of which None is infinite.

    A node that rounds onto a bound would meet the pole of a barrier.
    """
    x = x if lower is None else jnp.maximum(x, lower + _clearance(lower))
    return x if upper is None else jnp.minimum(x, upper - _clearance(upper))


def tied(start: Array, stop: Array, lower: ArrayLike, upper: ArrayLike) -> tuple[Array, Array]:
    """Return the window with each end that lies on a bound replaced by that bound.

    The end then moves with the bound under differentiation.
    """
    start = jnp.where(jnp.abs(start - lower) < 1e-3 * (stop - start), lower, start)
    return start, jnp.where(jnp.abs(stop - upper) < 1e-3 * (stop - start), upper, stop)


def log_convolution(
    log_f: Callable[[Array], Array],
    bounds: Sequence[ArrayLike | None],
    mean: Array,
    variance: Array,
    nodes: int = NODES,
    rolled: bool = False,
) -> Array:
    """Return log ∫ N(s; mean, variance) f(s) ds, elementwise in `mean` and `variance`.

    `bounds` increase from the start to the end of the range (None for infinity), and f is smooth
    between neighbours. Each panel is searched for the window that holds its mass, so f may be far
    narrower than the Gaussian, or pull it far off its mean. The whole line takes Gauss–Hermite
    nodes. A panel with an end takes Gauss–Legendre nodes, clustered at the ends. `rolled` is as for
    `window`.
    """
    mean, deviation = jnp.broadcast_arrays(mean, jnp.sqrt(variance))
    ends = [None if bound is None else jnp.asarray(bound, mean.dtype) for bound in bounds]

    def at(mean: Array, deviation: Array) -> Array:
        panels = [
            _log_panel(log_f, a, b, nodes, rolled, mean, deviation) for a, b in pairwise(ends)
        ]
        return panels[0] if len(panels) == 1 else jax.nn.logsumexp(jnp.stack(panels))

    return jax.vmap(at)(mean.ravel(), deviation.ravel()).reshape(mean.shape)
