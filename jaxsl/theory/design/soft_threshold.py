"""A smooth stand-in for the SL threshold, with its implicit derivative in a potential's parameters.

A good potential makes the SL ratio almost 1 at several depths, so the threshold has a kink wherever
two of them tie. The stand-in is the α at which a soft maximum over the depths reaches 1.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.newton import Halving, Linearized, Root, Vector, drive
from jaxsl.theory.problem import Problem, State
from jaxsl.theory.sides.weights import unstretch
from jaxsl.theory.thresholds.along_curve import SEARCHED_VARIANCE, greatest_depth
from jaxsl.theory.tilted.curve import Curve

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
