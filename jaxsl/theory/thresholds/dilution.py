"""The dilution h_c at which replica symmetry breaks (Lage-Castellanos et al., arXiv 1209.5941)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.models.diluted import Diluted
from jaxsl.models.factor import Factor
from jaxsl.models.factors import Margin
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.models.parameters import positive
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, first_of, or_nan
from jaxsl.theory.float64 import as_float64, elementwise, in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.solved import Solved
from jaxsl.theory.symmetric.branch import (
    inside,
    solvable_alpha,
    stationarity,
    walk_from_rest,
    why_ended,
)
from jaxsl.theory.symmetric.order import to_order
from jaxsl.theory.symmetric.saddle import generalization_error, quadrature_fails, suspect
from jaxsl.theory.symmetric.stability import replicon
from jaxsl.theory.thresholds.kind import Located
from jaxsl.theory.thresholds.tracing import Line, trace

# h_c is looked for up to here.
_GREATEST_DILUTION = 1e7


class CriticalDilution(Solved):
    """The least h at which the replicon vanishes, with the overlaps and the error there."""

    h: Any
    overlap: Any
    teacher_overlap: Any
    generalization_error: Any


@dataclasses.dataclass(frozen=True)
class DilutionBoundary:
    """The line h_c(α), with its slope dh/dα. `reason` says where and why it ends."""

    alpha: np.ndarray
    h: np.ndarray
    slope: np.ndarray
    converged: bool
    reason: str


def _equations(parameters: tuple[Problem, Array], root: Vector) -> Vector:
    """A root is the branch's coordinates, and then log(1 + h)."""
    problem, alpha = parameters[0].deformed(jnp.expm1(root[-1])), parameters[1]
    order = to_order(problem, root)
    return jnp.append(stationarity(problem, alpha, order), replicon(problem, alpha, order))


@compiled
def _too_coarse(problem: Problem, alpha: Array, root: Vector) -> Array:
    problem = problem.deformed(jnp.expm1(root[-1]))
    return quadrature_fails(problem, alpha, to_order(problem, root))


@compiled
def _locate(problem: Problem, alpha: Array) -> Located:
    alpha = solvable_alpha(problem, alpha)
    walk, unstable = walk_from_rest(
        problem.deformed(jnp.array(_GREATEST_DILUTION)), alpha, replicon
    )
    status = first_of(
        (unstable, Status.UNSTABLE_UNDILUTED),
        (walk.ending == int(Status.ARRIVED), Status.NEVER),
        (walk.ending != int(Status.EVENT), why_ended(problem, walk)),
    )
    coarse = suspect(problem, status) & _too_coarse(problem, alpha, walk.point)
    return Located(walk.point, jnp.where(coarse, int(Status.QUADRATURE), status))


@compiled
def _with_derivatives(problem: Problem, alpha: Array, found: Located) -> CriticalDilution:
    root = implicit(_equations, (problem, solvable_alpha(problem, alpha)), found.root)
    order = to_order(problem, root)
    error = generalization_error(problem, order.teacher_overlap)
    values = jnp.expm1(root[-1]), order.overlap, order.teacher_overlap, error
    return CriticalDilution(found.status, *or_nan(found.status, values))


def _problem(
    p: ArrayLike, teacher: Teacher | None, factor: Factor | None, resolution: float
) -> Problem:
    return make_problem(
        Model(Diluted(0.0, p), Margin(0.0) if factor is None else factor), teacher, resolution
    )


@in_float64
def critical_dilution(
    p: ArrayLike,
    alpha: ArrayLike,
    teacher: Teacher | None = None,
    *,
    factor: Factor | None = None,
    resolution: float = 1.0,
) -> CriticalDilution:
    """The h at which `Diluted(h, p)` breaks replica symmetry, at the load α or an array of them.

    It is differentiable in p, α, the teacher and the factor, which is `Margin(0)` by default.
    """
    problem = _problem(p, teacher, factor, resolution)
    return elementwise(
        lambda alpha: _with_derivatives(problem, alpha, _locate(*constant((problem, alpha)))),
        as_float64("alpha", alpha, 0),
    )


class _DilutionLine(Line):
    problem: Problem

    def locate(self, parameter: float) -> Located:
        return _locate(self.problem, jnp.float64(parameter))

    def residual(self, parameter: Array, root: Vector, status: Array) -> Vector:
        return _equations((self.problem, parameter), root)

    def resolved(self, parameter: Array, root: Vector) -> Array:
        return inside(self.problem, root) & (root[-1] > 0)

    def confirms(self, parameter: float, root: Vector) -> bool:
        return not _too_coarse(self.problem, jnp.float64(parameter), root)


@in_float64
def dilution_boundary(
    p: float,
    start: float,
    stop: float,
    teacher: Teacher | None = None,
    *,
    factor: Factor | None = None,
    points: int = 30,
    resolution: float = 1.0,
) -> DilutionBoundary:
    """Trace h_c as α goes from `start` to `stop`, as `phase_boundary` traces a threshold."""
    ends = float(positive("start", start)), float(positive("stop", stop))
    return DilutionBoundary(
        *trace(_DilutionLine(_problem(p, teacher, factor, resolution)), *ends, points)
    )
