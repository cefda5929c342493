"""Every branch as a result of its own: at one load, or along all loads for a plot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.status import Status, gave_up
from jaxsl.theory.float64 import as_float64, in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.symmetric.measure import zero_alone
from jaxsl.theory.symmetric.saddle import SaddlePoint, choose, find_saddles, measure

STABILITIES = "dominant", "metastable", "unstable"


class Sampled(NamedTuple):
    """Every saddle point at each of some loads, with a row for each piece of the curves.

    `stability` indexes `STABILITIES`. Where a piece has no point, it is −1 and the rest is NaN.
    """

    overlap: np.ndarray
    free_entropy: np.ndarray
    stability: np.ndarray


@in_float64
def along_loads(
    model: Model, loads: np.ndarray, teacher: Teacher | None, covariance: Any
) -> Sampled:
    """Return every branch at these loads, for a figure. The quadrature is not checked."""
    problem = make_problem(model, teacher, 1.0, covariance)
    found = jax.device_get(find_saddles(problem, as_float64("alpha", loads, 0), None)[1])
    at, place = np.nonzero(np.isfinite(found.free_entropy))
    pieces, row = np.unique(found.piece[at, place], return_inverse=True)
    kinds = np.where(place == found.dominant[at], 0, np.where(found.stable[at, place], 1, 2))
    table = np.full((3, len(pieces), len(loads)), np.nan)
    table[:, row, at] = found.overlaps.overlap[at, place], found.free_entropy[at, place], kinds
    return Sampled(table[0], table[1], np.nan_to_num(table[2], nan=-1).astype(int))


def _zero(problem: Problem, alpha: Array) -> SaddlePoint:
    """Return the single point w = 0 as a result. Its sign is a coin toss on a fresh pattern."""
    zero, taught = jnp.zeros(()), problem.teacher is not None
    order = {"overlap": zero, "self_overlap": zero, "teacher_overlap": zero if taught else None}
    stability = {"replicon": zero + 1, "gamma_1": zero + jnp.nan, "gamma_2": zero}
    values = {"free_entropy": zero_alone(problem, alpha), **order, **stability}
    error, entropy = zero + 0.5 if taught else None, zero if problem.prior.discrete else None
    status = jnp.int32(Status.ZERO_ALONE)
    return SaddlePoint(status, **values, generalization_error=error, entropy=entropy)


def list_branches(problem: Problem, alpha: Array, fixed: Problem, load: Array) -> list[SaddlePoint]:
    """Return the results of `branches`. `fixed` and `load` are the first two, without
    derivatives."""
    chosen, found = find_saddles(fixed, load, None)
    failure = chosen.status, jnp.append(chosen.coordinates, 0)
    phi, stable = np.asarray(found.free_entropy), np.asarray(found.stable)
    places = np.lexsort((-phi, ~stable, np.arange(len(phi)) != int(found.dominant)))
    places = places[np.isfinite(phi[places])]
    points = [measure(problem, alpha, choose(found, jnp.asarray(k), failure)) for k in places]
    if gave_up(chosen.status) and not points:  # an empty list would pass for "beyond capacity"
        points = [measure(problem, alpha, chosen)]
    return points + ([_zero(problem, alpha)] if zero_alone(fixed, load) > -np.inf else [])
