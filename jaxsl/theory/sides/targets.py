"""The rule for the sum or the integral over a teacher's targets."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.models.channel import Channel, Outcomes
from jaxsl.models.checks import check_factor
from jaxsl.models.declared import vouches_for
from jaxsl.models.factor import Factor, integrate
from jaxsl.models.instance import Teacher
from jaxsl.models.observed import Observed, Traits
from jaxsl.models.probed import outcomes_of, traits_of
from jaxsl.numerics import quadrature
from jaxsl.numerics.averages import Rule, graded_rule, node_count
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.numerics.convolution import NODES
from jaxsl.numerics.loop_derivatives import constant

# Nodes for real targets; and for counts, the terms that are summed and the nodes for the rest.
_NODES, _COUNTS, _TAIL_NODES = 36, 24, 20
# A target is left out if y² times its density is this many e-folds under the peak.
_DEPTH = 22.0
# Heavy tails are cut at this many times their width, to the power of the resolution. An average
# that diverges then fails the check of the quadrature.
_FARTHEST = 1e8
# So many draws check a channel of the user's own, to this gap in the moments of a tanh of y.
_DRAWS, _MOST_MISFIT = 2**16, 0.01
_EXAMPLES = {"real": (-1.5, 0.25, 2.5), "positive": (0.25, 2.5), "counts": (0.0, 1.0, 30.0)}
_FIELDS = np.linspace(-2, 2, 1024)


class Source(NamedTuple):
    """A teacher's channel, and the variance of the field that it is given."""

    channel: Channel
    variance: Array


class Targets(eqx.Module):
    """Σ weights·f(nodes) is ∫ f(y) dy, for an f that falls off as the teacher's targets do.

    Attributes:
        student: the traits of its channel, and likewise `teacher`.
    """

    nodes: Float[Array, " k"]
    weights: Float[Array, " k"]
    outcomes: Outcomes = eqx.field(static=True)
    student: Traits = eqx.field(static=True)
    teacher: Traits = eqx.field(static=True)

    @property
    def even(self) -> tuple[bool, bool]:
        return self.student.even, self.teacher.even


def targets_of(channel: Channel, teacher: Teacher | None) -> Targets:
    """Return the targets with no nodes yet, or refuse a teacher that the student cannot follow."""
    if teacher is None or teacher.channel is None:
        raise ValueError(
            f"The theory of {channel!r} needs a teacher that gives targets, such as "
            f"Teacher(channel={channel!r})."
        )
    if channel.target_shape:
        raise ValueError(f"The theory takes one number for a target, and {channel!r} takes pairs.")
    outcomes = outcomes_of(teacher.channel)
    examples = np.array(outcomes.values or _EXAMPLES[outcomes.kind])
    try:
        channel.check_targets(examples)
    except ValueError as error:
        why = str(error).partition(", but ")[2]
        raise ValueError(f"{channel!r} cannot learn from {teacher.channel!r}: {why}") from None
    both = [Observed(one, examples, traits_of(one, examples)) for one in (channel, teacher.channel)]
    for factor in both:
        if not is_traced(factor):
            check_factor(factor)
    return Targets(jnp.zeros(0), jnp.zeros(0), outcomes, both[0].traits, both[1].traits)


def log_z(factor: Factor, omega: Array, variance: Array, resolution: float) -> Array:
    """log Z(ω, V), with a quadrature of this resolution if it has no closed form."""
    if factor.closed_form:
        return factor.log_partition(omega, variance)
    return integrate(factor, omega, variance, node_count(NODES, resolution), rolled=True)


def log_marginals(teacher: Source, traits: Traits, y: Array, resolution: float) -> Array:
    """The log probability of each target, whatever the student."""
    given = jnp.zeros(()), teacher.variance, resolution
    return jax.vmap(lambda one: log_z(Observed(teacher.channel, one, traits), *given))(y)


def _span(places: Array, log_values: Array) -> tuple[Array, Array]:
    """The places just outside those where a function matters."""
    log_values = jnp.where(jnp.isfinite(log_values), log_values, -jnp.inf)
    high, step = log_values > log_values.max() - _DEPTH, places[1] - places[0]
    ends = jnp.where(high, places, jnp.inf).min(), jnp.where(high, places, -jnp.inf).max()
    return ends[0] - step, ends[1] + step


def _counts(teacher: Source, traits: Traits, resolution: float) -> Rule:
    """Past the first terms the sum is an integral, with the correction of Euler and Maclaurin."""
    first = round(_COUNTS * resolution)
    logs = jnp.linspace(np.log(first), 25, 100)
    masses = jnp.append(log_marginals(teacher, traits, jnp.exp(logs), resolution) + 3 * logs, 0)
    lower, upper = np.log(first - 0.5), _span(jnp.append(logs, logs[0]), masses)[1]
    x, w = quadrature.gauss_legendre(round(_TAIL_NODES * resolution))
    tail = jnp.exp(lower + (upper - lower) * x)
    weights = np.r_[np.ones(first - 1), 1 - 1 / 24, 1 / 24]
    nodes = jnp.append(jnp.arange(first + 1.0), tail)
    return Rule(nodes, jnp.append(weights, (upper - lower) * w * tail))


def _reals(
    teacher: Source, traits: Traits, student: Channel, positive: bool, resolution: float
) -> Rule:
    """The nodes are even in u, with y, or its log, at centre + width·sinh(sinh u)."""
    channel = teacher.channel
    drawn = channel.draw(jax.random.key(0), jnp.sqrt(teacher.variance) * _FIELDS)
    low, centre, high = jnp.quantile(jnp.log(drawn) if positive else drawn, np.r_[0.25, 0.5, 0.75])
    width = 2 * (high - low)

    def target(u: Array) -> Array:
        y = centre + width * jnp.sinh(jnp.sinh(u))
        return jnp.exp(y) if positive else y

    def mapped(u: Array) -> tuple[Array, Array]:
        return jax.jvp(target, (u,), (jnp.ones_like(u),))

    places = np.arcsinh(resolution * np.log(2 * _FARTHEST)) * jnp.linspace(-1, 1, 161)
    y, slopes = mapped(places)
    masses = log_marginals(teacher, traits, y, resolution)
    masses += jnp.log(slopes * jnp.cosh(jnp.sinh(places)) ** 2)
    (lower, upper), count = _span(places, masses), round(_NODES * resolution)
    bends = [] if positive else [*channel.target_layers(), *student.target_layers()]
    if bends:
        place, narrowest = bends[0][0], jnp.min(jnp.stack([size for _, size in bends]))
        layer = jnp.arcsinh(jnp.arcsinh((place - centre) / width)), narrowest / width
        u, weights = graded_rule(lower, upper, [layer], count * 3 // 4)
    else:
        u, weights = jnp.linspace(lower, upper, count), (upper - lower) / (count - 1)
    y, slopes = mapped(u)
    return Rule(y, weights * slopes)


def target_rule(
    teacher: Source, student: Channel, outcomes: Outcomes, traits: Traits, resolution: float
) -> Rule:
    """It has no derivatives."""
    teacher, student = constant((teacher, student))
    if outcomes.kind == "classes":
        return Rule(jnp.array(outcomes.values), jnp.ones(len(outcomes.values)))
    if outcomes.kind == "counts":
        return _counts(teacher, traits, resolution)
    return _reals(teacher, traits, student, outcomes.kind == "positive", resolution)


@compiled
def _misfit(teacher: Source, targets: Targets) -> Array:
    """The greatest gap between two bounded moments of the drawn targets and those of the rule."""
    fields = jax.scipy.special.ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS)
    drawn = teacher.channel.draw(jax.random.key(0), fields * jnp.sqrt(teacher.variance))
    logs = log_marginals(teacher, targets.teacher, targets.nodes, 1.0)
    shares = jax.nn.softmax(logs + jnp.log(targets.weights))
    centre = jnp.median(drawn)
    distances = jnp.abs(drawn - centre)
    width = 2 * jnp.mean(jnp.minimum(distances, 3 * jnp.quantile(distances, 0.9)))
    found, ruled = (jnp.tanh((y - centre) / (width + 1e-300)) for y in (drawn, targets.nodes))
    return jnp.max(jnp.abs(jnp.stack([jnp.mean(found**k) - shares @ ruled**k for k in (1, 2)])))


def check_draws(teacher: Source, targets: Targets) -> None:
    """Refuse a teacher whose `draw` and `log_weight` are not one law, but for a constant."""
    if vouches_for(type(teacher.channel), "log_weight") or is_traced(teacher, targets):
        return
    with jax.core.eval_context():
        if not _misfit(teacher, targets) < _MOST_MISFIT:
            raise ValueError(
                f"What {teacher.channel!r} draws does not follow its log_weight, which has to be "
                "the log of a probability or a density in y, with every term that depends on y."
            )
