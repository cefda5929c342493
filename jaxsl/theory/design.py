"""Potentials designed by gradient ascent on the SL threshold."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxsl.models.designed import SCALES, ShapedBarrier
from jaxsl.models.factors import Potential
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, is_traced, parameter
from jaxsl.models.prior import Prior
from jaxsl.numerics.newton import Vector
from jaxsl.theory.branch import stationarity, to_order
from jaxsl.theory.compiling import being_compiled, compiled
from jaxsl.theory.precision import in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.status import Status, succeeded, words
from jaxsl.theory.thresholds import find_threshold, vanishes
from jaxsl.theory.tilted import Curve
from jaxsl.theory.tilted_conditions import Sl, greatest_depth, rise

# A good potential makes the SL ratio almost 1 at several depths, so the threshold has a kink
# wherever two of them tie. Training sees a soft maximum over these depths, sharpened in stages.
_DEPTHS = np.linspace(0, 1, 24) ** 1.3
# The coarser quadrature of the training resolves 1 − q over this share of the greatest depth.
_RESOLVED = 0.85
_SOFTNESS = (2e-2, 4e-3, 1e-3)
_TRAINING_RESOLUTION = 0.6
# Newton's last step on the soft threshold. The error left is about its square.
_TOLERANCE, _NEWTON_STEPS = 1e-3, 5
_HALVINGS, _LONGEST_MOVE = 6, 1.0


@dataclasses.dataclass(frozen=True)
class Design:
    """A designed potential.

    Attributes:
        factor: the potential, ready for `sample`.
        threshold, initial_threshold: its SL threshold and that of the start, both from `threshold`.
        history: the softened threshold after each step.
        converged: `threshold` is a solution. `reason` also says why the training stopped.
    """

    factor: Potential
    threshold: float
    initial_threshold: float
    history: np.ndarray
    converged: bool
    reason: str


class _Iterate(NamedTuple):
    """Parameters, with the root (branch coordinates, log(1 + α)) of their soft threshold."""

    parameters: Vector
    root: Vector
    sensitivity: Array  # of the root to the parameters


def _with_parameters(problem: Problem, parameters: Vector) -> Problem:
    potential: Any = problem.model.factor
    trainable, rest = eqx.partition(potential.fn, eqx.is_inexact_array)
    fn = eqx.combine(ravel_pytree(trainable)[1](parameters), rest)
    return eqx.tree_at(lambda p: p.model.factor.fn, problem, fn)


@compiled
def _newton_step(
    problem: Problem, parameters: Vector, root: Vector, softness: Array
) -> tuple[Vector, Array]:
    """A Newton step on the root, and its implicit derivative in the parameters.

    One reverse pass through the costly ratios serves both.
    """

    def split(x: Vector) -> tuple[Problem, Array, Any]:
        here = _with_parameters(problem, x[root.size :])
        return here, jnp.expm1(x[root.size - 1]), to_order(here, x)

    def soft_maximum(x: Vector) -> Array:
        here, alpha, order = split(x)
        curve, deepest = (
            Curve(here, alpha, order),
            jax.lax.stop_gradient(greatest_depth(here, order)),
        )
        ratios = jax.lax.map(lambda depth: rise(curve, depth)[0], _RESOLVED * _DEPTHS * deepest)
        return softness * jax.nn.logsumexp((ratios - 1) / softness)

    x = jnp.concatenate([root, parameters])
    value, gradient = jax.value_and_grad(soft_maximum)(x)
    rows, values = jax.jacfwd(lambda x: (stationarity(*split(x)),) * 2, has_aux=True)(x)
    jacobian = jnp.vstack([rows, gradient])
    targets = jnp.column_stack([jnp.append(values, value), jacobian[:, root.size :]])
    solved = -jnp.linalg.solve(jacobian[:, : root.size], targets)
    return solved[:, 0], solved[:, 1:]


def _settle(problem: Problem, parameters: Vector, root: Vector, softness: float) -> _Iterate | None:
    """The soft threshold near a guess, or None if there is none."""
    for _ in range(_NEWTON_STEPS):
        step, sensitivity = _newton_step(problem, parameters, root, jnp.float64(softness))
        if not (jnp.isfinite(sensitivity).all() and jnp.abs(step).max() < 1):
            return None
        root += step
        if jnp.abs(step).max() < _TOLERANCE:
            return _Iterate(parameters, root, sensitivity)
    return None


def _ascend(problem: Problem, now: _Iterate, move: Vector, softness: float) -> _Iterate | None:
    """The first of the move and its halves that raises the soft threshold."""
    move *= jnp.minimum(1, _LONGEST_MOVE / jnp.abs(move).max())
    for _ in range(_HALVINGS):
        parameters = now.parameters + move
        if not vanishes(_with_parameters(problem, parameters), "sl"):
            new = _settle(problem, parameters, now.root + now.sensitivity @ move, softness)
            if new is not None and new.root[-1] > now.root[-1]:
                return new
        move /= 2
    return None


def _train(
    problem: Problem, parameters: Vector, root: Vector, steps: int, report: Callable[[float], None]
) -> tuple[Vector, list[float], str]:
    optimizer = optax.chain(optax.scale_by_lbfgs(memory_size=30), optax.scale(-1.0))
    update, stalled = eqx.filter_jit(optimizer.update), False
    history: list[float] = []
    for stage, softness in enumerate(_SOFTNESS):
        now, state = _settle(problem, parameters, root, softness), optimizer.init(parameters)
        while now is not None and len(history) < steps * (stage + 1) / len(_SOFTNESS):
            parameters, root = now.parameters, now.root
            move, state = update(-now.sensitivity[-1], state, parameters)
            now = _ascend(problem, now, move, softness)
            history.append(float(jnp.expm1(root[-1] if now is None else now.root[-1])))
            report(len(history) / steps)
        stalled = now is None
        if now is not None:
            parameters, root = now.parameters, now.root
    return (
        parameters,
        history,
        "no step gained any more" if stalled else f"it took all {steps} steps",
    )


def _first_potential(prior: Prior, kappa: float) -> Potential:
    """A plain barrier. With discrete weights its power has to stay above 1."""
    least, power = (1.0, 1.5) if prior.discrete else (0.0, 0.2)
    coefficients = [np.log(power - least), 0.0, *[0.0] * len(SCALES)]
    return Potential(ShapedBarrier(coefficients, SCALES, least, kappa), kappa=kappa)


@in_float64
def design_potential(
    prior: Prior,
    kappa: float = 0.0,
    *,
    start: Potential | None = None,
    steps: int = 90,
    report: Callable[[float], None] = lambda _: None,
) -> Design:
    """Train a potential to raise the SL threshold, by optax's L-BFGS on implicit gradients.

    Args:
        kappa: the hard margin that every sample has to meet.
        start: a `Potential` whose `fn` has array leaves, to train those in place of the built-in
            family. It keeps its own margin.
        steps: the most steps to take.
        report: called after each step, with the share of the steps done.
    """
    if is_traced(prior, kappa, start) or being_compiled():
        raise TypeError("design_potential runs a training loop, so it cannot be traced.")
    start = _first_potential(prior, float(parameter("kappa", kappa))) if start is None else start
    if not (
        isinstance(start, Potential) and any(map(eqx.is_inexact_array, jax.tree.leaves(start.fn)))
    ):
        raise TypeError(
            "start must be a Potential whose fn is an equinox.Module with array leaves."
        )
    steps, problem = count("steps", steps), make_problem(Model(prior, start), None, 1.0)
    found = None if vanishes(problem, "sl") else Sl().locate(problem)
    if found is None or not succeeded(found.status):
        why = words(Status.ALWAYS_PEAKED if found is None else found.status).removeprefix(
            "converged: "
        )
        return Design(start, np.nan, np.nan, np.empty(0), False, f"no SL threshold to raise: {why}")

    first = ravel_pytree(eqx.filter(problem.model.factor.fn, eqx.is_inexact_array))[0]  # type: ignore[attr-defined]
    root, initial = jnp.delete(found.root, found.root.size - 2), float(jnp.expm1(found.root[-1]))
    parameters, history, why = _train(
        problem.scaled(_TRAINING_RESOLUTION), first, root, steps, report
    )
    trained = _with_parameters(problem, parameters)
    final = find_threshold(trained, "sl")
    factor: Any = jax.tree.map(
        lambda x: np.asarray(x) if eqx.is_array(x) else x, trained.model.factor
    )
    reason = f"training stopped because {why}; the threshold {words(np.asarray(final._status))}"
    return Design(
        factor, float(final.alpha), initial, np.array(history), bool(final.converged), reason
    )
