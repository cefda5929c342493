"""The rule for the sum or the integral over a teacher's targets.

The patterns' side of the free entropy, for random labels, a teacher's labels, or its targets.

    G_E = E[2Φ(u) log Z(ω, V)],      ω = √q x,      u = mω/(q√D),      D = ⟨λ⟩ + σ² − m²/q

Random labels have m = 0. With a channel, the weight 2Φ(u) becomes the teacher's Z₀(y, mω/q, D), and
log Z that of the target y, over which the average then sums too. This is eq. 6 of Lage-Castellanos
et al., arXiv 1209.5941, with the factor left general.

The free entropy is stationary where q̂ = α E g², A = −α E ∂g/∂ω and m̂ = α E g g₀. Here
g = ∂ log Z/∂ω, and g₀ is the same derivative of the teacher's weight, in its mean field mω/q.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.backend.compiling import compiled, is_traced
from jaxsl.models.channel import Channel, Outcomes
from jaxsl.models.checks import check_factor
from jaxsl.models.declared import vouches_for
from jaxsl.models.factor import (
    Factor,
    edges,
    integrate,
    is_hard,
    kinks_of_distance,
    nearest_allowed,
)
from jaxsl.models.instance import Teacher
from jaxsl.models.observed import Observed, Traits
from jaxsl.models.probed import outcomes_of, traits_of
from jaxsl.numerics import quadrature
from jaxsl.numerics.averages import (
    PANEL_NODES,
    REACH,
    Layer,
    Rule,
    gaussian_rule,
    graded_rule,
    node_count,
    windowed_rule,
)
from jaxsl.numerics.derivatives import constant, value_and_slopes
from jaxsl.numerics.quadrature import NODES
from jaxsl.numerics.tails import log_cdf, log_pdf
from jaxsl.theory.weights_side import Conjugates, Overlaps, Site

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


Value = TypeVar("Value")
# The nodes in each panel, for each target of a channel.
_TARGET_PANEL_NODES = 36
# No field gets further than this, in units of the weights, whatever its target.
_FARTHEST_FIELD = 12.0
# Under a symmetry m/√q is 0/0, so this fraction of Q is added to q. It is near the rounding error.
_LEAST_OVERLAP = 1e-14
# Where the variance D of the teacher's field, given the student's, is within rounding of 0, it is
# taken to be the second of these. That is the variance which a copy of the teacher is given.
_ROUNDING, _LEAST_DOUBT = 1e-15, 1e-20
# A target with little noise leaves a narrow window to ω, which takes this many zooms to find.
_TAUGHT_ZOOMS = 4
_target_rule = compiled(target_rule)


class PatternsResponse(NamedTuple):
    """What the patterns do at given overlaps, per unit of the load α.

    Attributes:
        conjugates: those that they ask for.
        energy: G_E.
        gamma: γ₁/α = E (∂g/∂ω)², the patterns' factor of the replicon.
    """

    conjugates: Conjugates
    energy: Array
    gamma: Array


class Patterns(eqx.Module):
    """The patterns' side for random labels. Each subclass is another source of labels.

    Attributes:
        power: ⟨λ⟩, the mean square of an entry.
        unit: the usual size of Q.
    """

    factor: Factor
    power: Array
    unit: Array
    resolution: float = eqx.field(static=True)

    def scaled(self, factor: float) -> Self:
        """Return the same side with `factor` times the quadrature nodes."""
        return dataclasses.replace(self, resolution=factor * self.resolution)

    @property
    def quadratures(self) -> int:
        """Return how many costly sums lie beside the average over ω: for log Z, and over
        targets."""
        return int(self.factor.needs_quadrature)

    @property
    def has_walls(self) -> bool:
        """Return whether the factor rules some fields out, so that there may be a capacity."""
        return is_hard(self.factor)

    @property
    def mirrored(self) -> bool:
        """Return whether the sign of m is known not to matter."""
        return False

    def over_targets(self, function: Callable[..., Value], *rows: Any) -> Value:
        """Return `function(side, *rows)`. With a channel, it is mapped over the targets."""
        return function(self, *rows)

    def log_z(self, omega: Array, variance: Array) -> Array:
        """Return the factor's log Z(ω, V)."""
        return log_z(self.factor, omega, variance, self.resolution)

    def layers(self, variance: Array) -> list[Layer]:
        """Return where log Z(·, V) bends."""
        layers = self.factor.convolution_layers(variance)
        if not self.factor.per_row:
            return layers
        far = _FARTHEST_FIELD * jnp.sqrt(self.unit + self.power)
        return [(jnp.clip(position, -far, far), width) for position, width in layers]

    def nodes(self, layers: list[Layer]) -> int:
        """Return a panel's nodes. Without layers there is one, and features may lie anywhere."""
        if self.factor.per_row:
            return node_count(_TARGET_PANEL_NODES if layers else PANEL_NODES, self.resolution)
        return node_count(PANEL_NODES if layers else 2 * PANEL_NODES, self.resolution)

    def label_gain(self, overlaps: Overlaps) -> Array | None:
        """Return u/ω, or None if the labels do not depend on ω."""
        return None

    def cavity(self, overlaps: Overlaps) -> tuple[Rule, Array]:
        """Return the law of the cavity mean ω of one stability, and its weights times g₀."""
        q, variance, _ = overlaps
        layers = self.layers(variance)
        rule = gaussian_rule(0.0, q, layers, jnp.sqrt(variance), self.nodes(layers))
        return rule, jnp.zeros_like(rule.weights)

    def site(self, overlaps: Overlaps) -> Site:
        """Return the law of ω, and log Z as a function of it."""
        return self.cavity(overlaps)[0], lambda omega: self.log_z(omega, overlaps.variance)

    def respond(self, overlaps: Overlaps) -> PatternsResponse:
        """Return the conjugates that the patterns ask for at these overlaps."""
        rule, taught = self.cavity(overlaps)
        logs, g, slope = value_and_slopes(lambda x: self.log_z(x, overlaps.variance), rule.nodes)
        asked = Conjugates(rule.average(g**2), -rule.average(slope), jnp.sum(taught * g))
        return PatternsResponse(asked, rule.average(logs), rule.average(slope**2))

    def generalization_error(self, overlaps: Overlaps) -> Array | None:
        """Return the error of one sample on a fresh pattern, or None without a teacher."""
        return None

    def hard_gain(self, angle: Array) -> Array:
        """Return u/ω at q = Q = 1, where the cosine with the teacher is tanh(angle)."""
        return jnp.zeros(())

    def hard_limit(self, angle: Array, norm: Any = 1.0) -> tuple[Array, Array]:
        """Return E[2Φ(u) d²] and E[2Φ(u) Θ(d > 0)] at q = Q = norm², with `angle` as above.

        d is the distance from ω to the factor's support, over the norm: as V → 0, log Z tends to
        −Qd²/2V.
        """
        # Further out than this, an edge has all of the mass on one side.
        kinks = [jnp.clip(x / norm, -2 * REACH, 2 * REACH) for x in kinks_of_distance(self.factor)]
        layers, gain = [(x, jnp.ones(())) for x in kinks or [jnp.zeros(())]], self.hard_gain(angle)
        layers.append((jnp.zeros(()), 1 / (1 + jnp.abs(gain))))
        reach = jnp.asarray(REACH + sum(jnp.abs(position) for position, _ in layers))
        nodes = node_count(PANEL_NODES, self.resolution)
        omega, weights = graded_rule(-reach, reach, layers, nodes)
        omega += layers[0][0] - jax.lax.stop_gradient(layers[0][0])  # the panels move with the edge
        distance = (norm * omega - nearest_allowed(self.factor, norm * omega)) / norm
        weights *= 2 * jnp.exp(log_pdf(omega) + log_cdf(gain * omega))
        return jnp.sum(weights * distance**2), jnp.sum(jnp.where(distance != 0, weights, 0))


class TeacherLabels(Patterns):
    """The patterns' side where a label is the sign of a teacher's field, with Gaussian noise."""

    noise: Array

    @property
    def teacher_variance(self) -> Array:
        """Return the variance of the teacher's field, with its noise."""
        return self.power + self.noise**2

    def _regression(self, overlaps: Overlaps) -> tuple[Array, Array, Array]:
        """Return q, and the slope m/q and the residual variance D of the teacher's field on ω."""
        q, m = overlaps.overlap + _LEAST_OVERLAP * overlaps.variance, overlaps.teacher_overlap
        left = self.teacher_variance - m**2 / q
        return q, m / q, jnp.where(left > _ROUNDING * self.power, left, _LEAST_DOUBT * self.power)

    def label_gain(self, overlaps: Overlaps) -> Array:
        _, slope, left = self._regression(overlaps)
        return slope * jax.lax.rsqrt(left)

    def cavity(self, overlaps: Overlaps) -> tuple[Rule, Array]:
        (q, _, left), gain = self._regression(overlaps), self.label_gain(overlaps)
        width = jax.lax.rsqrt(1 / overlaps.square + gain**2)
        layers = [*self.layers(overlaps.variance), (jnp.zeros(()), width)]
        bends = edges(self.factor)
        if len(layers) == 2 and list(map(type, bends)) == [float] and bends[0] == 0:
            layers = [(layers[1][0], jnp.minimum(layers[0][1], width))]  # which halves the nodes
        scale = jnp.minimum(jnp.sqrt(overlaps.variance), width)
        omega, weights = gaussian_rule(0.0, q, layers, scale, self.nodes(layers))
        taught = 2 * weights * jnp.exp(log_pdf(gain * omega)) * jax.lax.rsqrt(left)
        return Rule(omega, 2 * weights * jnp.exp(log_cdf(gain * omega))), taught

    def generalization_error(self, overlaps: Overlaps) -> Array:
        cosine = overlaps.teacher_overlap / jnp.sqrt(overlaps.square * self.teacher_variance)
        return jnp.arccos(jnp.minimum(cosine, 1)) / jnp.pi

    def hard_gain(self, angle: Array) -> Array:
        return jnp.tanh(angle) / jnp.sqrt(1 / jnp.cosh(angle) ** 2 + self.noise**2 / self.power)


class TeacherTargets(TeacherLabels):
    """The patterns' side where a teacher's channel draws targets, and `factor` is a channel too.

    An array of fields has a row for each target.
    """

    channel: Channel
    targets: Targets

    @property
    def source(self) -> Source:
        """Return the teacher's channel, with the variance of its field."""
        return Source(self.channel, self.teacher_variance)

    @property
    def _example(self) -> Observed:
        return Observed(self.factor, self.targets.nodes[0], self.targets.student)  # type: ignore[arg-type]

    @property
    def quadratures(self) -> int:
        return 2 if self._example.needs_quadrature else 0

    @property
    def has_walls(self) -> bool:
        return is_hard(self._example)

    @property
    def mirrored(self) -> bool:
        return any(self.targets.even)

    def scaled(self, factor: float) -> Self:
        old, size = self.targets, factor * self.resolution
        rule = _target_rule(self.source, self.factor, old.outcomes, old.teacher, size)  # type: ignore[arg-type]
        targets = Targets(*rule, old.outcomes, old.student, old.teacher)
        return dataclasses.replace(self, targets=targets, resolution=size)

    def over_targets(self, function: Callable[..., Value], *rows: Any) -> Value:
        def given(y: Array, *own: Any) -> Value:
            factor = Observed(self.factor, y, self.targets.student)  # type: ignore[arg-type]
            return function(Patterns(factor, self.power, self.unit, self.resolution), *own)

        return jax.vmap(given)(self.targets.nodes, *rows)

    def log_z(self, omega: Array, variance: Array) -> Array:
        return self.over_targets(lambda one, row: one.log_z(row, variance), omega)

    def cavity(self, overlaps: Overlaps) -> tuple[Rule, Array]:
        """The weights of each row add up to the probability of its target."""
        (q, slope, left), targets = self._regression(overlaps), self.targets
        deviation, sides = jnp.sqrt(q), (1,) if all(targets.even) else (-1, 1)
        cosine = slope * deviation
        gain = jnp.where(jnp.abs(cosine) < 1e-12, 1e-12, cosine)

        def row(one: Patterns, y: Array) -> tuple[Array, Array, Array]:
            source = Observed(self.channel, y, targets.teacher)

            def log_source(mean: Array) -> Array:
                return log_z(source, mean, left, self.resolution)

            layers = [(x / deviation, w / deviation) for x, w in one.layers(overlaps.variance)]
            layers += [(x / gain, w / jnp.abs(gain)) for x, w in source.convolution_layers(left)]
            layers = [(jnp.clip(x, -2 * REACH, 2 * REACH), w) for x, w in layers]
            cut = jnp.zeros(()) if any(targets.even) else None
            rule = layers, one.nodes(layers), cut, sides, _TAUGHT_ZOOMS
            x, weights = windowed_rule(lambda x: log_pdf(x) + log_source(cosine * x), *rule)
            logs, score = jax.jvp(log_source, (cosine * x,), (jnp.ones_like(x),))
            logs += log_pdf(x)
            weights *= jnp.exp(logs - jax.lax.stop_gradient(logs.max()))
            return deviation * x, weights / weights.sum(), score

        omega, weights, score = self.over_targets(row, targets.nodes)
        logs = log_marginals(self.source, targets.teacher, targets.nodes, self.resolution)
        masses = targets.weights * jnp.exp(logs - jax.lax.stop_gradient(logs.max()))
        weights *= (masses / masses.sum())[:, None]
        return Rule(omega, weights), weights * score

    def generalization_error(self, overlaps: Overlaps) -> Array:
        return overlaps.square - 2 * overlaps.teacher_overlap + self.power
