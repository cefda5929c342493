"""A smooth stand-in for the SL threshold, with its implicit derivative in a potential's parameters.

A good potential makes the SL ratio almost 1 at several depths, so the threshold has a kink wherever
two of them tie. The stand-in is the α at which a soft maximum over the depths reaches 1.

Potentials designed by gradient ascent on the SL threshold.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxsl.backend.compiling import being_compiled, compiled, is_traced
from jaxsl.models.designed import SCALES, ShapedBarrier
from jaxsl.models.factors import Potential
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, parameter
from jaxsl.models.prior import Prior
from jaxsl.numerics.roots import Halving, Linearized, Root, Vector, drive
from jaxsl.status import Status, succeeded, words
from jaxsl.theory.problem import Problem, State, in_float64, make_problem
from jaxsl.theory.thresholds.along_curve import SEARCHED_VARIANCE, Sl, greatest_depth
from jaxsl.theory.tilted import Curve
from jaxsl.theory.weights_side import unstretch

Parameters = Float[Array, " parameters"]
# Shares of the greatest depth.
_DEPTHS = np.linspace(0, 1, 32)
# The deepest ratio is held this much under 1, so that the threshold is not set out of sight.
_CLEARANCE = 0.03
# With k = N(1 − q) weights undecided, the ratio is multiplied by 1 + _CAUTION/(k + _FEWEST).
# Fitted: `python -m benchmarks.constants caution`.
_CAUTION, _FEWEST = 3.0, 0.25
# For a finite N, the share of the depths that is looked at. It ends near 1 − q = 1e-5. Ten times
# deeper, the ratio's derivative in the overlap is lost in the quadrature.
_FINITE_DEPTH = 0.85
# Newton's last step, whose square is about the error left, and its longest.
_TOLERANCE, _LONGEST_STEP = 1e-3, 0.3


class Objective(NamedTuple):
    """Whose threshold is softened, by how much, and for how many weights, which may be ∞."""

    problem: Problem
    softness: Array
    n: Array


class Iterate(NamedTuple):
    """Parameters, with the root (the unknowns, `stretch(α)`) of their soft threshold."""

    parameters: Parameters
    root: Vector
    sensitivity: Array  # of the root to the parameters
    effects: Array  # of the parameters on the log of each ratio, as the root follows them


def parameters_of(problem: Problem) -> Parameters:
    """The trainable numbers of the problem's `Potential`."""
    potential: Any = problem.factor
    return ravel_pytree(eqx.filter(potential.fn, eqx.is_inexact_array))[0]


def with_parameters(problem: Problem, parameters: Parameters) -> Problem:
    """The problem with these in place of `parameters_of(problem)`."""
    potential: Any = problem.factor
    trainable, rest = eqx.partition(potential.fn, eqx.is_inexact_array)
    fn = eqx.combine(ravel_pytree(trainable)[1](parameters), rest)
    return eqx.tree_at(lambda p: p.patterns.factor.fn, problem, fn)


def _linearize(objective: Objective, parameters: Parameters, root: Vector) -> Linearized:
    """The equations of the soft threshold, with the sensitivity and the effects of `Iterate`.

    One reverse pass through each costly ratio serves all three.
    """

    def split(x: Vector) -> tuple[Problem, Array, State]:
        here = with_parameters(objective.problem, x[root.size :])
        alpha = unstretch(x[root.size - 1])
        return here, alpha, here.state(alpha, x)

    def log_ratio(x: Vector, depth: Array) -> Array:
        here, alpha, state = split(x)
        curve = Curve(here, alpha, state.order)
        ratio, point = curve.rise(depth)
        undecided = 1 - point.overlap / curve.order.square + _FEWEST / objective.n
        caution = _CAUTION / objective.n / undecided
        return jnp.log(jnp.maximum(ratio * (1 + caution), 1e-3))

    x = jnp.concatenate([root, parameters])
    here, _, state = split(x)
    deepest = greatest_depth(here, state.order.overlaps)
    deepest *= jnp.where(jnp.isinf(objective.n), 1, _FINITE_DEPTH)
    logs, slopes = jax.lax.map(lambda d: jax.value_and_grad(log_ratio)(x, d), _DEPTHS * deepest)
    logs = logs.at[-1].add(_CLEARANCE)
    soft = objective.softness * jax.nn.logsumexp(logs / objective.softness)
    rows, values = jax.jacfwd(lambda x: (split(x)[2].residual,) * 2, has_aux=True)(x)
    jacobian = jnp.vstack([rows, jax.nn.softmax(logs / objective.softness) @ slopes])
    sensitivity = -jnp.linalg.solve(jacobian[:, : root.size], jacobian[:, root.size :])
    effects = slopes[:, : root.size] @ sensitivity + slopes[:, root.size :]
    # Near capacity the ratios are rounding error, which has roots of its own.
    sound = (state.free_fraction > SEARCHED_VARIANCE) & jnp.isfinite(effects).all()
    residual = jnp.where(sound, jnp.append(values, soft), jnp.nan)
    return Linearized(residual, jacobian[:, : root.size], (sensitivity, effects))


@compiled
def _search(objective: Objective, parameters: Parameters, guess: Vector, steps: Array) -> Root:
    linearize = functools.partial(_linearize, objective, parameters)
    return drive(linearize, guess, Halving.at(guess, _LONGEST_STEP), _TOLERANCE, steps)


def settle(
    objective: Objective, parameters: Parameters, root: Vector, steps: int
) -> Iterate | None:
    """The soft threshold, by at most this many Newton steps from a guess, or else None."""
    found = _search(objective, parameters, root, jnp.int32(steps))
    return Iterate(parameters, found.value, *found.last.extra) if found.converged else None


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
