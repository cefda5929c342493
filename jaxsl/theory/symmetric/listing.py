"""Every branch as a result of its own: at one load, or along all loads for a plot."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.status import Status, gave_up
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.measure import zero_alone
from jaxsl.theory.symmetric.saddle import SaddlePoint, choose, find_saddles, measure


def _zero(problem: Problem, alpha: Array) -> SaddlePoint:
    """Return the single point w = 0 as a result. Its sign is a coin toss on a fresh pattern."""
    zero, taught = jnp.zeros(()), problem.teacher is not None
    return SaddlePoint(
        jnp.int32(Status.ZERO_ALONE),
        overlap=zero,
        free_entropy=zero_alone(problem, alpha),
        replicon=zero + 1,
        gamma_1=zero + jnp.nan,
        gamma_2=zero,
        teacher_overlap=zero if taught else None,
        generalization_error=zero + 0.5 if taught else None,
        self_overlap=zero,
        entropy=zero if problem.prior.discrete else None,
    )


def list_branches(problem: Problem, alpha: Array, fixed: Problem, load: Array) -> list[SaddlePoint]:
    """Return the results of `branches`. `fixed` and `load` are the first two, without derivatives."""
    chosen, found = find_saddles(fixed, load, None)
    failure = chosen.status, jnp.append(chosen.coordinates, 0)
    phi, stable = np.asarray(found.free_entropy), np.asarray(found.stable)
    places = sorted(
        np.flatnonzero(np.isfinite(phi)), key=lambda k: (k != found.dominant, ~stable[k], -phi[k])
    )
    points = [measure(problem, alpha, choose(found, jnp.asarray(k), failure)) for k in places]
    if gave_up(chosen.status) and not points:  # an empty list would pass for "beyond capacity"
        points = [measure(problem, alpha, chosen)]
    return points + ([_zero(problem, alpha)] if zero_alone(fixed, load) > -np.inf else [])
