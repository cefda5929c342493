"""The arguments and results of the theory, which are in float64.

What every result of the theory has: whether it converged, and why.

A model with its source of labels, as the theory's pure functions take it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.backend.compiling import (
    Arguments,
    Value,
    being_compiled,
    compiled,
    concrete,
    is_traced,
    require_float64,
)
from jaxsl.backend.hardware import brought_here, float64_on_host
from jaxsl.models.checks import check_factor, check_prior, refuse_what_needs_ep
from jaxsl.models.declared import defines
from jaxsl.models.factor import Factor, panels
from jaxsl.models.inferred import atoms_of, is_log_concave
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model, check_model
from jaxsl.models.parameters import cast, parameter
from jaxsl.models.prior import Prior
from jaxsl.numerics.averages import Rule
from jaxsl.numerics.roots import Linearizer, Vector, by_autodiff, by_differences
from jaxsl.status import succeeded, words
from jaxsl.theory.patterns_side import (
    Patterns,
    PatternsResponse,
    TeacherLabels,
    TeacherTargets,
    check_draws,
    targets_of,
)
from jaxsl.theory.weights_side import (
    Conjugates,
    FullOrder,
    Overlaps,
    Weights,
    WeightsResponse,
    spectrum_of,
    weights_side,
)

# Each value takes a solve of its own, so more would run for hours.
_MOST_VALUES = 10**6


def _to_numpy(leaf: Any) -> Any:
    return np.asarray(leaf)[()] if isinstance(leaf, jax.Array) and not is_traced(leaf) else leaf


def in_float64(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Run a function with x64 on, and return NumPy arrays, which keep their precision after it."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        leaves = jax.tree.leaves((args, kwargs))
        require_float64(f"theory.{function.__name__}", leaves)
        # An accelerator gains nothing on such small systems, and a TPU cannot solve them.
        if is_traced(leaves) or being_compiled():
            with jax.enable_x64(True):
                return jax.tree.map(_to_numpy, function(*args, **kwargs))
        with float64_on_host():
            args, kwargs = brought_here((args, kwargs))
            return jax.tree.map(_to_numpy, function(*args, **kwargs))

    return wrapped


def as_float64(name: str, value: ArrayLike, least: float = -np.inf) -> Array:
    """An argument as a float64 array. Where its numbers are known, they are checked."""
    if not is_traced(value):
        if (size := np.size(value)) > _MOST_VALUES:
            raise ValueError(f"{name} has {size:,} values, and the limit is {_MOST_VALUES:,}.")
        value = np.asarray(value, np.float64)
        bad = ~((value >= least) & (value < np.inf))
        if bad.any():
            limit = "" if least == -np.inf else f" and at least {least:g}"
            raise ValueError(f"{name} must be finite{limit}, not {value[bad].flat[0]}.")
    return jnp.asarray(value, jnp.float64)


def elementwise(function: Callable[..., Value], *trees: Any, batch: int | None = None) -> Value:
    """Apply a function of scalars to trees of arrays that broadcast, `batch` elements at a time."""
    shape = jnp.broadcast_shapes(*(jnp.shape(x) for x in jax.tree.leaves(trees)))
    if not shape:
        return function(*trees)
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, shape).ravel(), trees)
    mapped = jax.lax.map(lambda row: function(*row), rows, batch_size=batch)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), mapped)


def numbers_of(tree: Value, what: str) -> Value:
    """The tree with its actual numbers, for a search on the host. Gradients are restored later."""
    if not (being_compiled() or is_traced(tree := concrete(tree))):
        return tree
    raise TypeError(
        f"{what} runs a search of its own, so it cannot be traced under jit or vmap. jax.grad and "
        "jax.jvp work."
    )


class Solved(eqx.Module):
    """The base of every solver's result. Where there is no solution, its values are NaN."""

    _status: Any = eqx.field(repr=False)

    @property
    def converged(self) -> Any:
        """Whether the values are a solution."""
        return succeeded(self._status)

    @property
    def reason(self) -> Any:
        """What happened, in words; a list for a batch. Not available under a transformation."""
        return words(self._status)

    def __repr__(self) -> str:
        if not isinstance(self._status, np.generic | np.ndarray):
            return f"{type(self).__name__}(...)"
        shown = {name: value for name, value in vars(self).items() if name[0] != "_"}
        shown |= {"converged": self.converged, "reason": repr(self.reason)}
        rows = "".join(f"  {name}={value},\n" for name, value in shown.items() if value is not None)
        return f"{type(self).__name__}(\n{rows})"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__repr__ = Solved.__repr__  # type: ignore[method-assign]


# A walk gives up where 1 − q/Q falls under this: float64 can no longer tell the equations apart.
LEAST_VARIANCE = 1e-8
# The work grows as the square or the cube of the resolution, and at 4 the error is float64's.
_GREATEST_RESOLUTION = 8
_NO_SHIFT = np.zeros(2)


class State(NamedTuple):
    """The two sides, applied in turn to a vector of unknowns. `residual` is 0 at a saddle point.

    Attributes:
        gammas: γ₁ and γ₂.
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
        one_branch: the symmetric solution is known to be unique, so that no scan is needed.
    """

    weights: Weights
    patterns: Patterns
    one_branch: bool = eqx.field(static=True, default=False)

    @property
    def prior(self) -> Prior:
        return self.weights.prior

    @property
    def factor(self) -> Factor:
        return self.patterns.factor

    @property
    def model(self) -> Model:
        return Model(self.prior, self.factor)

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
        """Return the problem of another prior and factor, with the same labels and covariance."""
        return _assembled(model, self.teacher, self.weights.spectrum, self.resolution)

    def linearizer(self, order: int = 2) -> Linearizer:
        """Return the way to take Jacobians of its equations: by differences, if they can serve.

        Targets with little noise pin m̂/A to within the noise, which a difference would step over.
        """
        taught = isinstance(self.patterns, TeacherTargets)
        return by_autodiff if taught else functools.partial(by_differences, order=order)

    def has_collapsed(self, overlaps: Overlaps) -> Array:
        """Return whether discrete weights are so nearly all 0 that Q is lost in rounding error."""
        grain = atoms_of(self.prior, jnp.float64).grain if self.prior.discrete else 0.0
        return overlaps.square < LEAST_VARIANCE * grain * self.weights.power

    def is_physical(self, x: Vector, slack: float) -> Array:
        """Return whether q̂ ≥ 0 up to `slack`, and m̂ too where its sign is only a mirror image."""
        return x[: 2 if self.patterns.mirrored else 1].min() > -slack

    def state(self, alpha: Array, x: Vector, shift: Any = _NO_SHIFT) -> State:
        """Apply the weights' side to the unknowns that x starts with, and then the patterns' side.

        In between, q/Q and m/√Q are moved by `shift`, to probe the stability of a saddle point.
        """
        return self._state(alpha, x[: len(self.weights.unknowns)], shift)

    @compiled  # so that it is traced once, for all the programs that hold it
    def _state(self, alpha: Array, x: Vector, shift: Array) -> State:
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
    weights = weights_side(model.prior, teacher, spectrum, resolution)
    common = model.factor, weights.power, weights.unit, 1.0
    patterns = Patterns(*common)
    if teacher is not None:
        patterns = TeacherLabels(*common, teacher.noise)
    if model.channel is not None:
        targets = targets_of(model.channel, teacher)
        patterns = TeacherTargets(*common, teacher.noise, teacher.channel, targets)  # type: ignore[union-attr,arg-type]
    return Problem(weights, patterns.scaled(resolution))


@compiled
def _has_layers(prior: Prior) -> bool:
    return bool(prior.layers(jnp.ones(())))


def _has_one_branch(model: Model, spectrum: Rule | None) -> bool:
    """Return whether log ζ is quadratic and log ψ concave, with nothing else to break convexity.

    On the sphere the norm can move to the modes of small variance all at once, and a factor that
    holds the stabilities from both sides has a branch q = 0 beside another.
    """
    prior, factor = model.prior, model.factor
    if not defines(type(prior), "layers") or _has_layers(prior):
        return False
    if model.channel is not None:
        return model.channel.log_concave and not prior.on_sphere
    lower, *_, upper = panels(factor)
    one_sided = spectrum is None and (lower is None) != (upper is None)
    return (one_sided or not prior.on_sphere) and is_log_concave(factor)


def refuse_channel(problem: Problem, what: str) -> None:
    """Raise an error for a part of the theory that covers labels alone."""
    if (channel := problem.model.channel) is not None:
        raise ValueError(f"{what} is for factors, and does not cover {channel!r}.")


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
    allowed = f"positive and at most {_GREATEST_RESOLUTION}"
    given = parameter("resolution", resolution, allowed, lambda x: 0 < x <= _GREATEST_RESOLUTION)
    resolution = float(given)
    check_prior(model.prior)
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
        if not (is_traced(model.factor) or model.factor.closed_form):
            check_factor(model.factor)
    if model.prior.threshold_jump is not None and not limit:
        raise ValueError("h = inf is only available in theory.solve. Give a finite h.")
    wide, spectrum = cast(model, jnp.float64), spectrum_of(covariance, model.prior)
    problem = _assembled(wide, cast(teacher, jnp.float64), spectrum, resolution)
    if isinstance(problem.patterns, TeacherTargets):
        check_draws(problem.patterns.source, problem.patterns.targets)
    return dataclasses.replace(problem, one_branch=_has_one_branch(wide, spectrum))
