"""What the localization loop needs from a message-passing algorithm."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.models.inferred import atoms_of
from jaxsl.models.model import Model
from jaxsl.models.parameters import parameter
from jaxsl.models.prior import Prior

# Variances are held above this. Its root is the rounding error of a float32 stability.
LEAST_VARIANCE = 1e-12
# With discrete weights, at least this many count as undecided. A variance that falls to 0 would
# turn one broken constraint into an unbounded force.
# Fitted: `python -m benchmarks.constants binary-schedule`.
_LEAST_UNDECIDED = 0.2
# Once discrete weights have nearly frozen, moves are measured against this variance.
# Fitted: `python -m benchmarks.constants binary-schedule`.
_FROZEN_VARIANCE = 0.05
# The patterns may give a weight this much more precision than the tilt does. Past it they have
# squeezed the measure onto a point, as they do when no solution exists.
COLLAPSE_RATIO = 1e6
# The size of a first mean that breaks a mirror symmetry, in units of the prior's.
_NUDGE = 0.1


class Tilt(NamedTuple):
    """The weight exp(y·w − t‖w‖²/2)."""

    field: Float[Array, " n"]
    time: Float[Array, ""]


class Belief(NamedTuple):
    """One chain's estimate of the tilted measure."""

    mean: Float[Array, " n"]
    variance: Array  # (), or (n,) with per-site variances
    precision: Array  # A, what the patterns add to each weight's precision; shaped as `variance`
    field: Float[Array, " n"]  # B, what the patterns add to each weight's field
    messages: Any  # whatever else the algorithm carries between iterations
    change: Float[Array, ""]  # the last iteration's mean square move of `mean`, over the variance
    held: Bool[Array, ""]  # the last iteration had to hold a precision inside its range
    unit: Float[Array, ""]  # of variance: a discrete prior's grain, or else the prior's ⟨w²⟩
    room: Float[Array, ""]  # that unit, or less if the factor itself pins the weights down


class Drift(eqx.Module):
    """An iteration whose fixed point estimates the mean of the tilted measure."""

    needs_independence: ClassVar[bool] = False  # of the patterns' entries

    @staticmethod
    def memory(m: int, n: int) -> int:
        """The bytes that it needs beyond the patterns."""
        return 0

    @abc.abstractmethod
    def start(self, model: Model) -> Belief:
        """The belief of one chain that has seen no pattern."""

    @abc.abstractmethod
    def step(self, model: Model, belief: Belief, tilt: Tilt, damping: Array) -> Belief:
        """One iteration for one chain. `damping` is the weight of the old messages."""

    @abc.abstractmethod
    def pattern_terms(self, model: Model, belief: Belief) -> tuple[Array, Array]:
        """At a fixed point, the patterns' part of log Z: a term for each, and one for all."""

    def between(self, start: Array, stop: Array) -> Self:
        """The drift to use in the stage between these times, in the schedule's units."""
        return self

    def by_mode(self, model: Model) -> bool:
        """Whether each variance is that of a mode of the patterns, and so says how stiff it is."""
        return False

    def feedback(self, model: Model, belief: Belief, tilt: Tilt) -> Array | None:
        """ρ, if it is known: the share of a move, in mean square, that an iteration passes on."""
        return None


def site_moments(prior: Prior, belief: Belief, tilt: Tilt) -> tuple[Array, Array]:
    """Each weight's mean and variance, under the patterns' messages and the tilt."""
    precision, field = belief.precision + tilt.time, belief.field + tilt.field
    return prior.moments(prior.total_precision(precision, field), field)


def denoise(prior: Prior, belief: Belief, tilt: Tilt) -> Belief:
    """Update the mean and the variance from the prior alone. This costs no matrix product."""
    mean, variance = site_moments(prior, belief, tilt)
    if belief.variance.ndim == 0:
        variance = jnp.mean(variance)
    mean = mean.astype(belief.field.dtype)
    least = belief.unit * (_LEAST_UNDECIDED / mean.size if prior.discrete else LEAST_VARIANCE)
    variance = jnp.maximum(variance.astype(mean.dtype), least)
    # A move at the level of rounding counts as none, however small the variance is.
    scale = jnp.mean(variance) + belief.unit * (1e3 * float(jnp.finfo(mean.dtype).eps)) ** 2
    if prior.discrete:
        scale += belief.unit * _FROZEN_VARIANCE
    # The variance counts too: beyond capacity the mean settles while the variance still falls.
    shrinking = jnp.mean(variance - belief.variance) / (scale + jnp.mean(belief.variance))
    change = jnp.mean((mean - belief.mean) ** 2) / scale + shrinking**2
    return belief._replace(mean=mean, variance=variance, change=change)


def blank_belief(model: Model, norms: Array, n: int, variance: Array, messages: Any) -> Belief:
    """Zero mean, with no field from the patterns, whose rows have these squared lengths."""
    prior, finest, zeros = model.prior, model.factor.finest, jnp.zeros(n, variance.dtype)
    change, held = jnp.full((), jnp.inf, variance.dtype), jnp.array(False)
    unit = atoms_of(prior, variance.dtype).grain if prior.discrete else jnp.mean(variance)
    room = unit if finest is None else jnp.minimum(unit, finest**2 / jnp.max(norms))
    room = jax.lax.stop_gradient(room)
    return Belief(zeros, variance, 0 * variance, zeros, messages, change, held, unit, room)


def first_belief(model: Model, drift: Drift) -> Belief:
    """Between two mirror states a mean of 0 stays 0, so there it starts a little to one side."""
    belief = drift.start(model)
    if not model.factor.mirror_symmetric:
        return belief
    noise = jax.random.normal(jax.random.key(0), belief.mean.shape, belief.mean.dtype)
    return belief._replace(mean=_NUDGE * jnp.sqrt(belief.unit) * noise)


def collapsed(belief: Belief, time: Array) -> Bool[Array, ""]:
    """Whether the patterns have left one chain no room."""
    return jnp.mean(belief.precision) > COLLAPSE_RATIO * (1 / belief.room + time)


def condensed(belief: Belief) -> Bool[Array, ""]:
    """Whether no multiplier could bring one chain's weights out to the sphere."""
    return jnp.mean(belief.mean**2 + belief.variance) < 0.99


def diverged(belief: Belief) -> Bool[Array, "..."]:
    """Whether one chain, or each of a batch, has produced NaN."""
    return jnp.isnan(belief.change)


def damp(old: Array, new: Array, damping: Array) -> Array:
    """The mixture that gives the old value the weight `damping`."""
    return new + damping * (old - new)


def check_damping(damping: float) -> None:
    """Refuse a damping that would never let a new value in."""
    parameter("damping", damping, "in [0, 1)", lambda x: 0 <= x < 1)
