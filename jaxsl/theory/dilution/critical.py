"""The dilution h_c at which replica symmetry breaks (Lage-Castellanos et al., arXiv 1209.5941)."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.models.diluted import Diluted
from jaxsl.models.factor import Factor
from jaxsl.models.factors import Margin
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.models.parameters import positive
from jaxsl.models.priors import Spherical
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.continuation import Place, follow
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, first_of, or_nan, succeeded
from jaxsl.theory.float64 import as_float64, elementwise, in_float64
from jaxsl.theory.problem import Problem, State, make_problem
from jaxsl.theory.sides.weights import stretch, unstretch
from jaxsl.theory.solved import Solved
from jaxsl.theory.symmetric.saddle import find_saddles, is_suspect, quadrature_fails
from jaxsl.theory.symmetric.selection import why_ended
from jaxsl.theory.thresholds.along_branch import on_branch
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


def _at(problem: Problem, alpha: Array, root: Vector) -> tuple[Problem, Place, State]:
    """Return the problem at the h of a root, which ends with `stretch(h)`, and its equations."""
    problem = eqx.tree_at(lambda one: one.prior.h, problem, unstretch(root[-1]))
    place, state = on_branch(problem, alpha, root, jnp.array(False))
    return problem, place._replace(event=state.replicon), state


def _equations(parameters: tuple[Problem, Array], root: Vector) -> Vector:
    place = _at(*parameters, root)[1]
    return jnp.append(place.residual, place.event)


@compiled
def _too_coarse(problem: Problem, alpha: Array, root: Vector) -> Array:
    problem, _, state = _at(problem, alpha, root)
    return quadrature_fails(problem, alpha, root, state)


@compiled
def _locate(problem: Problem, alpha: Array) -> Located:
    """Follow the plain sphere's saddle point as h grows, until its replicon vanishes."""
    sphere = problem.with_model(Model(Spherical(), problem.factor))
    chosen, found = find_saddles(sphere, alpha, None)
    start = jnp.append(chosen.coordinates, 0)
    heading, last = jnp.zeros_like(start).at[-1].set(1), stretch(_GREATEST_DILUTION)
    walk = follow(lambda x: _at(problem, alpha, x)[1], start, heading, last, event_tolerance=1e-10)
    status = first_of(
        (~succeeded(chosen.status), chosen.status),
        (found.states.replicon[found.reached] < 0, Status.UNSTABLE_UNDILUTED),
        (walk.ending == int(Status.ARRIVED), Status.NEVER),
        (
            walk.ending != int(Status.EVENT),
            why_ended(_at(problem, alpha, walk.point)[0], walk.point),
        ),
    )
    coarse = is_suspect(problem, status) & _too_coarse(problem, alpha, walk.point)
    return Located(walk.point, jnp.where(coarse, int(Status.QUADRATURE), status))


@compiled
def _with_derivatives(problem: Problem, alpha: Array, found: Located) -> CriticalDilution:
    root = implicit(_equations, (problem, alpha), found.root)
    overlaps = _at(problem, alpha, root)[2].order.overlaps
    m = None if problem.teacher is None else overlaps.teacher_overlap
    error = problem.patterns.generalization_error(overlaps)
    values = unstretch(root[-1]), overlaps.overlap, m, error
    return CriticalDilution(found.status, *or_nan(found.status, values))


def _problem(
    p: ArrayLike, teacher: Teacher | None, factor: Factor | None, resolution: float
) -> Problem:
    return make_problem(Model(Diluted(0.0, p), factor or Margin(0.0)), teacher, resolution)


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

    def equations(self, parameter: Array, root: Vector, found: Located) -> Place:
        residual, allowed, replicon, _ = _at(self.problem, parameter, root)[1]
        return Place(jnp.append(residual, replicon), allowed & (root[-1] > 0))

    def confirms(self, parameter: float, root: np.ndarray) -> bool:
        return not _too_coarse(self.problem, jnp.float64(parameter), jnp.asarray(root))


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
    line = _DilutionLine(_problem(p, teacher, factor, resolution))
    return DilutionBoundary(*trace(line, *ends, points))
