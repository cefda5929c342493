"""What a user's class leaves unsaid, read off its log weight or its log ζ.

Each function takes a declaration where there is one, so a built-in is never probed.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxsl.backend.compiling import compiled, is_traced
from jaxsl.models.declared import Atoms, bounds, defines, has_atoms, is_described, listed_atoms
from jaxsl.models.factor import Factor, allows, holes, hull, nearest_allowed, only_walls
from jaxsl.models.integrals import integrate, prior_unit
from jaxsl.models.parameters import Parameter, cast, computed_once, finite_or_none, log_weights
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.scanning import sharpest_bends

if TYPE_CHECKING:
    from jaxsl.models.prior import Prior

# Functions are probed at these points, in units of their usual size.
_PROBES = np.sinh(np.linspace(-7, 7, 2048)) / 10
# A log ζ is searched for this many atoms, and for the ends of its support out to this distance.
_MOST_ATOMS, _FARTHEST = 32, 1e3
# This many bends are searched for. Up to so many atoms, each gap between two has its own.
_SEARCHED_BENDS, _MOST_LISTED = 4, 12
# The search for bends covers this many times the field that moves a weight by its usual size.
_REACH = 12.0
# The (A, B) at which a prior's integrals are tried, in its own unit.
TILTS = np.array([[1.0, 0.0], [1.0, 1.5], [1.0, -1.5], [30.0, 20.0], [30.0, -5.0]]).T
# A user's log ζ is the integral of their log weight if the two agree this well.
_MISMATCH = 1e-2


# Pure functions, which the samplers and the theory trace.


def atoms_of(prior: "Prior", dtype: DTypeLike) -> Atoms:
    """Those of a prior that is discrete, or `has_atoms`. NaN if log ζ has other values too.

    At a huge A, the mean is the atom nearest to B/A.
    """
    if has_atoms(prior):
        return listed_atoms(prior, dtype)
    x, huge = jnp.asarray(_PROBES, dtype), jnp.asarray(1e-2 / jnp.finfo(dtype).eps, dtype)
    mean, variance = prior.moments(huge, huge * x)
    mean = jax.lax.cummax(jnp.where(variance < 1e-12, mean, mean[0]).astype(dtype))
    new = jnp.append(True, jnp.diff(mean) > 1e-4)
    (first,) = jnp.nonzero(new, size=_MOST_ATOMS, fill_value=-1)
    found = Atoms(mean[first[jnp.minimum(jnp.arange(_MOST_ATOMS), new.sum() - 1)]], x[:_MOST_ATOMS])
    w, stiff = found.values, jax.lax.stop_gradient(30 / found.grain)
    masses = prior.log_partition(stiff, stiff * w).astype(dtype) - stiff * w**2 / 2
    found = Atoms(w, jnp.where(first >= 0, masses, -jnp.inf))
    one, fields = jnp.ones((), dtype), jnp.array([-2, 0, 1], dtype)
    gap = jax.nn.logsumexp(found.exponents(one, fields), 0) - prior.log_partition(one, fields)
    return found._replace(values=jnp.where(jnp.abs(gap).max() < 1e-2, w, jnp.nan))


class Hull(NamedTuple):
    """The least interval that holds the support, and whether the support is all of it."""

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    filled: Bool[Array, ""]


def hull_of(prior: "Prior") -> Hull:
    """That of a prior with a density. It needs float64."""
    if is_described(prior):
        lower, upper = (jnp.asarray(end, jnp.float64) for end in bounds(prior))
        values = atoms_of(prior, jnp.float64).values if has_atoms(prior) else lower
        return Hull(lower, upper, jnp.all((values >= lower) & (values <= upper)))

    def distance(x: Array, precision: float = 1e12) -> Array:
        """From x to the support: log ζ(A, Ax)/A tends to (x² − distance²)/2."""
        square = x**2 - 2 * prior.log_partition(jnp.float64(precision), precision * x) / precision
        return jnp.sqrt(jnp.maximum(square, 1e-30))

    sides = jnp.array([-1.0, 1.0])
    far = distance(_FARTHEST * sides)
    lower, upper = sides * jnp.where(far < 0.1 * _FARTHEST, jnp.inf, _FARTHEST - far)
    inner = jnp.clip(jnp.asarray(_PROBES), lower, upper)
    return Hull(lower, upper, jnp.all(distance(inner) < 1e-3 * (1 + jnp.abs(inner))))


def mean_square(prior: "Prior", dtype: DTypeLike) -> Float[Array, ""]:
    """The greatest ⟨w²⟩ under the prior alone, with heavy tails cut off. It sets the scale."""
    square = jnp.ones((), dtype)
    if prior.on_sphere or prior.fixed_square:
        return square
    # A user's closed form may divide by A. So A is slight beside the scale that was found before.
    for slight in (0.0,) if is_described(prior) else (1e-3,) * 4:
        mean, variance = prior.moments(slight / square, jnp.zeros(1, dtype))
        found = jnp.max(jax.lax.stop_gradient(mean**2 + variance)).astype(dtype)
        square = jnp.where((found > 0) & (found < jnp.inf), jnp.maximum(found, 1e-30), square)
    return square


def _takeovers(values: Array, log_masses: Array, precision: Array) -> tuple[Layer, ...]:
    """Return for each gap between two atoms the field at which the likeliest atom crosses it.

    An atom may never be the likeliest, as 0 is not between ±1 when A < 0. Its neighbours then take
    over from each other.
    """
    layers = []
    for k in range(1, len(values)):
        gaps, sums = values[None, k:] - values[:k, None], values[None, k:] + values[:k, None]
        ties = precision * sums / 2 - (log_masses[None, k:] - log_masses[:k, None]) / gaps
        below = jnp.argmax(ties.min(axis=1))
        layers.append((ties[below].min(), 2 / gaps[below, jnp.argmin(ties[below])]))
    return tuple(layers)


def find_layers(prior: "Prior", precision: Array) -> tuple[Layer, ...]:
    """The fields near which log ζ bends, in increasing order, with the widths of the bends."""
    if prior.discrete and has_atoms(prior):
        values, log_masses = atoms_of(prior, precision.dtype)
        if 1 < len(values) <= _MOST_LISTED:
            return _takeovers(values, log_masses, precision)
    size = jnp.sqrt(mean_square(prior, precision.dtype))
    unit = jnp.sqrt(jnp.abs(precision) + size**-2)
    reach, mirrored = _REACH * (unit + jnp.abs(precision) * size), prior.mirror_symmetric
    places, variances = sharpest_bends(
        lambda field: prior.moments(precision, field)[0],
        unit,
        0 * reach if mirrored else -reach,
        reach,
        _SEARCHED_BENDS // (1 + mirrored),
    )
    widths = jnp.fmin(jax.lax.rsqrt(jnp.abs(variances)), 2 * unit)
    if mirrored:
        places = jnp.sort(jnp.abs(places))
        places, widths = jnp.append(-places[::-1], places), jnp.append(widths[::-1], widths)
    return tuple(zip(places, widths, strict=True))


# Plain answers, for choosing a method. A traced class is taken at its word.


@computed_once
def usual_square(prior: "Prior") -> float:
    """`mean_square`, as a number."""
    if prior.on_sphere or prior.fixed_square:
        return 1.0
    return float(compiled(mean_square)(cast(prior, jnp.float64), jnp.float64))


@compiled
def _share_at_zero(prior: "Prior") -> Array:
    (values, log_masses), zero = atoms_of(prior, jnp.float64), jnp.zeros(1)
    return jnp.sum(jnp.exp(log_masses - prior.log_partition(zero, zero)), where=values == 0)


@computed_once
def share_at_zero(prior: "Prior") -> float:
    """Of the weights of a prior with atoms."""
    return float(_share_at_zero(cast(prior, jnp.float64)))


@compiled
def _mismatch(prior: "Prior") -> Array:
    unit = prior_unit(prior, jnp.float64)
    tilts = TILTS[0] / unit**2, TILTS[1] / unit
    return jnp.ptp(integrate(prior, *tilts) - prior.log_partition(*tilts))


@computed_once
def has_density(prior: "Prior") -> bool:
    """Whether `log_weight` is the whole measure of a weight."""
    if prior.discrete or has_atoms(prior) or not defines(type(prior), "log_weight"):
        return False
    if prior.on_sphere or is_described(prior) or is_traced(prior):
        return True
    return bool(_mismatch(cast(prior, jnp.float64)) < _MISMATCH)


@computed_once
def limits(prior: "Prior") -> tuple[Parameter, Parameter]:
    """The ends of a density's support. They are Python's floats unless they are traced."""
    lower, upper = (end if is_traced(end) else float(end) for end in bounds(prior))
    declared = any(finite_or_none(end) is not None for end in (lower, upper))
    if declared or is_described(prior) or is_traced(prior):
        return lower, upper
    low, high, _ = (round(float(x), 6) for x in compiled(hull_of)(cast(prior, jnp.float64)))
    return (low, high) if low < high else (lower, upper)


def is_bounded(prior: "Prior") -> bool:
    """Whether a density has an end."""
    return any(finite_or_none(end) is not None for end in limits(prior))


def is_rotation_invariant(prior: "Prior") -> bool:
    """Whether it is the uniform sphere, or a Gaussian with one scale."""
    uniform = prior.on_sphere and prior.uniform_on_support and not prior.discrete
    gaussian = prior.gaussian_scale is not None and not prior.weight_count
    return (uniform or gaussian) and not is_bounded(prior)


@compiled
def _squares(prior: "Prior") -> Array:
    precisions = jnp.logspace(-4, -28, 13)
    mean, variance = prior.moments(precisions, 0 * precisions)
    return mean**2 + variance


@computed_once
def tail_power(prior: "Prior") -> float:
    """The p of a density that falls as |w|^−p: 2 for Cauchy's, and ∞ for a light tail.

    It has a finite mass if p > 1, and a finite variance if p > 3.
    """
    closed_form = defines(type(prior), "log_partition")
    if prior.on_sphere or prior.discrete or is_traced(prior):
        return math.inf
    if closed_form and is_described(prior):
        return math.inf
    if closed_form:  # as A falls to 0, ⟨w²⟩ grows as A^((p − 3)/2), unless it levels off
        squares = np.asarray(_squares(cast(prior, jnp.float64)))
        growth = np.fmin.reduce(np.diff(np.log10(squares)))
        return math.inf if growth < 0.04 else float(3 - growth)
    far = 1e8 * float(compiled(prior_unit)(cast(prior, jnp.float64), jnp.float64))
    sides = [np.sign(end) for end in limits(prior) if math.isinf(end)]
    with np.errstate(invalid="ignore"):
        falls = [-np.diff(log_weights(prior, side * far * np.array([1, np.e]))) for side in sides]
    return float(np.fmin.reduce([math.inf, *np.ravel(falls)]))


def has_variance(prior: "Prior") -> bool:
    """Whether its tails leave ⟨w²⟩ finite."""
    return tail_power(prior) > 3.001


def _is_concave(part: "Prior | Factor", lower: float, upper: float, size: float) -> bool:
    x = size * _PROBES + np.clip(0, lower, upper)
    values = log_weights(part, np.clip(x, lower, upper))
    inside = (lower < x) & (x < upper) & np.isfinite(values)
    x, values = x[inside], values[inside]
    share = np.diff(x)[:-1] / (x[2:] - x[:-2])
    chords = values[:-2] + share * (values[2:] - values[:-2])
    return len(x) > 2 and bool(np.all(chords - values[1:-1] <= 1e-10 * (1 + np.abs(chords))))


@computed_once
def is_log_concave(factor: Factor) -> bool:
    """Whether log ψ is known to be concave."""
    if holes(factor):
        return False
    if factor.log_concave or only_walls(factor):
        return True
    if factor.piecewise_constant or factor.per_row or is_traced(factor):
        return False
    lower, upper = map(float, hull(factor))
    return _is_concave(factor, lower, upper, 4.0)


@computed_once
def has_concave_density(prior: "Prior") -> bool:
    """Whether a density off the sphere is known to be log-concave."""
    if prior.log_concave or is_traced(prior):
        return prior.log_concave
    return _is_concave(prior, *limits(prior), 4 * usual_square(prior) ** 0.5)


@computed_once
def is_likelihood(factor: Factor) -> bool:
    """Whether ψ(s) and ψ(−s) are the probabilities of the two labels, at any s ≠ 0."""
    if factor.per_row:
        return False
    s = 4 * np.r_[_PROBES[_PROBES > 0], -_PROBES[_PROBES > 0]]
    weights = np.exp(log_weights(factor, nearest_allowed(factor, s, np)))
    return np.allclose(np.where(allows(factor, s), weights, 0).reshape(2, -1).sum(axis=0), 1)
