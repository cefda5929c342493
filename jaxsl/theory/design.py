"""`design_potential`: potentials that are trained by gradient ascent on the SL threshold.

A good potential makes the SL ratio almost 1 at several depths, so the threshold has a kink wherever
two of them tie. The training therefore raises a soft threshold, which is the α at which a soft
maximum over the depths reaches 1. Its gradient in the potential's parameters is implicit, and the
soft maximum is sharpened in stages.
"""

import dataclasses
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxsl.backend.compiling import compiled, refuse_tracing
from jaxsl.models.factors import SCALES, Potential, ShapedBarrier
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, parameter
from jaxsl.models.prior import Prior
from jaxsl.numerics.roots import Halving, Linearized, Root, Vector, drive
from jaxsl.status import Status, succeeded, words
from jaxsl.theory.problem import Problem, State, in_float64, make_problem
from jaxsl.theory.thresholds.along_curve import SEARCHED_VARIANCE, Sl, greatest_depth
from jaxsl.theory.thresholds.kind import Threshold
from jaxsl.theory.tilted import StationaryCurve
from jaxsl.theory.weights_side import unstretch

Parameters = Float[Array, " parameters"]
# The soft maximum runs over these fractions of the greatest depth.
_DEPTHS = np.linspace(0, 1, 32)
# The deepest ratio is held this much under 1, so that no greater depth sets the true threshold.
_CLEARANCE = 0.03
# With k = N(1 − q) weights undecided, the ratio is multiplied by 1 + _CAUTION/(k + _FEWEST).
# Fitted: `python -m benchmarks.constants caution`.
_CAUTION, _FEWEST = 3.0, 0.25
# For a finite N, only this fraction of the depths counts. It ends near 1 − q = 1e-5. Ten times
# deeper, the ratio's derivative in the overlap is lost in the quadrature's error.
_FINITE_DEPTH = 0.85
# Newton's method stops at a step as short as the first number, whose square is about the error
# left. No step is longer than the second.
_TOLERANCE, _LONGEST_STEP = 1e-3, 0.3
# The soft threshold is sharpened in these stages.
_SOFTNESS = (2e-2, 6e-3, 2e-3, 6e-4)
# Below this resolution the deepest ratios are wrong by tens of percent.
_TRAINING_RESOLUTION = 0.8
# The soft threshold gets this many Newton steps at the start of a stage, and after a move.
_FIRST_STEPS, _LATER_STEPS = 30, 3
# A move is halved at most ten times. It changes the logs of the ratios by at most 0.15, in root
# mean square.
_HALVINGS, _LONGEST_MOVE = 10, 0.15
# A direction that moves the ratios by less than this fraction of the strongest is stretched no
# more.
_LEAST_EFFECT = 1e-2
# L-BFGS remembers this many steps.
_MEMORY = 30
_LOST = "the softened threshold was lost"


class Objective(NamedTuple):
    """The soft threshold of a problem.

    Attributes:
        softness: the temperature of the soft maximum over the logs of the ratios.
        n: the number of weights that the potential is meant for, which may be ∞.
    """

    problem: Problem
    softness: Array
    n: Array


class Iterate(NamedTuple):
    """A potential's parameters, with their soft threshold.

    Attributes:
        root: the unknowns of the saddle point, and then `stretch(α)`.
        sensitivity: the Jacobian of the root in the parameters.
        effects: the Jacobian of the log of each ratio in the parameters, as the root follows them.
    """

    parameters: Parameters
    root: Vector
    sensitivity: Array
    effects: Array


def _function(problem: Problem) -> PyTree:
    """Return the function of the problem's `Potential`, whose arrays are the parameters."""
    return problem.patterns.factor.fn  # type: ignore[attr-defined]


def _with_parameters(problem: Problem, parameters: Parameters) -> Problem:
    """Return the problem with these numbers in the arrays of its potential."""
    trainable, rest = eqx.partition(_function(problem), eqx.is_inexact_array)
    fn = eqx.combine(ravel_pytree(trainable)[1](parameters), rest)
    return eqx.tree_at(_function, problem, fn)


def _linearize(objective: Objective, parameters: Parameters, root: Vector) -> Linearized:
    """Return the soft threshold's equations and Jacobian, with the sensitivity and the effects.

    One reverse pass through each costly ratio serves all three derivatives.
    """

    def split(x: Vector) -> tuple[Problem, Array, State]:
        here = _with_parameters(objective.problem, x[root.size :])
        alpha = unstretch(x[root.size - 1])
        return here, alpha, here.state(alpha, x)

    def log_ratio(x: Vector, depth: Array) -> Array:
        here, alpha, state = split(x)
        curve = StationaryCurve(here, alpha, state.order)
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
    """Run Newton's method on the soft threshold's equations, for at most `steps` steps."""
    linearize = functools.partial(_linearize, objective, parameters)
    return drive(linearize, guess, Halving.at(guess, _LONGEST_STEP), _TOLERANCE, steps)


def _soft_threshold(
    objective: Objective, parameters: Parameters, root: Vector, steps: int
) -> Iterate | None:
    """Return the soft threshold, or None if this many Newton steps from `root` do not reach it."""
    found = _search(objective, parameters, root, jnp.int32(steps))
    return Iterate(parameters, found.value, *found.last.extra) if found.converged else None


@dataclasses.dataclass(frozen=True)
class Design:
    """A potential that was trained to raise the SL threshold.

    Attributes:
        factor: the potential, ready for `sample`.
        threshold: its SL threshold, from `theory.threshold`.
        initial_threshold: the SL threshold of the potential that the training started from.
        history: the training's softened threshold after each step.
        converged: whether the training never lost its objective, and `threshold` is a solution.
        reason: why the training stopped, and what the search for `threshold` found.
    """

    factor: Potential
    threshold: float
    initial_threshold: float
    history: np.ndarray
    converged: bool
    reason: str


def _whitening(effects: Array) -> Array:
    """Return a basis of the parameters in which each unit step changes the ratios alike.

    The terms of a potential nearly cancel, so in its own parameters the ascent would crawl.
    """
    squares, directions = jnp.linalg.eigh(effects.T @ effects / len(effects))
    return directions / jnp.sqrt(jnp.abs(squares) + _LEAST_EFFECT**2 * squares[-1])[None]


def _ascend(objective: Objective, now: Iterate, move: Parameters) -> Iterate | None:
    """Halve the move until it raises the soft threshold. Return the result, or None."""
    move *= jnp.minimum(1, _LONGEST_MOVE / jnp.sqrt(jnp.mean((now.effects @ move) ** 2)))
    for _ in range(_HALVINGS):
        parameters = now.parameters + move
        if not Sl().vanishes(_with_parameters(objective.problem, parameters)):
            new = _soft_threshold(
                objective, parameters, now.root + now.sensitivity @ move, _LATER_STEPS
            )
            if new is not None and new.root[-1] > now.root[-1]:
                return new
        move /= 2
    return None


def _climb(objective: Objective, now: Iterate) -> Iterator[Iterate]:
    """Yield steps of L-BFGS in the whitened basis, for as long as they gain.

    SciPy gives the directions, but `_ascend` takes the steps. A long move can lose the threshold
    altogether, so that a line search would have no value to work with.
    """
    basis = np.asarray(_whitening(now.effects))
    slope = np.asarray(now.sensitivity)[-1] @ basis
    move = slope / max(1.0, float(np.linalg.norm(slope)))
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    while (new := _ascend(objective, now, jnp.asarray(basis @ move))) is not None:
        yield new
        step = np.linalg.solve(basis, new.parameters - now.parameters)
        previous, slope = slope, np.asarray(new.sensitivity)[-1] @ basis
        change = previous - slope
        history.append((step, change))
        steps, changes = np.stack(history, axis=1)
        # The recursion starts from `scale` times the identity, and SciPy's from the identity.
        scale = step @ change / (change @ change)
        move = scale * scipy.optimize.LbfgsInvHessProduct(steps / scale, changes).matvec(slope)
        now = new


def _train(
    problem: Problem, n: float, root: Vector, steps: int, report: Callable[[float], None]
) -> tuple[list[Iterate], str]:
    """Return the iterate after each step of the training, and the reason that it stopped."""
    parameters = ravel_pytree(eqx.filter(_function(problem), eqx.is_inexact_array))[0]
    trail: list[Iterate] = []
    for stage, softness in enumerate(_SOFTNESS, 1):
        objective = Objective(problem, jnp.float64(softness), jnp.float64(n))
        start = _soft_threshold(objective, parameters, root, _FIRST_STEPS)
        if start is None:
            return trail, _LOST
        allowed = steps * stage // len(_SOFTNESS) - len(trail)
        for now in itertools.islice(_climb(objective, start), allowed):
            parameters, root = now.parameters, now.root
            trail.append(now)
            report(len(trail) / steps)
    return trail, "no step gained any more" if len(trail) < steps else f"it took all {steps} steps"


def _confirmed(problem: Problem, trail: list[Iterate]) -> tuple[Problem, Threshold, int]:
    """Return the problem at a late step whose true threshold is found, that result, and the step.

    Training can run on to potentials so steep that the threshold's own search fails.
    """
    step = len(trail)
    while True:
        trained = _with_parameters(problem, trail[step - 1].parameters) if step else problem
        found = Sl().find(trained)
        if found.converged or not step:
            return trained, found, step
        step = step * 3 // 4


def _first_potential(prior: Prior, kappa: float) -> Potential:
    """Return a plain barrier to start from. With discrete weights its power must stay above 1."""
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
    """Train a potential to raise the SL threshold, by L-BFGS on implicit gradients.

    Args:
        kappa: the hard margin that every sample has to meet.
        n: the number of binary weights that the potential is meant for. AMP is then kept well away
            from instability while the last few are decided. That lowers the threshold, which is for
            N → ∞, and solves more chains at this N.
        start: a `Potential` whose `fn` has array leaves, to train those in place of the built-in
            family. It keeps its own margin.
        steps: the most steps to take.
        report: is called after each step, with the fraction of the steps that are done.
    """
    message = "design_potential runs a training loop, so it cannot be traced."
    refuse_tracing((prior, kappa, start), message)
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
    found = Sl().locate(problem)
    if int(found.status) == Status.ALWAYS_PEAKED or not succeeded(found.status):
        why = words(found.status).removeprefix("converged: ")
        return Design(start, np.nan, np.nan, np.empty(0), False, f"no SL threshold to raise: {why}")

    root, initial = jnp.delete(found.root, found.root.size - 2), found.value
    trail, why = _train(problem.scaled(_TRAINING_RESOLUTION), size, root, steps, report)
    trained, final, step = _confirmed(problem, trail)
    factor = jax.tree.map(lambda x: np.asarray(x) if eqx.is_array(x) else x, trained.factor)
    reason = f"training stopped because {why}; the threshold {words(np.asarray(final._status))}"
    if step < len(trail):
        reason += f" at step {step}, which is kept, and not at step {len(trail)}"
    converged = bool(final.converged) and why != _LOST and (step > 0 or not trail)
    history = unstretch(np.array([now.root[-1] for now in trail[:step]]), np)
    return Design(factor, float(final.alpha), initial, history, converged, reason)
