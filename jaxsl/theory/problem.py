"""A model with its source of labels, as the theory's pure functions take it."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.channel import Channel
from jaxsl.models.checks import check_factor, check_prior, refuse_what_needs_ep
from jaxsl.models.declared import defines
from jaxsl.models.inferred import is_log_concave, mean_square
from jaxsl.models.instance import Teacher
from jaxsl.models.integrals import integrate as integrate_prior
from jaxsl.models.model import Model, check_model
from jaxsl.models.observed import Observed
from jaxsl.models.parameters import cast, positive
from jaxsl.models.prior import Prior
from jaxsl.models.probed import outcomes_of, traits_of
from jaxsl.numerics import tilting
from jaxsl.numerics.averages import Layer, Rule
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.theory.spectrum import modes_of, spectrum_of
from jaxsl.theory.targets import Source, Targets, check_draws, log_z, target_rule

# Nodes in each panel of a Gaussian average. Doubling them moves thresholds by about 1e-8.
_PANEL_NODES = 48
# The same for each target of a channel.
_TARGET_PANEL_NODES = 36
# No field gets further than this, in units of the weights, whatever its target.
_FARTHEST_FIELD = 12.0
# The signal-to-noise ratio of `Problem.bias`. It raises an overlap by a few times as much.
_BIAS = 1e-6
_EXAMPLES = {"real": (-1.5, 0.25, 2.5), "positive": (0.25, 2.5), "counts": (0.0, 1.0, 30.0)}
Value = TypeVar("Value")
_target_rule = compiled(target_rule)


class Problem(eqx.Module):
    """A model and a teacher in float64, with the size of the quadrature.

    Attributes:
        one_branch: the symmetric solution is known to be unique, as it is for a quadratic log ζ
            and a log-concave factor.
        targets: with a channel, the rule for those. An array of fields then has a row for each.
        spectrum: of the patterns' covariance, or None for independent entries.
        modes: the rule for a mean over it.
    """

    model: Model
    teacher: Teacher | None
    resolution: float = eqx.field(static=True)
    one_branch: bool = eqx.field(static=True, default=False)
    targets: Targets | None = None
    spectrum: Rule | None = None
    modes: Rule | None = None

    def nodes(self, usual: int = _PANEL_NODES) -> int:
        """A number of nodes, scaled to this resolution."""
        return max(16, round(usual * self.resolution))

    def scaled(self, factor: float) -> "Problem":
        """The same problem with `factor` times the nodes."""
        resolution = factor * self.resolution
        model = Model(self.model.prior.with_resolution(resolution), self.model.factor)
        if (targets := self.targets) is not None:
            assert model.channel is not None
            given = self.source, model.channel, targets.outcomes, targets.teacher
            rule = _target_rule(*given, resolution)
            targets = Targets(*rule, targets.outcomes, targets.student, targets.teacher)
        modes = modes_of(self.spectrum, model.prior, resolution)
        return Problem(
            model, self.teacher, resolution, self.one_branch, targets, self.spectrum, modes
        )

    @property
    def power(self) -> Any:
        """⟨λ⟩, the mean square of an entry of the patterns."""
        return 1.0 if self.modes is None else self.modes.average(self.modes.nodes)

    @property
    def teacher_variance(self) -> Array:
        """Of the teacher's field, with its noise."""
        assert self.teacher is not None
        return self.power + self.teacher.noise**2

    @property
    def source(self) -> Source:
        """Of the targets."""
        assert self.teacher is not None and self.teacher.channel is not None
        return Source(self.teacher.channel, self.teacher_variance)

    @property
    def has_multiplier(self) -> bool:
        """Whether the sphere needs one of its own, as it does beside a covariance."""
        return self.modes is not None and self.model.prior.on_sphere

    def given(self, y: Array) -> "Problem":
        """The problem whose factor is the channel at this one target."""
        assert self.targets is not None and self.model.channel is not None
        factor = Observed(self.model.channel, y, self.targets.student)
        model = Model(self.model.prior, factor)
        return Problem(model, self.teacher, self.resolution, modes=self.modes)

    def over_targets(self, function: Callable[..., Value], *rows: Any) -> Value:
        """`function(problem, *rows)`, with a channel for the problem `given` each target."""
        if self.targets is None:
            return function(self, *rows)
        return jax.vmap(lambda y, *own: function(self.given(y), *own))(self.targets.nodes, *rows)

    @property
    def bias(self) -> float:
        """A slight hint of the teacher, where q = 0 would else be a saddle point at every load."""
        return _BIAS if self.targets is not None and any(self.targets.even) else 0.0

    def deformed(self, strength: Array) -> "Problem":
        """The same problem, with its prior deformed by this much."""
        model = Model(self.model.prior.with_sphere_deformation(strength), self.model.factor)
        return Problem(model, self.teacher, self.resolution, targets=self.targets)

    @property
    def free_norm(self) -> bool:
        """Whether Q, which is ‖w‖²/N or w·Σw/N, is an order parameter."""
        prior = self.model.prior
        return self.has_multiplier or not (prior.on_sphere or prior.fixed_square)

    def log_zeta(self, precision: Array, field: Array) -> Array:
        """The prior's log ζ(A, B)."""
        prior = self.model.prior
        if defines(type(prior), "log_partition"):
            return prior.log_partition(precision, field)
        return integrate_prior(prior, precision, field, self.nodes(tilting.NODES))

    def log_z(self, omega: Array, variance: Array) -> Array:
        """The factor's log Z(ω, V)."""
        if self.targets is not None:
            return self.over_targets(lambda one, row: one.log_z(row, variance), omega)
        return log_z(self.model.factor, omega, variance, self.resolution)

    def factor_layers(self, variance: Array) -> list[Layer]:
        """Where log Z(·, V) bends."""
        layers = self.model.factor.convolution_layers(variance)
        if not self.model.factor.per_row:
            return layers
        far = _FARTHEST_FIELD * jnp.sqrt(
            self.power * (mean_square(self.model.prior, jnp.float64) + 1)
        )
        return [(jnp.clip(position, -far, far), width) for position, width in layers]

    def factor_nodes(self, layers: list[Layer]) -> int:
        """Nodes in a panel. Without layers there is one panel, and features may lie anywhere."""
        if self.model.factor.per_row:
            return self.nodes(_TARGET_PANEL_NODES if layers else _PANEL_NODES)
        return self.nodes() if layers else 2 * self.nodes()


@compiled
def _has_layers(prior: Prior) -> bool:
    return bool(prior.layers(jnp.ones(())))


def _has_one_branch(model: Model) -> bool:
    prior, factor = model.prior, model.factor
    if not defines(type(prior), "layers") or _has_layers(prior):
        return False
    return is_log_concave(factor) if model.channel is None else model.channel.log_concave


def _targets_of(channel: Channel, teacher: Teacher | None) -> Targets:
    """With no nodes yet. It refuses a teacher whose targets the student cannot take."""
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


def refuse_channel(problem: Problem, what: str) -> None:
    """For a part of the theory that is for labels alone."""
    if problem.targets is not None:
        raise ValueError(f"{what} is for factors, and does not cover {problem.model.channel!r}.")


def make_problem(
    model: Model,
    teacher: Teacher | None,
    resolution: float,
    covariance: Any = None,
    limit: bool = False,
) -> Problem:
    """Check the arguments of a public function, and convert them. `limit` admits h = ∞."""
    check_model(model)
    if teacher is not None and not isinstance(teacher, Teacher):
        raise TypeError(f"teacher must be a jaxsl.Teacher or None, not {teacher!r}.")
    check_prior(model.prior)
    refuse_what_needs_ep(model, "The theory")
    if model.prior.weight_count:
        raise ValueError("The theory needs one prior for all weights, and not a scale for each.")
    teacher, targets = cast(teacher, jnp.float64), None
    if model.channel is not None:
        targets = _targets_of(model.channel, teacher)
    elif teacher is not None and teacher.channel is not None:
        raise ValueError(
            f"The teacher gives targets, but the factor {model.factor!r} takes labels."
        )
    elif model.factor.per_row:
        raise ValueError("The theory cannot take a factor with data for each row. Use a Channel.")
    elif not (is_traced(model.factor) or model.factor.closed_form):
        check_factor(model.factor)
    if model.prior.threshold_jump is not None and not limit:
        raise ValueError("h = inf is only available in theory.solve. Give a finite h.")
    resolution = float(positive("resolution", resolution))
    wide = cast(model, jnp.float64)
    spectrum = spectrum_of(covariance, model.prior)
    # On the sphere, the norm can move to the modes of small variance all at once.
    one_branch = _has_one_branch(wide) and not (spectrum and model.prior.on_sphere)
    problem = Problem(wide, teacher, 1.0, one_branch, targets, spectrum, spectrum).scaled(
        resolution
    )
    if problem.targets is not None:
        check_draws(problem.source, problem.targets)
    return problem
