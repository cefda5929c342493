"""Potentials designed by gradient ascent on the SL threshold."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jaxsl.models.designed import SCALES, ShapedBarrier
from jaxsl.models.factors import Potential
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, parameter
from jaxsl.models.prior import Prior
from jaxsl.numerics.compiling import being_compiled, is_traced
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, succeeded, words
from jaxsl.theory.design.soft_threshold import (
    Iterate,
    Objective,
    Parameters,
    parameters_of,
    settle,
    with_parameters,
)
from jaxsl.theory.float64 import in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.sides.weights import unstretch
from jaxsl.theory.thresholds.along_curve import Sl

# The soft threshold is sharpened in these stages.
_SOFTNESS = (2e-2, 6e-3, 2e-3, 6e-4)
# Below this resolution the deepest ratios are wrong by tens of percent.
_TRAINING_RESOLUTION = 0.8
# Newton steps for the soft threshold at the start of a stage, and after a move.
_FIRST_STEPS, _LATER_STEPS = 30, 3
# A move changes the logs of the ratios by at most this much, in root mean square.
_HALVINGS, _LONGEST_MOVE = 10, 0.15
# A direction that moves the ratios by less than this share of the strongest is stretched no more.
_LEAST_EFFECT = 1e-2
_LOST = "the softened threshold was lost"


@dataclasses.dataclass(frozen=True)
class Design:
    """A designed potential.

    Attributes:
        factor: the potential, ready for `sample`.
        threshold: its SL threshold, from `theory.threshold`.
        initial_threshold: that of the start.
        history: the training's softened threshold after each step.
        converged: the training kept hold of its objective, and `threshold` is a solution. `reason`
            also says why the training stopped.
    """

    factor: Potential
    threshold: float
    initial_threshold: float
    history: np.ndarray
    converged: bool
    reason: str


def _whitening(effects: Array) -> Array:
    """A basis of the parameters in which each unit step changes the ratios alike.

    The terms of a potential nearly cancel, so in its own parameters the ascent would crawl.
    """
    squares, directions = jnp.linalg.eigh(effects.T @ effects / len(effects))
    return directions / jnp.sqrt(jnp.abs(squares) + _LEAST_EFFECT**2 * squares[-1])[None]


def _ascend(objective: Objective, now: Iterate, move: Parameters) -> Iterate | None:
    """The first of the move and its halves that raises the soft threshold."""
    move *= jnp.minimum(1, _LONGEST_MOVE / jnp.sqrt(jnp.mean((now.effects @ move) ** 2)))
    for _ in range(_HALVINGS):
        parameters = now.parameters + move
        if not Sl().vanishes(with_parameters(objective.problem, parameters)):
            new = settle(objective, parameters, now.root + now.sensitivity @ move, _LATER_STEPS)
            if new is not None and new.root[-1] > now.root[-1]:
                return new
        move /= 2
    return None


def _climb(objective: Objective, now: Iterate) -> Iterator[Iterate]:
    """Steps of L-BFGS, for as long as they gain."""
    optimizer = optax.chain(optax.scale_by_lbfgs(memory_size=30), optax.scale(-1.0))
    basis, update = _whitening(now.effects), eqx.filter_jit(optimizer.update)
    state = optimizer.init(now.parameters)
    while True:
        position = jnp.linalg.solve(basis, now.parameters)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes 32- and 64-bit counters
            move, state = update(-now.sensitivity[-1] @ basis, state, position)
        new = _ascend(objective, now, basis @ move)
        if new is None:
            return
        yield (now := new)


def _train(
    problem: Problem, n: float, root: Vector, steps: int, report: Callable[[float], None]
) -> tuple[list[Iterate], str]:
    """The iterate after each step, and why there are no more."""
    parameters = parameters_of(problem)
    trail: list[Iterate] = []
    for stage, softness in enumerate(_SOFTNESS, 1):
        objective = Objective(problem, jnp.float64(softness), jnp.float64(n))
        start = settle(objective, parameters, root, _FIRST_STEPS)
        if start is None:
            return trail, _LOST
        allowed = steps * stage // len(_SOFTNESS) - len(trail)
        for now in itertools.islice(_climb(objective, start), allowed):
            parameters, root = now.parameters, now.root
            trail.append(now)
            report(len(trail) / steps)
    return trail, "no step gained any more" if len(trail) < steps else f"it took all {steps} steps"


def _confirmed(problem: Problem, trail: list[Iterate]) -> tuple[Problem, Any, int]:
    """The problem at a late step whose true threshold can be found, that threshold, and the step.

    Training can run on to potentials so steep that the threshold's own search cannot follow.
    """
    step = len(trail)
    while True:
        trained = with_parameters(problem, trail[step - 1].parameters) if step else problem
        found = Sl().find(trained)
        if found.converged or not step:
            return trained, found, step
        step = step * 3 // 4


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
    n: int | None = None,
    start: Potential | None = None,
    steps: int = 120,
    report: Callable[[float], None] = lambda _: None,
) -> Design:
    """Train a potential to raise the SL threshold, by optax's L-BFGS on implicit gradients.

    Args:
        kappa: the hard margin that every sample has to meet.
        n: the number of binary weights that it is meant for. AMP is then kept well away from
            unstable while the last few are decided. That lowers the threshold, which is for
            N → ∞, and solves more chains at this N.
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
    if n is not None and not prior.discrete:
        raise ValueError("n is for binary weights. On the sphere, leave it out.")
    size = math.inf if n is None else count("n", n)
    steps, problem = count("steps", steps), make_problem(Model(prior, start), None, 1.0)
    found = None if Sl().vanishes(problem) else Sl().locate(problem)
    if found is None or not succeeded(found.status):
        status = Status.ALWAYS_PEAKED if found is None else found.status
        why = words(status).removeprefix("converged: ")
        return Design(start, np.nan, np.nan, np.empty(0), False, f"no SL threshold to raise: {why}")

    root, initial = jnp.delete(found.root, found.root.size - 2), found.value
    trail, why = _train(problem.scaled(_TRAINING_RESOLUTION), size, root, steps, report)
    trained, final, step = _confirmed(problem, trail)
    factor: Any = jax.tree.map(lambda x: np.asarray(x) if eqx.is_array(x) else x, trained.factor)
    reason = f"training stopped because {why}; the threshold {words(np.asarray(final._status))}"
    if step < len(trail):
        reason += f" at step {step}, which is kept, and not at step {len(trail)}"
    converged = bool(final.converged) and why != _LOST and (step > 0 or not trail)
    history = unstretch(np.array([now.root[-1] for now in trail[:step]]), np)
    return Design(factor, float(final.alpha), initial, history, converged, reason)
