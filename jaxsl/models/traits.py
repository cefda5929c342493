"""The traits of a model, from which the package chooses its methods.

A built-in class declares its traits. What a user's class leaves unsaid is read off its log weight
or its log ζ, once, in float64 on the host. If `jit` or `vmap` hides the class's numbers, nothing
can be read, and the class is taken at its word.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsl.backend.compiling import compiled, concrete, is_traced
from jaxsl.backend.hardware import float64_on_host
from jaxsl.backend.padding import pad_rows, padded_rows
from jaxsl.models.component import defines, log_weights, vouches_for
from jaxsl.models.likelihood import (
    Channel,
    Factor,
    Interval,
    Outcomes,
    allows,
    holes,
    hull,
    nearest_allowed,
    only_walls,
)
from jaxsl.models.parameters import Values, cast, computed_once, finite_or_none
from jaxsl.models.prior import (
    PROBES,
    Prior,
    atoms_of,
    bounds,
    has_atoms,
    integrate_prior,
    is_described,
    mean_square,
    prior_unit,
)

# A log ζ is searched for the ends of its support out to this distance.
_FARTHEST = 1e3
# A prior's integrals are tried under these tilts (A, B), in the prior's own unit.
TILTS = np.array([[1.0, 0.0], [1.0, 1.5], [1.0, -1.5], [30.0, 20.0], [30.0, -5.0]]).T
# A user's log ζ counts as the integral of their log weight if the two agree this well.
_MISMATCH = 1e-2
# The kind of a channel's targets is read off draws at these fields.
_FIELDS = np.linspace(-6, 6, 4096)
# Draws with at most this many different values are classes.
_MOST_CLASSES = 24
# Moments that a channel does not give are estimated from about this many draws in all.
_MOST_DRAWS = 10_000_000

Value = TypeVar("Value")


class PriorTraits(NamedTuple):
    """What the choice of a method needs to know of a prior.

    Attributes:
        has_density: `log_weight` is the whole measure of a weight.
        limits: the ends of that density's support. They are Python floats unless they are traced.
        tail_power: the p of a density that falls as |w|^−p, which is ∞ for a light tail. The mass
            is finite if p > 1.
        log_concave: the prior is known to be a log-concave density.
        isotropic: within its limits, the prior is the uniform sphere or a Gaussian with one scale.
    """

    has_density: bool
    limits: Interval
    tail_power: float
    log_concave: bool
    isotropic: bool

    @property
    def bounded(self) -> bool:
        """Whether the density's support has an end."""
        return any(finite_or_none(end) is not None for end in self.limits)

    @property
    def rotation_invariant(self) -> bool:
        """Whether a rotation of the weights leaves the prior as it is."""
        return self.isotropic and not self.bounded

    @property
    def has_variance(self) -> bool:
        """Whether the tails leave ⟨w²⟩ finite."""
        return self.tail_power > 3.001


class FactorTraits(NamedTuple):
    """What the choice of a method needs to know of a likelihood.

    The first six are the members of `Factor` of the same names, completed by probing.

    Attributes:
        bends_at_zero: a channel bends sharply at z = 0, and does not list that in its breaks.
        bends_at_target: it does so at z = y.
    """

    piecewise_constant: bool
    log_concave: bool
    mirror_symmetric: bool
    closed_form: bool
    needs_quadrature: bool
    vouched: bool
    bends_at_zero: bool = False
    bends_at_target: bool = False


def read_off(probe: Callable[..., Value], otherwise: Value, *parts: object) -> Value:
    """Return what a probe reads off parts of a model, or `otherwise` if they are traced."""
    return otherwise if is_traced(parts) else probe(*parts)


def _declared_traits(prior: Prior) -> PriorTraits:
    """Return the traits of a prior that is taken at its word."""
    density = defines(type(prior), "log_weight") and not (prior.discrete or has_atoms(prior))
    uniform = prior.on_sphere and prior.uniform_on_support and not prior.discrete
    isotropic = uniform or prior.gaussian_scale is not None
    return PriorTraits(density, bounds(prior), math.inf, prior.log_concave, isotropic)


@computed_once
def _probed_traits(prior: Prior) -> PriorTraits:
    """Return the declared traits of a prior, corrected by what its functions show."""
    density, _, tail_power, concave, isotropic = _declared_traits(prior)
    # A closed form that the class does not vouch for may be that of another measure.
    doubted = not is_described(prior)
    limits = _limits(prior, doubted)
    if not (prior.on_sphere or prior.discrete):
        tail_power = _tail_power(prior, limits)
        if density and doubted:
            density = bool(_mismatch(cast(prior, jnp.float64)) < _MISMATCH)
        if density and not concave:
            concave = _is_concave(prior, *limits, 4 * usual_square(prior) ** 0.5)
    return PriorTraits(density, limits, tail_power, concave, isotropic)


def prior_traits(prior: Prior) -> PriorTraits:
    """Return the traits of a prior."""
    return read_off(_probed_traits, _declared_traits(prior), prior)


def factor_traits(factor: Factor) -> FactorTraits:
    """Return the traits of a factor."""
    concave = (factor.log_concave or only_walls(factor)) and not holes(factor)
    if not (concave or factor.piecewise_constant or factor.per_row or holes(factor)):
        concave = read_off(_is_concave_factor, False, factor)
    return FactorTraits(
        factor.piecewise_constant,
        concave,
        factor.mirror_symmetric,
        factor.closed_form,
        factor.needs_quadrature,
        factor.vouched,
    )


def channel_traits(channel: Channel, targets: Values) -> FactorTraits:
    """Return the traits of a channel at these targets.

    If it lists no breaks and its numbers cannot be read, it is taken to bend at z = 0.
    """
    kind, (channel, targets) = type(channel), concrete((channel, targets))
    closed_form, vouched = defines(kind, "log_partition"), vouches_for(kind, "log_weight")
    traits = FactorTraits(
        channel.only_walls,
        channel.log_concave,
        channel.mirror_symmetric,
        closed_form,
        channel.needs_quadrature or not closed_form,
        vouched,
    )
    if vouched or defines(kind, "support") or channel.target_shape:
        return traits
    even, at_zero, at_target = read_off(_shape_of, (False, True, False), channel, targets)
    unlisted = not (closed_form or defines(kind, "breaks"))
    return traits._replace(
        mirror_symmetric=channel.mirror_symmetric or even,
        bends_at_zero=unlisted and at_zero,
        bends_at_target=unlisted and at_target,
    )


class Hull(NamedTuple):
    """The least interval that holds a prior's support, and whether the support fills it."""

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    filled: Bool[Array, ""]


def hull_of(prior: Prior) -> Hull:
    """Return the hull of a prior with a density, as a pure function. It needs float64."""
    if is_described(prior):
        lower, upper = (jnp.asarray(end, jnp.float64) for end in bounds(prior))
        values = atoms_of(prior, jnp.float64).values if has_atoms(prior) else lower
        return Hull(lower, upper, jnp.all((values >= lower) & (values <= upper)))

    def distance(x: Array, precision: float = 1e12) -> Array:
        """Return the distance d from x to the support: log ζ(A, Ax)/A tends to (x² − d²)/2."""
        square = x**2 - 2 * prior.log_partition(jnp.float64(precision), precision * x) / precision
        return jnp.sqrt(jnp.maximum(square, 1e-30))

    sides = jnp.array([-1.0, 1.0])
    far = distance(_FARTHEST * sides)
    lower, upper = sides * jnp.where(far < 0.1 * _FARTHEST, jnp.inf, _FARTHEST - far)
    inner = jnp.clip(jnp.asarray(PROBES), lower, upper)
    return Hull(lower, upper, jnp.all(distance(inner) < 1e-3 * (1 + jnp.abs(inner))))


def _limits(prior: Prior, doubted: bool) -> Interval:
    """Return the ends that a prior declares, or else those that a `doubted` log ζ shows."""
    lower, upper = map(float, bounds(prior))
    if doubted and math.isinf(lower) and math.isinf(upper):
        low, high, _ = (round(float(x), 6) for x in compiled(hull_of)(cast(prior, jnp.float64)))
        if low < high:
            return low, high
    return lower, upper


@compiled
def _mismatch(prior: Prior) -> Array:
    """Return how far a prior's log ζ is from the integral of its log weight, up to a constant."""
    unit = prior_unit(prior, jnp.float64)
    tilts = TILTS[0] / unit**2, TILTS[1] / unit
    return jnp.ptp(integrate_prior(prior, *tilts) - prior.log_partition(*tilts))


@compiled
def _squares(prior: Prior) -> Array:
    """Return ⟨w²⟩ under Gaussian tilts that grow ever weaker."""
    precisions = jnp.logspace(-4, -28, 13)
    mean, variance = prior.moments(precisions, 0 * precisions)
    return mean**2 + variance


def _tail_power(prior: Prior, limits: Interval) -> float:
    """Return the p of a density that falls as |w|^−p: 2 for Cauchy's, and ∞ for a light tail."""
    if vouches_for(type(prior), "log_partition"):
        return math.inf
    if defines(type(prior), "log_partition"):
        # As A falls to 0, ⟨w²⟩ grows as A^((p − 3)/2), unless it levels off.
        squares = np.asarray(_squares(cast(prior, jnp.float64)))
        growth = np.fmin.reduce(np.diff(np.log10(squares)))
        return math.inf if growth < 0.04 else float(3 - growth)
    far = 1e8 * float(compiled(prior_unit)(cast(prior, jnp.float64), jnp.float64))
    sides = [np.sign(end) for end in limits if math.isinf(end)]
    with np.errstate(invalid="ignore"):
        falls = [-np.diff(log_weights(prior, side * far * np.array([1, np.e]))) for side in sides]
    return float(np.fmin.reduce([math.inf, *np.ravel(falls)]))


def _is_concave(part: Prior | Factor, lower: float, upper: float, size: float) -> bool:
    """Return whether no chord lies above the log weight, on a grid of this `size`."""
    x = size * PROBES + np.clip(0, lower, upper)
    values = log_weights(part, np.clip(x, lower, upper))
    inside = (lower < x) & (x < upper) & np.isfinite(values)
    x, values = x[inside], values[inside]
    share = np.diff(x)[:-1] / (x[2:] - x[:-2])
    chords = values[:-2] + share * (values[2:] - values[:-2])
    return len(x) > 2 and bool(np.all(chords - values[1:-1] <= 1e-10 * (1 + np.abs(chords))))


@computed_once
def _is_concave_factor(factor: Factor) -> bool:
    """Probe a factor near the usual stabilities, and far out, where a target's units may lie."""
    lower, upper = map(float, hull(factor))
    return all(
        _is_concave(factor, lower, upper, size)
        for size in (4.0, 4e3, 4e6)[: 3 if factor.per_row else 1]
    )


def is_concave_at_any_scale(factor: Factor) -> bool:
    """Return whether probing shows that the factor of one row is log-concave."""
    return read_off(_is_concave_factor, False, factor)


@computed_once
def usual_square(prior: Prior) -> float:
    """Return `mean_square` of a prior as a Python float."""
    if prior.on_sphere or prior.fixed_square:
        return 1.0
    return float(compiled(mean_square)(cast(prior, jnp.float64), jnp.float64))


@computed_once
def is_likelihood(factor: Factor) -> bool:
    """Return whether ψ(s) and ψ(−s) are the probabilities of the two labels, at any s ≠ 0."""
    if factor.per_row:
        return False
    s = 4 * np.r_[PROBES[PROBES > 0], -PROBES[PROBES > 0]]
    weights = np.exp(log_weights(factor, nearest_allowed(factor, s, np)))
    return np.allclose(np.where(allows(factor, s), weights, 0).reshape(2, -1).sum(axis=0), 1)


@compiled
def _log_weights(channel: Channel, z: np.ndarray, targets: np.ndarray) -> Array:
    return jax.vmap(cast(channel, jnp.float64).log_weight)(jnp.asarray(z), jnp.asarray(targets))


def _bends(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Return whether log ψ has a kink at a point, or is far from a parabola around it.

    Each argument has a row for each target, with log ψ at five even steps about the point.
    """
    second, fourth = np.abs(np.diff(fine, 2)[:, 1]), np.abs(np.diff(fine, 4)[:, 0])
    kinks = fourth > second / 2 + 1e-12 * (1 + np.abs(fine[:, 2]))
    return bool(np.mean(kinks | (np.abs(np.diff(coarse, 3)).max(axis=1) > 0.1)) >= 0.5)


def _shape_of(channel: Channel, targets: Values) -> tuple[bool, bool, bool]:
    """Return whether a channel is even in z, whether it bends at z = 0, and whether at z = y."""
    y = np.asarray(targets, float)[np.linspace(0, len(targets) - 1, 16).astype(int)]
    fine, coarse = np.arange(-2, 3) * np.array([[1e-4], [0.25]])
    sizes, column = np.logspace(-2, 2, 5), y[:, None]
    places = sizes, -sizes, fine, coarse, column * (1 + fine), column + coarse
    z = np.hstack([np.broadcast_to(x, (len(y), 5)) for x in places])
    with float64_on_host(), jax.core.eval_context():
        right, left, *near = np.split(np.asarray(_log_weights(channel, z, y)), len(places), axis=1)
    even = np.allclose(right, left, 1e-9, 0, equal_nan=True)
    with np.errstate(invalid="ignore", over="ignore"):
        peaks_at_target = bool(np.mean(near[2].argmax(axis=1) == 2) >= 0.5)
        return even, _bends(*near[:2]), peaks_at_target and _bends(*near[2:])


@compiled
def _draws(channel: Channel, fields: np.ndarray) -> Array:
    return cast(channel, jnp.float64).draw(jax.random.key(0), jnp.asarray(fields))


@computed_once
def _outcomes_of_draws(channel: Channel) -> Outcomes:
    drawn = np.asarray(_draws(channel, _FIELDS), np.float64)
    if drawn.shape != _FIELDS.shape or not np.isfinite(drawn).all():
        raise ValueError(f"draw of {channel!r} must give one finite number for each field.")
    if len(values := np.unique(drawn)) <= _MOST_CLASSES:
        return Outcomes("classes", tuple(values.tolist()))
    if (values == np.abs(np.round(values))).all():
        return Outcomes("counts")
    return Outcomes("positive" if values[0] > 0 else "real")


def outcomes_of(channel: Channel) -> Outcomes:
    """Return the kind of number that a channel's targets can be. The channel must have `draw`."""
    outcomes = channel.outcomes or read_off(_outcomes_of_draws, None, concrete(channel))
    if outcomes is None:
        raise TypeError(f"Under jit or vmap, {type(channel).__name__} has to declare its outcomes.")
    return outcomes


def simulated(channel: Channel, z: np.ndarray, repeats: int) -> np.ndarray:
    """Return `repeats` simulated targets for each field, along a new last axis.

    The key is fixed, so they are the same at every call.
    """
    fields = np.repeat(z.ravel(), repeats)
    with float64_on_host():
        drawn = np.asarray(_draws(channel, pad_rows(fields, padded_rows(fields.size))), float)
    return drawn[: fields.size].reshape(*z.shape, repeats)


def expected_targets(channel: Channel, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of the target at each field."""
    if defines(type(channel), "moments"):
        return jax.device_get(channel).moments(z)
    drawn = simulated(channel, z, max(16, min(_MOST_DRAWS // z.size, 1024)))
    return drawn.mean(axis=-1), drawn.var(axis=-1, ddof=1)
