"""`solve`, `branches` and `stability_density`: the typical solutions at one load."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.models.covariance import Covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.theory.broken import density, frozen
from jaxsl.theory.broken.saddle import broken_saddle, check_covered, stacked
from jaxsl.theory.broken.search import Breaking, checked
from jaxsl.theory.dilution.limit import solve_limit
from jaxsl.theory.float64 import as_float64, in_float64, numbers_of
from jaxsl.theory.problem import Problem, make_problem, refuse_channel
from jaxsl.theory.sides.order import Order
from jaxsl.theory.symmetric.density import densities
from jaxsl.theory.symmetric.free_entropy import as_order, starting_point
from jaxsl.theory.symmetric.listing import list_branches
from jaxsl.theory.symmetric.saddle import SaddlePoint, solve_problem


@in_float64
def solve(
    model: Model,
    alpha: ArrayLike,
    teacher: Teacher | None = None,
    *,
    start: SaddlePoint | Order | ArrayLike | None = None,
    covariance: Covariance = None,
    resolution: float = 1.0,
    rsb: Breaking = 0,
) -> SaddlePoint:
    """The saddle point at the load α, which may be an array.

    It is differentiable in α and in every numeric parameter of the model and the teacher.

    Args:
        teacher: the source of the labels; None for random ones. A channel needs one with a channel.
        start: where two symmetric branches exist, an earlier symmetric result, its `.order`, or a
            q/Q to start from. By default the branch is the dominant one; with a teacher it is
            the one connected to α = 0, which message passing reaches.
        covariance: of the patterns: a matrix, or a vector of variances in equal shares. A prior
            other than `Spherical` or `Gaussian` needs a diagonal one.
        resolution: multiplies the number of quadrature nodes.
        rsb: the steps of replica symmetry breaking, or "full" for as many as move the answer.
            Steps that gain nothing repeat the last overlap, and have size 1. With breaking it can
            be differentiated, but not traced by `jit` or `vmap`.
    """
    problem = make_problem(model, teacher, resolution, covariance, True)
    load = as_float64("alpha", alpha, 0)
    guess: Any = start.order if isinstance(start, SaddlePoint) else start
    if problem.prior.threshold_jump is not None and not checked(rsb):
        return solve_limit(problem, load)
    if guess is not None:
        given = isinstance(guess, Order)
        guess = as_order(problem, guess) if given else as_float64("start", guess, 0)
        guess = starting_point(*constant((problem, load, guess)))
    if not (rsb := checked(rsb)):
        return solve_problem(problem, load, guess)
    check_covered(problem)
    points = [broken_saddle(problem, one, rsb, guess) for one in load.ravel()]
    return stacked(points, load.shape, 0 if rsb == "full" else int(rsb))


@in_float64
def branches(
    model: Model,
    alpha: ArrayLike,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
) -> list[SaddlePoint]:
    """Return every replica-symmetric saddle point at one load α, each like a result of `solve`.

    The dominant one comes first, then the metastable ones, and then the unstable ones, as each
    one's `stability` says. The teacher alone is among them if the prior gives it mass, and the
    single point w = 0 comes last if it does. The list is empty beyond the capacity.

    The results have derivatives. Their number varies, so `jit` and `vmap` are refused.
    """
    problem = make_problem(model, teacher, resolution, covariance)
    load = as_float64("alpha", alpha, 0)
    if load.ndim:
        raise ValueError(
            "branches takes one load, since their number depends on it. Loop over them."
        )
    return list_branches(problem, load, *numbers_of((problem, load), "theory.branches"))


def _broken_density(problem: Problem, alpha: Array, s: Array, rsb: Breaking) -> Array:
    point = broken_saddle(problem, alpha, rsb, None)
    if point._levels is not None:
        return density.densities(problem, point._levels, s)
    problem = frozen.powered(problem, point.sizes[0]) if point.sizes.size else problem
    return densities(problem, point._order.overlaps, s)


@in_float64
def stability_density(
    model: Model,
    alpha: ArrayLike,
    s: ArrayLike,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
    rsb: Breaking = 0,
) -> Array:
    """The density of the stabilities of a sample. α and s broadcast.

    It is 0 off the factor's support, and NaN if there is no saddle point. `rsb` is as for `solve`.
    """
    problem = make_problem(model, teacher, resolution, covariance)
    load = as_float64("alpha", alpha, 0)
    refuse_channel(problem, "stability_density")
    places = jnp.asarray(s, jnp.float64)
    if not (rsb := checked(rsb)):
        return densities(problem, solve_problem(problem, load)._order.overlaps, places)
    check_covered(problem)
    rows = jnp.stack([_broken_density(problem, one, places.ravel(), rsb) for one in load.ravel()])
    return rows[tuple(np.arange(x.size).reshape(x.shape) for x in (load, places))]
