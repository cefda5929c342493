"""The saddle-point problem of a model, and what the theory's public functions have in common.

A `Problem` joins the two sides of the free entropy φ = G_S + α·G_E, and `Problem.state` evaluates
its saddle-point equations. Each public function is wrapped by `in_float64`, turns its arguments
into a problem with `make_problem`, and returns a `Solved`.

Every search runs without derivatives. They are attached to its root afterwards, by the implicit
function theorem.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxsl.backend.compiling import (
    Arguments,
    Value,
    compiled,
    concrete,
    is_traced,
    refuse_tracing,
    require_float64,
    runs_eagerly,
)
from jaxsl.backend.hardware import brought_here, float64_on_host
from jaxsl.models.checks import check_factor, check_prior
from jaxsl.models.component import defines
from jaxsl.models.instance import Covariance, Teacher, checked_covariance, eigenvalues
from jaxsl.models.likelihood import Factor, is_hard, panels
from jaxsl.models.model import Model, check_model, refuse_what_needs_ep
from jaxsl.models.parameters import Values, cast, parameter
from jaxsl.models.prior import Prior, atoms_of
from jaxsl.models.traits import factor_traits
from jaxsl.numerics.averages import Rule
from jaxsl.numerics.roots import Linearizer, Vector, by_autodiff, by_differences
from jaxsl.status import Code, succeeded, words
from jaxsl.theory.hidden_units import check_covers_network, with_network
from jaxsl.theory.patterns_side import (
    FactorLabels,
    NetworkSide,
    PatternsResponse,
    PatternsSide,
    TargetLaw,
    TeacherTargets,
    check_allowed,
    patterns_side,
)
from jaxsl.theory.weights_side import (
    Conjugates,
    FullOrder,
    Overlaps,
    WeightsResponse,
    WeightsSide,
    weights_side,
    why_uncovered,
)

# Each value of an argument takes a solve of its own, so more than this many would run for hours.
_MOST_VALUES = 10**6
# A walk gives up where 1 − q/Q falls under this: float64 can no longer tell the equations apart.
LEAST_VARIANCE = 1e-8
# Weights have shrunk if Q is below this, in units of the prior's own.
_SHRUNK = 1e-4
# At any load that a walk reaches, no stability lies this many standard deviations out.
_FARTHEST_FIELD = 10.0
# The work grows as the square or the cube of the resolution, and at 4 the error is float64's.
_GREATEST_RESOLUTION = 8
_NO_SHIFT = np.zeros(2)
# The fields of a result are gathered by name, so that a failure can turn them all into NaN.
Fields = dict[str, PyTree]


def _to_numpy(tree: Value) -> Value:
    """Return the tree with NumPy arrays and scalars in place of all but its traced arrays."""
    return jax.tree.map(lambda x: x[()] if isinstance(x, np.ndarray) else x, jax.device_get(tree))


def in_float64(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Run a function with x64 on, and return NumPy arrays, which keep their precision after it."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        require_float64(f"theory.{function.__name__}", args, kwargs)
        if not runs_eagerly((args, kwargs)):
            with jax.enable_x64(True):
                return _to_numpy(function(*args, **kwargs))
        # An accelerator gains nothing on such small systems, and a TPU cannot solve them.
        with float64_on_host():
            args, kwargs = brought_here((args, kwargs))
            return _to_numpy(function(*args, **kwargs))

    return wrapped


def numbers_of(tree: Value, what: str) -> Value:
    """Return the tree's concrete values, for a search on the host that `what` names.

    Under `grad` the values are known, and the caller attaches the derivatives afterwards.
    """
    tree = concrete(tree)
    refuse_tracing(
        tree,
        f"{what} runs a search of its own, so it cannot be traced under jit or vmap. jax.grad and "
        "jax.jvp work.",
    )
    return tree


def _inspect(function: Callable[..., Value], *inputs: PyTree) -> Value | None:
    """Apply a function that reads the numbers of a user's inputs, or return None if traced."""
    return None if is_traced(inputs) else function(*inputs)


def _checked_values(name: str, value: ArrayLike, least: float) -> np.ndarray:
    """Return an argument as a NumPy array, or refuse it if it is too long or out of range."""
    if (size := np.size(value)) > _MOST_VALUES:
        raise ValueError(f"{name} has {size:,} values, and the limit is {_MOST_VALUES:,}.")
    values = np.asarray(value, np.float64)
    bad = ~((values >= least) & (values < np.inf))
    if bad.any():
        raise ValueError(
            f"{name} must be finite and at least {least:g}, not {values[bad].flat[0]}."
        )
    return values


def as_float64(name: str, value: ArrayLike, least: float = 0) -> Array:
    """Return an argument as a float64 array. Its numbers are checked if they are known."""
    known = _inspect(_checked_values, name, value, least)
    return jnp.asarray(value if known is None else known, jnp.float64)


def elementwise(function: Callable[..., Value], *trees: PyTree, batch: int | None = None) -> Value:
    """Apply a function of scalars to trees of arrays that broadcast, `batch` elements at a time."""
    shape = jnp.broadcast_shapes(*(jnp.shape(x) for x in jax.tree.leaves(trees)))
    if not shape:
        return function(*trees)
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, shape).ravel(), trees)
    mapped = jax.lax.map(lambda row: function(*row), rows, batch_size=batch)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), mapped)


class Solved(eqx.Module):
    """The base class of the theory's results. Where there is no solution, the values are NaN."""

    _status: Code = eqx.field(repr=False)

    @property
    def converged(self) -> Any:
        """Return whether the values are a solution."""
        return succeeded(self._status)

    @property
    def reason(self) -> Any:
        """Return the outcome in words, or a list for a batch. It cannot be read under a trace."""
        return words(self._status)

    def __repr__(self) -> str:
        if not isinstance(self._status, np.generic | np.ndarray):
            return f"{type(self).__name__}(...)"
        shown = {name: value for name, value in vars(self).items() if name[0] != "_"}
        shown |= {"converged": self.converged, "reason": repr(self.reason)}
        rows = "".join(f"  {name}={value},\n" for name, value in shown.items() if value is not None)
        return f"{type(self).__name__}(\n{rows})"


def is_planted(teacher: Teacher | None) -> bool:
    """Return whether a teacher's factor has walls, so that it may rule some patterns out."""
    return teacher is not None and teacher.factor is not None and is_hard(teacher.factor)


class State(NamedTuple):
    """The result of applying the two sides in turn to a vector of unknowns.

    Attributes:
        residual: the saddle-point equations, which are 0 at a saddle point.
        order: the given conjugates, and the overlaps that the weights have there.
        weights: the averages over the weights.
        patterns: the averages over the patterns.
        free_entropy: φ.
        gammas: γ₁ and γ₂, whose product is 1 on the line of de Almeida and Thouless (dAT).
    """

    residual: Vector
    order: FullOrder
    weights: WeightsResponse
    patterns: PatternsResponse
    free_entropy: Array
    gammas: Array

    @property
    def replicon(self) -> Array:
        """Return 1 − γ₁γ₂, which is positive where replica symmetry is stable."""
        return 1 - self.gammas[..., 0] * self.gammas[..., 1]

    @property
    def free_fraction(self) -> Array:
        """Return 1 − q/Q."""
        return self.order.overlaps.variance / self.order.overlaps.square


class Problem(eqx.Module):
    """The two sides of the free entropy φ = G_S + α·G_E, in float64.

    Attributes:
        one_branch: whether the symmetric solution is known to be unique, so that no scan is needed.
    """

    weights: WeightsSide
    patterns: PatternsSide
    one_branch: bool = eqx.field(static=True, default=False)

    @property
    def prior(self) -> Prior:
        return self.weights.prior

    @property
    def factor(self) -> Factor:
        return self.patterns.factor

    @property
    def model(self) -> Model:
        return Model(self.prior, self.factor, self.patterns.network)

    @property
    def teacher(self) -> Teacher | None:
        return self.weights.teacher

    @property
    def resolution(self) -> float:
        return self.patterns.resolution

    def scaled(self, factor: float) -> "Problem":
        """Return the same problem with `factor` times the quadrature nodes."""
        return Problem(self.weights.scaled(factor), self.patterns.scaled(factor), self.one_branch)

    def with_model(self, model: Model) -> "Problem":
        """Return the problem of another prior and factor, and otherwise the same."""
        model = dataclasses.replace(model, network=self.patterns.network)
        return _assembled(model, self.teacher, self.weights.spectrum, self.resolution)

    def linearizer(self, order: int = 2) -> Linearizer:
        """Return the way to take the equations' Jacobians: by differences, or else by autodiff.

        Differences compile faster. But targets with little noise pin m̂/A to within the noise,
        which a difference would step over, and a taught symmetric model is singular at q = 0.
        """
        taught = isinstance(self.patterns, TeacherTargets) or is_planted(self.teacher)
        taught |= isinstance(self.patterns, NetworkSide) and self.patterns.hides_teacher
        return by_autodiff if taught else functools.partial(by_differences, order=order)

    def has_collapsed(self, overlaps: Overlaps) -> Array:
        """Return whether the weights are so nearly all 0 that Q is lost in rounding error.

        Under a soft factor with random labels, Q falls as 1/α or faster. For continuous weights,
        that matters only if log Z is a quadrature, which loses the curvature of a factor that is
        almost constant over all the stabilities that occur.
        """
        square, patterns = overlaps.square, self.patterns
        if self.prior.discrete:
            grain = atoms_of(self.prior, jnp.float64).grain
            return square < LEAST_VARIANCE * grain * self.weights.power
        soft_labels = self.model.channel is None and not patterns.has_walls
        if not (soft_labels and patterns.quadratures and patterns.network is None):
            return jnp.array(False)
        logs = self.factor.log_weight(jnp.sqrt(square) * _FARTHEST_FIELD * np.array([-1.0, 0, 1]))
        flat = jnp.abs(jnp.diff(logs)).max() < _FARTHEST_FIELD * LEAST_VARIANCE**0.5
        return flat & (square < _SHRUNK * self.weights.unit)

    def is_physical(self, x: Vector, slack: float) -> Array:
        """Return whether q̂ ≥ 0 up to `slack`, and m̂ too where its sign is only a mirror image."""
        if self.patterns.mirrored is False:
            return x[0] > -slack
        mirrored = self.patterns.mirrored & self.weights.mirrored
        return jnp.where(mirrored, x[:2].min(), x[0]) > -slack

    def state(self, alpha: Array, x: Vector, shift: Values = _NO_SHIFT) -> State:
        """Apply the weights' side to the unknowns that x starts with, and then the patterns' side.

        In between, q/Q and m/√Q are moved by `shift`, to probe the stability of a saddle point.
        """
        return self._state(alpha, x[: len(self.weights.unknowns)], shift)

    @compiled
    def _state(self, alpha: Array, x: Vector, shift: Values) -> State:
        """Evaluate `state`. Being compiled, this is traced once for all programs that hold it."""
        given = self.weights.conjugates(x)
        weights = self.weights.respond(given)
        (q, variance, m), square = weights.overlaps, weights.overlaps.square
        rise, m = square * shift[0], m + square**0.5 * shift[1]
        patterns = self.patterns.respond(Overlaps(q + rise, variance - rise, m))
        asked = Conjugates(*(alpha * one for one in patterns.conjugates))
        order = FullOrder(weights.overlaps, given)
        phi = self.weights.entropy(order, weights.log_partition) + alpha * patterns.energy
        gammas = jnp.stack([alpha * patterns.gamma, weights.gamma])
        residual = self.weights.residual(given, asked, weights)
        return State(residual, order, weights, patterns, phi, gammas)


def _assembled(
    model: Model, teacher: Teacher | None, spectrum: Rule | None, resolution: float
) -> Problem:
    """Return the problem of a model and a teacher that are already in float64."""
    weights = weights_side(model.prior, teacher, spectrum, resolution)
    return Problem(weights, with_network(patterns_side(model, weights), model).scaled(resolution))


def _spectrum(covariance: Covariance, prior: Prior, teacher: Teacher | None) -> Rule | None:
    """Return the eigenvalues of a covariance, with the fraction of the modes that each holds."""
    if why := why_uncovered(prior, checked := checked_covariance(covariance), teacher):
        raise ValueError(why)
    if checked is None:
        return None
    values = eigenvalues(checked)
    # Each mode costs a quadrature, so eigenvalues that are known to be equal are merged.
    merged = _inspect(functools.partial(np.unique, return_counts=True), values)
    values, counts = merged or (values, np.ones(len(values)))
    return Rule(jnp.asarray(values, jnp.float64), jnp.asarray(counts / counts.sum()))


@compiled
def _has_layers(prior: Prior) -> bool:
    """Return whether log ζ has boundary layers, without computing where they are."""
    return bool(prior.layers(jnp.ones(())))


def _has_one_branch(model: Model, isotropic: bool) -> bool:
    """Return whether log ζ is quadratic and log ψ concave, with nothing else to break convexity.

    On the sphere two things can break it. The norm can move to the modes of small variance all at
    once, and a factor that bounds the stabilities on both sides has a branch q = 0 beside another.
    """
    prior, factor = model.prior, model.factor
    if model.network is not None or not defines(type(prior), "layers") or _has_layers(prior):
        return False
    if model.channel is not None:
        return model.channel.log_concave and not prior.on_sphere
    lower, *_, upper = panels(factor)
    one_sided = isotropic and (lower is None) != (upper is None)
    return (one_sided or not prior.on_sphere) and factor_traits(factor).log_concave


def refuse_channel(problem: Problem, what: str) -> None:
    """Refuse a model with a channel, in the part `what` of the theory that covers only labels."""
    if (channel := problem.model.channel) is not None:
        raise ValueError(f"{what} is for factors, and does not cover {channel!r}.")


def refuse_network(problem: Problem, what: str) -> None:
    """Refuse a model with hidden units, in the part `what` of the theory that lacks them."""
    if (network := problem.model.network) is not None:
        raise ValueError(f"{what} is for perceptrons, and does not cover {network!r}.")


def make_problem(
    model: Model,
    teacher: Teacher | None,
    resolution: float,
    covariance: Covariance = None,
    limit: bool = False,
) -> Problem:
    """Check the arguments of a public function, and return their problem in float64.

    With `limit`, a diluted prior may have h = ∞.
    """
    check_model(model, networks=True)
    if teacher is not None and not isinstance(teacher, Teacher):
        raise TypeError(f"teacher must be a jaxsl.Teacher or None, not {teacher!r}.")
    allowed = f"positive and at most {_GREATEST_RESOLUTION}"
    given = parameter("resolution", resolution, allowed, lambda x: 0 < x <= _GREATEST_RESOLUTION)
    resolution = float(given)
    check_prior(model.prior)
    check_covers_network(model, teacher, covariance)
    refuse_what_needs_ep(model, "The theory")
    if model.prior.weight_count:
        raise ValueError("The theory needs one prior for all weights, and not a scale for each.")
    if model.channel is None:
        if teacher is not None and teacher.channel is not None:
            raise ValueError(
                f"The teacher gives targets, but the factor {model.factor!r} takes labels."
            )
        if model.factor.per_row:
            raise ValueError(
                "The theory cannot take a factor with data for each row. Use a Channel."
            )
        if not model.factor.closed_form:
            _inspect(check_factor, model.factor)
    if model.prior.threshold_jump is not None and not limit:
        raise ValueError("h = inf is only available in theory.solve. Give a finite h.")
    wide, spectrum = cast(model, jnp.float64), _spectrum(covariance, model.prior, teacher)
    problem = _assembled(wide, cast(teacher, jnp.float64), spectrum, resolution)
    if isinstance(side := problem.patterns, TeacherTargets):
        for factor in side.examples():
            _inspect(check_factor, factor)
        _inspect(TargetLaw.check_draws, side.law, side.field_variance, side.targets)
    if isinstance(side := getattr(side, "labels", side), FactorLabels):
        check_allowed(side)
    # Planted patterns single out a direction, as a covariance does.
    one_branch = _has_one_branch(wide, spectrum is None and not is_planted(teacher))
    return dataclasses.replace(problem, one_branch=one_branch)
