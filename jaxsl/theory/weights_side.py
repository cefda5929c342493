"""The weights' side of the replica-symmetric free entropy, for any prior, teacher and covariance.

    G_S = AQ/2 + μ/2 − q̂V/2 − m m̂ + E log ζ(A, B),      B = m̂w₀ + √q̂ z

Here ζ(A, B) is the prior's average of exp(Bw − Aw²/2), w₀ is a weight of the teacher, and z is
standard normal. The stationary points have q = E η², V = E ∂η/∂B and m = E w₀η, where η = ∂ log
ζ/∂B is the mean of a weight in the field B. On the sphere, ½ log 2πe is subtracted.

With a covariance, Q, q and m are measured through it. A mode with the eigenvalue λ then has the
precision λA + μ, and the field √(λq̂) z + λm̂w₀. Independent entries are a single mode with λ = 1.

Inside the theory the teacher's weights are divided by their root mean square, `teacher_scale`. So
m and m̂ have the same size for every teacher, and only the results carry the teacher's units.

This module also defines the order parameters that the two sides exchange.
"""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsl.backend.compiling import compiled, concrete
from jaxsl.backend.loops import select
from jaxsl.models.component import defines
from jaxsl.models.instance import Teacher
from jaxsl.models.prior import (
    LOG_SPHERE_AREA,
    Prior,
    has_atoms,
    integrate_prior,
    mean_square,
    over_nodes,
    prior_panels,
)
from jaxsl.models.teaching import is_centred, is_centred_gaussian, weight_law
from jaxsl.models.traits import prior_traits
from jaxsl.numerics import tilting
from jaxsl.numerics.averages import (
    PANEL_NODES,
    REACH,
    Layer,
    Rule,
    gauss_rule_in_log,
    gaussian_rule,
    graded_rule,
    node_count,
)
from jaxsl.numerics.roots import Vector

# A site is the law of the field on one weight or one stability, with the log partition function of
# that field.
Site = tuple[Rule, Callable[[Array], Array]]
# A prior with boundary layers needs a quadrature in each mode. So a spectrum with more than twice
# this many modes is replaced by a Gauss rule with this many.
_MODE_NODES = 12
# A teacher's density that is not Gaussian becomes this many atoms in each of its panels.
_TEACHER_NODES = 64
# Those atoms reach 1000 times its scale, and miss 1e-5 of the variance if it falls as this power.
_LEAST_TAIL_POWER = 4.9
# Where m̂ is under this fraction of the field's scale, only its mean and its variance matter.
_WEAK_SIGNAL = 1e-5
Value = TypeVar("Value")
# JAX takes a NumPy scalar for an array, and creating one compiles nothing.
_ONE: Any = np.float64(1)
# A prior without boundary layers has a polynomial log ζ, and takes this many Gauss–Hermite nodes.
_SMOOTH_PRIOR_NODES = 32
# With this many boundary layers the panels between them are short, and take fewer nodes.
_MANY_LAYERS, _SHORT_PANEL_NODES = 4, 32
# A coordinate is linear in its parameter up to this size, and logarithmic beyond it. The choice
# affects only how many steps a walk takes.
LINEAR_RANGE = 0.1
# The search for branches scans the coordinate of A, from a prior that is pushed outwards to one
# with 1e-7 of its variance. On the sphere it scans the log of the multiplier, from a norm that is
# about to condense to the end of float64's digits. Both scans step by an e-fold where the norm has
# its usual size.
_PRECISIONS = np.r_[-6, -4, -2.5, np.arange(-1.5, 9), 10, 12, 14, 17]
_MULTIPLIERS = np.r_[-12.0, -8, -5, np.arange(-3, 9), 10, 12, 15, 19, 24]
# The scan of A gets two more rows for each of the first seven e-folds by which Q falls, and has 32
# rows in all.
_ROWS_AN_E_FOLD, _NORM_RANGE, _NORM_ROWS = 2.0, 7.0, 32
# Below this multiplier of the sphere, float64 can no longer tell the equations apart.
LEAST_PRECISION = 1e-13


class Order(NamedTuple):
    """The replica-symmetric order parameters. A problem leaves those that it lacks as None.

    With a covariance Σ, q and m are measured through Σ, and A does not include the multiplier.

    Attributes:
        overlap: q, the overlap of two samples.
        conjugate: q̂, the conjugate of q.
        precision: A, which includes the sphere's multiplier. For `Binary` it drops out.
        teacher_overlap: m, the overlap of a sample with the teacher.
        teacher_conjugate: m̂, the conjugate of m.
    """

    overlap: ArrayLike
    conjugate: ArrayLike
    precision: ArrayLike | None = None
    teacher_overlap: ArrayLike | None = None
    teacher_conjugate: ArrayLike | None = None


class Overlaps(NamedTuple):
    """The order parameters that the weights give to the patterns: q, V = Q − q, and m.

    The variance V is stored in place of Q, because it may be far smaller than the rounding error of
    q.
    """

    overlap: Array
    variance: Array
    teacher_overlap: Array

    @property
    def square(self) -> Array:
        """Return Q, the mean square of a weight."""
        return self.overlap + self.variance

    def over(self, square: Array) -> "Overlaps":
        """Return the overlaps of the weights divided by √square."""
        return Overlaps(self[0] / square, self[1] / square, self[2] / square**0.5)

    def summary(self) -> Array:
        """Return q/Q, m/√Q and log Q on a last axis, to measure distances between branches."""
        return jnp.stack([*self.over(self.square)[::2], jnp.log(self.square)], axis=-1)


class Conjugates(NamedTuple):
    """The order parameters that the patterns give to the weights: q̂, A and m̂.

    The Lagrange multiplier μ holds the weights on the sphere, and is 0 for other priors.
    """

    conjugate: Array
    precision: Array
    teacher_conjugate: Array
    multiplier: Array | float = 0.0


class FullOrder(NamedTuple):
    """Every order parameter of a problem, with 0 for those that it lacks."""

    overlaps: Overlaps
    conjugates: Conjugates


def why_uncovered(
    prior: Prior, covariance: Array | np.ndarray | None, teacher: Teacher | None = None
) -> str | None:
    """Return why the theory cannot take this checked covariance or teacher, or None if it can."""
    source = None if teacher is None else teacher.prior
    if source is not None and prior_traits(concrete(source)).tail_power < _LEAST_TAIL_POWER:
        return (
            f"The theory cannot take a teacher with the prior {source!r}, whose tails hold too "
            "much of its variance. They have to fall as |w|⁻⁵ or faster."
        )
    if covariance is None:
        return None
    if covariance.ndim == 2 and source is not None and not is_centred(source):
        return (
            f"With a teacher's prior {source!r} the theory holds only for a diagonal covariance, "
            "since the mean of its weights singles out a direction. Give a vector of variances."
        )
    if covariance.ndim == 2 and not prior_traits(prior).rotation_invariant:
        return (
            f"The theory of {prior!r} holds only for a diagonal covariance, since a rotation "
            "changes this prior. Give a vector of variances, or use Spherical or Gaussian."
        )
    if prior.threshold_jump is not None:
        return f"The theory of {prior!r} takes no covariance."
    return None


def modes_of(spectrum: Rule, prior: Prior, resolution: float) -> Rule:
    """Return the rule for a mean over the modes: the spectrum, or a Gauss rule if it is long."""
    size = round(_MODE_NODES * resolution)
    if prior_traits(prior).rotation_invariant or len(spectrum.nodes) <= 2 * size:
        return spectrum
    return gauss_rule_in_log(spectrum, size)


def stretch(x: ArrayLike, numbers: ModuleType = jnp) -> Any:
    """Return a coordinate for x that is linear through 0, and logarithmic far from it."""
    return numbers.arcsinh(x / LINEAR_RANGE)


def unstretch(x: ArrayLike, numbers: ModuleType = jnp) -> Any:
    """Return the number whose `stretch` is x. Code on the host passes NumPy as `numbers`."""
    return LINEAR_RANGE * numbers.sinh(x)


class WeightsResponse(NamedTuple):
    """The averages over the weights at given conjugates.

    Attributes:
        overlaps: the overlaps as the patterns see them, through their covariance.
        plain: the overlaps without the covariance, as w·w′/N.
        square: ‖w‖²/N at these conjugates, before the overlaps are scaled to a fixed norm.
        log_partition: E log ζ.
        gamma: γ₂ = E (∂η/∂B)², the weights' factor of the replicon.
    """

    overlaps: Overlaps
    plain: Overlaps
    square: Array
    log_partition: Array
    gamma: Array


class WeightsSide(eqx.Module):
    """The weights' side for a prior with a fixed norm, such as `Binary`, whose A drops out.

    Each subclass sets the norm in another way, and names the further unknowns that it needs.

    Attributes:
        spectrum: the eigenvalues of the patterns' covariance, or None for independent entries.
        modes: the rule for a mean over those eigenvalues.
        unit: the usual size of Q, which only scales the coordinates.
        resolution: a factor on the number of quadrature nodes.
        teacher_scale: the root mean square of the teacher's weights.
        teacher_law: the rows of `field_mixture(0, 1)`, if the teacher has a prior.
        teacher_precision: the multiplier that holds that prior on the sphere, or 0.
        norm_unknowns: the unknowns that set the norm. The last of them is scanned for branches.
        free_norm: whether Q, as the patterns see it, is an unknown.
    """

    prior: Prior
    teacher: Teacher | None
    spectrum: Rule | None
    modes: Rule
    unit: Array
    resolution: float = eqx.field(static=True)
    teacher_scale: Array = _ONE
    teacher_law: Array | None = None
    teacher_precision: Array | float = 0.0
    norm_unknowns: ClassVar[tuple[str, ...]] = ()
    free_norm: ClassVar[bool] = False

    @property
    def unknowns(self) -> tuple[str, ...]:
        """Return the names of the conjugates that are solved for, in the order of a vector."""
        taught = () if self.teacher is None else ("teacher_conjugate",)
        return "conjugate", *taught, *self.norm_unknowns

    @property
    def power(self) -> Array:
        """Return ⟨λ⟩, the mean square of an entry of the patterns."""
        return _ONE if self.spectrum is None else self.modes.average(self.modes.nodes)

    @property
    def teacher_prior(self) -> Prior | None:
        """Return the teacher's prior, if there is a teacher and it has one."""
        return None if self.teacher is None else self.teacher.prior

    def scaled(self, factor: float) -> Self:
        """Return the same side with `factor` times the quadrature nodes."""
        size = factor * self.resolution
        modes = self.modes if self.spectrum is None else modes_of(self.spectrum, self.prior, size)
        prior = self.prior.with_resolution(size)
        side = dataclasses.replace(self, prior=prior, modes=modes, resolution=size)
        if (source := self.teacher_prior) is None:
            return side
        law = weight_law(source, jnp.float64, node_count(_TEACHER_NODES, size))
        # Where the numbers are known, a law that is not accurate has been refused by name.
        scale = jnp.sqrt(law.square) * jnp.where(law.is_accurate(source.on_sphere), 1, jnp.nan)
        table = jnp.stack([law.fractions, law.means / scale, law.variances / law.square], axis=1)
        scale = _ONE if source.on_sphere else scale
        return dataclasses.replace(
            side, teacher_scale=scale, teacher_law=table, teacher_precision=law.precision
        )

    @property
    def mirrored(self) -> Array | bool:
        """Return whether the law of the student's weights, or else the teacher's, is even."""
        if self.teacher_law is None or self.prior.mirror_symmetric:
            return True
        fractions, means, _ = self.teacher_law.T
        return jnp.abs(fractions @ means) + jnp.abs(fractions @ means**3) < 1e-9

    # The coordinates of the unknowns, and their equations.

    def _stretched(self, given: Conjugates) -> dict[str, Array]:
        """Return the default coordinates of q̂, A and m̂, by name."""
        units = self.unit, self.unit, (self.unit * self.power) ** 0.5
        return {name: stretch(given[k] * units[k]) for k, name in enumerate(given._fields[:3])}

    def _norm_coordinates(self, given: Conjugates) -> dict[str, Array]:
        """Return the coordinates of the norm's unknowns, where they differ from the default."""
        return {}

    def _norm_conjugates(self, x: dict[str, Array]) -> dict[str, Array]:
        """Return the conjugates that set the norm, given every unknown's coordinate by name."""
        return {}

    def coordinates(self, given: Conjugates) -> Vector:
        """Return the vector of the unknowns. Every real vector stands for conjugates in range."""
        named = self._stretched(given) | self._norm_coordinates(given)
        return jnp.stack([named[name] for name in self.unknowns])

    def conjugates(self, x: Vector) -> Conjugates:
        """Return the conjugates at these coordinates. Entries after the unknowns are ignored."""
        named, zero = {name: x[k] for k, name in enumerate(self.unknowns)}, jnp.zeros(())
        signal = unstretch(named.get("teacher_conjugate", zero)) / (self.unit * self.power) ** 0.5
        found = Conjugates(unstretch(named["conjugate"]) / self.unit, zero, signal, zero)
        return found._replace(**self._norm_conjugates(named))

    def residual(self, given: Conjugates, asked: Conjugates, response: WeightsResponse) -> Vector:
        """Return the saddle-point equations, with one entry for each unknown.

        An entry is the coordinate that the patterns ask for, minus the given one. The entry of the
        sphere's multiplier is log ‖w‖²/N.
        """
        before, after = self._stretched(given), self._stretched(asked)
        gaps = {name: after[name] - before[name] for name in before}
        gaps["multiplier"] = jnp.log(response.square)
        return jnp.stack([gaps[name] for name in self.unknowns])

    def scan(self) -> Array | np.ndarray:
        """Return the coordinates at which the last unknown of the norm is scanned."""
        return np.zeros(1)

    def implied_load(self, given: Conjugates, asked: Conjugates) -> Array:
        """Return the α at which the q̂ that is `asked` per unit load equals the given q̂."""
        return given.conjugate / asked.conjugate

    def norm_gap(self, given: Conjugates, asked: Conjugates, response: WeightsResponse) -> Array:
        """Return a number that is 0 where the scanned unknown is right, whatever the load."""
        return jnp.log(response.square)

    def condensing(self, x: Vector, limit: float = LEAST_PRECISION) -> Array:
        """Return whether the multiplier of a sphere is below `limit` at these coordinates."""
        return jnp.array(False)

    def public(self, order: FullOrder) -> Order:
        """Return the order parameters as users see them."""
        (q, _, m), given = order
        precision = given.precision + (given.multiplier if self.spectrum is None else 0)
        scale = self.teacher_scale
        taught = () if self.teacher is None else (m * scale, given.teacher_conjugate / scale)
        return Order(q, given.conjugate, precision if self.norm_unknowns else None, *taught)

    # The averages over the field on one weight.

    def log_zeta(self, precision: Array, field: Array) -> Array:
        """Return the prior's log ζ(A, B)."""
        if defines(type(self.prior), "log_partition"):
            return self.prior.log_partition(precision, field)
        return integrate_prior(
            self.prior, precision, field, node_count(tilting.NODES, self.resolution)
        )

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        """Return η and ∂η/∂B, which are the mean and the variance of a weight."""
        if defines(type(self.prior), "log_partition") or self.prior.discrete:
            return self.prior.moments(precision, field)
        nodes = node_count(tilting.NODES, self.resolution)
        return over_nodes(tilting.Terms.moments, self.prior, precision, field, nodes)

    def layers(self, precision: Array) -> tuple[list[Layer], Array, int]:
        """Return the boundary layers of log ζ(A, ·), its length scale, and the nodes per panel."""
        layers = list(self.prior.layers(precision))
        if not layers:
            scale = jnp.sqrt(jnp.maximum(precision, 1))
            return layers, scale, node_count(_SMOOTH_PRIOR_NODES, self.resolution)
        nodes = PANEL_NODES if len(layers) < _MANY_LAYERS else _SHORT_PANEL_NODES
        scale = jnp.min(jnp.stack([width for _, width in layers]))
        return layers, scale, node_count(nodes, self.resolution)

    def field_mixture(
        self, variance: ArrayLike, signal: ArrayLike, fold: bool = False
    ) -> Float[Array, "components 3"]:
        """Return the fraction, mean and variance of each Gaussian in signal·w₀ + √variance·z.

        The mean square of w₀ is 1. With `fold`, one Gaussian may stand for a mirrored pair.
        """
        if self.teacher_law is not None:
            fractions, means, spreads = self.teacher_law.T
            return jnp.stack([fractions, signal * means, variance + signal**2 * spreads], axis=1)
        if (teacher := self.teacher) is None:
            return jnp.array([(1.0, 0.0, variance)], float)
        signal, off = signal / jnp.sqrt(teacher.density), (1 - teacher.density, 0.0, variance)
        if not teacher.binary:
            return jnp.array([off, (teacher.density, 0.0, variance + signal**2)], float)
        sides = [signal] if fold else [signal, -signal]
        return jnp.array(
            [off, *((teacher.density / len(sides), x, variance) for x in sides)], float
        )

    def fields(self, mode: Conjugates) -> tuple[Rule, Array, Array]:
        """Return the law of B in one mode, with two coefficients a and b at each of its nodes.

        They integrate out the teacher's weight, by Stein's lemma: E w₀η = E[aη + b ∂η/∂B].
        """
        source = self.teacher_prior
        if source is not None and not (source.discrete or is_centred_gaussian(source)):
            return self._fields_of_density(source, mode)
        layers, scale, nodes = self.layers(mode.precision)
        mirrored, signal = self.prior.mirror_symmetric, mode.teacher_conjugate

        def component(fraction: Array, own: Array, spread: Array) -> tuple[Array, ...]:
            """Return the rule where w₀ is Gaussian, of mean `own` and variance `spread`."""
            mean, variance = signal * own, mode.conjugate + signal**2 * spread
            # A few weights beyond a distant layer can carry the norm, so the rule reaches past it.
            far = [(place - mean) ** 2 / jnp.maximum(variance, 1e-30) for place, _ in layers]
            reach = jnp.sqrt(REACH**2 + jnp.minimum(jnp.max(jnp.array([0.0, *far])), REACH**2))
            # Near the mean, log ζ is smooth over a good part of the way to the nearest layer.
            clear = jnp.array([width + abs(place - mean) / 4 for place, width in layers] or [scale])
            x, w = gaussian_rule(mean, variance, layers, clear.min(), nodes, reach, even)
            return x, fraction * w, jnp.full_like(x, own), jnp.full_like(x, signal * spread)

        even = mirrored and (self.teacher is None or not self.teacher.discrete)
        table = self.field_mixture(0.0, 1.0, mirrored)  # the law of w₀
        x, w, a, b = (y.ravel() for y in jax.vmap(component)(*table.T))
        return Rule(x, w), a, b

    def _fields_of_density(self, source: Prior, mode: Conjugates) -> tuple[Rule, Array, Array]:
        """Return `fields` for a teacher with a density, without a quadrature over its weight.

        With s = m̂/`teacher_scale`, the density of B is N(B; 0, q̂)·ζ₀(s²/q̂, sB/q̂), where ζ₀ is the
        teacher's. Its moments there are those of w₀ given B. That form is singular at q̂ = m̂ = 0,
        so under a weak signal a Gaussian with the same mean and variance stands in for w₀.
        """
        (fractions, points, _), unit = self.field_mixture(0.0, 1.0).T, self.teacher_scale
        layers, scale, _ = self.layers(mode.precision)
        centre, nodes = fractions @ points, node_count(PANEL_NODES, self.resolution)
        signal, noise, spread = mode.teacher_conjugate, mode.conjugate, 1 - centre**2
        weak = signal**2 < _WEAK_SIGNAL**2 * (scale**2 + jnp.abs(noise))
        strong = jnp.where(weak, scale, signal)
        variance = jnp.maximum(jnp.where(weak, scale**2, noise), LEAST_PRECISION * strong**2)
        kinks = [*prior_panels(source), *(source.atoms if has_atoms(source) else ())]  # type: ignore[attr-defined]
        layers += [(strong * x / unit, variance**0.5) for x in kinks if x is not None]
        layers += [(strong * centre, jnp.sqrt(variance + strong**2 * spread) / 2)]
        ends, margin = strong * points, REACH * variance**0.5
        x, w = graded_rule(ends.min() - margin, ends.max() + margin, layers, nodes)
        ratio, teacher = strong / unit / variance, dataclasses.replace(self, prior=source)
        tilt = self.teacher_precision + ratio**2 * variance, ratio * x
        logs = teacher.log_zeta(*tilt) - x**2 / (2 * variance)
        w *= jnp.exp(logs - jax.lax.stop_gradient(logs.max()))
        rule, (own, left) = Rule(x, w / w.sum()), teacher.moments(*tilt)
        # Near the teacher, the patterns need 1 − m²/q, so the rule's own mean square is made 1.
        size = jnp.sqrt(rule.average(own**2 + left))
        exact = rule._replace(nodes=x * unit / size), own / size, 0 * x
        rule = gaussian_rule(signal * centre, noise + signal**2 * spread, layers, scale, nodes)
        return select(weak, (rule, centre + 0 * x, signal * spread + 0 * x), exact)

    def coarse(self, factor: float) -> Self:
        """Return the side with fewer nodes if the teacher's log ζ is a quadrature, for a guess."""
        source = self.teacher_prior
        return self.scaled(factor) if source and source.needs_quadrature else self

    def of_modes(self, given: Conjugates) -> Conjugates:
        """Return the conjugates of each mode, along a leading axis, with μ inside the precision."""
        values = self.modes.nodes
        precision = values * given.precision + given.multiplier
        own = values * given.conjugate, precision, values * given.teacher_conjugate
        return Conjugates(*own, 0 * values)

    def each_mode(self, function: Callable[[Conjugates], Value], given: Conjugates) -> Value:
        """Return a function of one mode's conjugates for every mode, along a leading axis."""
        return jax.vmap(function)(self.of_modes(given))

    def site(self, given: Conjugates) -> Site:
        """Return the law of the field on √λ·w over all modes, and its log partition function."""
        precisions, roots = self.of_modes(given).precision, jnp.sqrt(self.modes.nodes)[:, None]
        nodes, weights = self.each_mode(lambda mode: self.fields(mode)[0], given)

        def log_partition(x: Array) -> Array:
            return jax.vmap(self.log_zeta)(precisions, roots * x.reshape(nodes.shape)).ravel()

        weights *= self.modes.weights[:, None]
        return Rule((nodes / roots).ravel(), weights.ravel()), log_partition

    def respond(self, given: Conjugates) -> WeightsResponse:
        """Return the averages over the weights at these conjugates."""

        def averages(mode: Conjugates) -> Array:
            rule, a, b = self.fields(mode)
            mean, variance = self.moments(mode.precision, rule.nodes)
            logs = self.log_zeta(mode.precision, rule.nodes)
            terms = mean**2, variance, a * mean + b * variance, logs, variance**2
            return jnp.stack(terms) @ rule.weights

        rows, (values, fractions) = self.each_mode(averages, given), self.modes
        plain, overlaps = (Overlaps(*x @ rows[:, :3]) for x in (fractions, fractions * values))
        square, gamma = plain.square, (fractions * values**2) @ rows[:, 4]
        if self.prior.on_sphere or self.prior.fixed_square:
            plain, overlaps = plain.over(square), overlaps.over(square)
            # The smaller of q and V keeps its digits, and the other makes Q exactly 1.
            q, variance, m = plain
            small = q < variance
            q, variance = jnp.where(small, q, 1 - variance), jnp.where(small, 1 - q, variance)
            plain = Overlaps(q, variance, m)
        overlaps = plain if self.spectrum is None else overlaps
        return WeightsResponse(overlaps, plain, square, fractions @ rows[:, 3], gamma)

    def entropy(self, order: FullOrder, log_partition: Array) -> Array:
        """Return G_S, given E log ζ."""
        overlaps, given = order
        coupling = given.precision * overlaps.square + given.multiplier
        coupling -= given.conjugate * overlaps.variance
        value = log_partition + coupling / 2 - overlaps.teacher_overlap * given.teacher_conjugate
        return value - LOG_SPHERE_AREA if self.prior.on_sphere else value


class FreeWeights(WeightsSide):
    """The weights' side where the patterns set the norm, through the precision A."""

    norm_unknowns: ClassVar[tuple[str, ...]] = ("precision",)
    free_norm: ClassVar[bool] = True

    def scan(self) -> Array:
        """Return coordinates of A that are evenly spaced in a sum of log A and log Q.

        Discrete weights lose their norm abruptly as A grows, which a scan of A alone would miss.
        """
        cells = np.linspace(0, len(_PRECISIONS) - 1, 8 * len(_PRECISIONS))
        x: Any = np.interp(cells, np.arange(len(_PRECISIONS)), _PRECISIONS)
        precisions = self._norm_conjugates({"precision": x})["precision"] * self.power
        mean, variance = self.moments(precisions, jnp.zeros_like(precisions))
        logs = jnp.nan_to_num(jnp.log((mean**2 + variance) * self.power / self.unit))
        lengths = jax.lax.cummax(-_ROWS_AN_E_FOLD * jnp.clip(logs, -_NORM_RANGE, 1) + cells)
        return jnp.interp(jnp.linspace(lengths[0], lengths[-1], _NORM_ROWS), lengths, x)

    def _norm_coordinates(self, given: Conjugates) -> dict[str, Array]:
        if _tail_precision(self.prior) is None:
            return {}
        return {"precision": jnp.log1p(given.precision * self.unit)}

    def _norm_conjugates(self, x: dict[str, Array]) -> dict[str, Array]:
        """Keep A above the value at which the integral over Gaussian tails diverges."""
        inverse = unstretch if _tail_precision(self.prior) is None else jnp.expm1
        return {"precision": inverse(x["precision"]) / self.unit}

    def implied_load(self, given: Conjugates, asked: Conjugates) -> Array:
        """Return the load from both q̂ and A, since a symmetry holds q̂ at 0 at every load."""
        return (given.conjugate + abs(given.precision)) / (asked.conjugate + abs(asked.precision))

    def norm_gap(self, given: Conjugates, asked: Conjugates, response: WeightsResponse) -> Array:
        """Compare the ratios A/q̂ that are asked for and given, from which the load cancels."""
        ratios = [one.precision / (one.conjugate + 1e-100) for one in (asked, given)]
        return jnp.arcsinh(ratios[0]) - jnp.arcsinh(ratios[1])


class SphereWeights(WeightsSide):
    """The weights' side on the sphere, where the multiplier μ absorbs A."""

    norm_unknowns: ClassVar[tuple[str, ...]] = ("multiplier",)

    def scan(self) -> np.ndarray:
        return _MULTIPLIERS

    def _norm_coordinates(self, given: Conjugates) -> dict[str, Array]:
        """Take the log of the least precision of any mode as the multiplier's coordinate."""
        return {"multiplier": jnp.log(self.of_modes(given).precision.min())}

    def _norm_conjugates(self, x: dict[str, Array]) -> dict[str, Array]:
        precision = unstretch(x.get("precision", 0.0)) / self.unit
        multiplier = jnp.exp(x["multiplier"]) - jnp.min(self.modes.nodes * precision)
        return {"precision": precision, "multiplier": multiplier}

    def condensing(self, x: Vector, limit: float = LEAST_PRECISION) -> Array:
        return x[self.unknowns.index("multiplier")] < np.log(limit)


class CorrelatedSphereWeights(SphereWeights):
    """The weights' side on the sphere, for patterns with a covariance.

    The norm can move between the modes, so Q, which is measured through the covariance, is free.
    """

    norm_unknowns: ClassVar[tuple[str, ...]] = "precision", "multiplier"
    free_norm: ClassVar[bool] = True


def _tail_precision(prior: Prior) -> ArrayLike | None:
    """Return 1/σ² if the prior's tails are known to be those of N(0, σ²), and otherwise None."""
    return prior.slab_precision if prior.gaussian_scale is None else prior.gaussian_scale**-2


@compiled
def _unit(prior: Prior, modes: Rule) -> Array:
    """Return the usual size of Q under this prior, measured through the covariance."""
    if (precision := _tail_precision(prior)) is not None:
        return modes.nodes.max() / precision
    # `mean_square` has no derivatives, and a line along a parameter needs those of its coordinates.
    mean, variance = prior.moments(1e-3 / mean_square(prior, jnp.float64), jnp.zeros(1))
    square = 1 if prior.on_sphere or prior.fixed_square else (mean**2 + variance)[0]
    return modes.average(modes.nodes) * square


def weights_side(
    prior: Prior, teacher: Teacher | None, spectrum: Rule | None, resolution: float
) -> WeightsSide:
    """Return the kind of side that suits this prior and covariance."""
    kind: type[WeightsSide] = WeightsSide if prior.fixed_square else FreeWeights
    if prior.on_sphere:
        kind = SphereWeights if spectrum is None else CorrelatedSphereWeights
    modes = spectrum or Rule(_ONE[None], _ONE[None])
    unit = _unit(prior, modes) if spectrum or kind.free_norm else _ONE
    return kind(prior, teacher, spectrum, modes, unit, 1.0).scaled(resolution)
