"""`phase_boundary`: a threshold along a parameter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.models.covariance import checked_covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.continuation import Place
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status
from jaxsl.theory.broken.search import Breaking
from jaxsl.theory.float64 import in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.thresholds.kind import Located, ThresholdKind
from jaxsl.theory.thresholds.threshold import kind_named
from jaxsl.theory.thresholds.tracing import Line, trace


@dataclasses.dataclass(frozen=True)
class Boundary:
    """A line in the plane of a parameter and α, in order along the line.

    Attributes:
        slope: dα/d(parameter), from the autodiff tangent.
        converged: every point is a threshold, and the line ends only where it should.
        reason: where and why the line ends.
    """

    parameter: np.ndarray
    alpha: np.ndarray
    slope: np.ndarray
    converged: bool
    reason: str


def _at(given: Any, parameter: Any) -> Any:
    """A teacher or a covariance, which may be a function of the parameter."""
    return given(parameter) if callable(given) else given


class _ThresholdLine(Line):
    model_of: Callable[[Any], Model]
    teacher_of: Callable[[Any], Teacher] | Teacher | None
    covariance_of: Any
    kind: ThresholdKind
    resolution: float = eqx.field(static=True)

    def _problem(self, parameter: Any) -> Problem:
        model, teacher = self.model_of(parameter), _at(self.teacher_of, parameter)
        covariance = _at(self.covariance_of, parameter)
        return self.kind.restated(make_problem(model, teacher, self.resolution, covariance))

    def locate(self, parameter: float) -> Located:
        found = self.kind.locate(self._problem(parameter))
        jumps = int(found.status) == Status.JUMPS and found.other is not None
        return found._replace(status=np.int32(Status.OUTWEIGHED)) if jumps else found

    @property
    def smooth(self) -> bool:
        return self.kind.smooth

    def relocate(self, parameter: float, near: Located) -> Located:
        return self.kind.relocate(self._problem(parameter), near)  # type: ignore[attr-defined]

    def slope(self, parameter: float, found: Located) -> float:
        return float(jax.jacfwd(lambda x: self.kind.load(self._problem(x), found))(parameter))

    def equations(self, parameter: Array, root: Vector, found: Located) -> Place:
        return self.kind.equations(self._problem(parameter), root, found)

    def confirms(self, parameter: float, root: np.ndarray) -> bool:
        return self.kind.confirms(self._problem(parameter), root)

    def meeting(self, root: np.ndarray, tangent: np.ndarray) -> float | None:
        return self.kind.meeting(root, tangent)


@in_float64
def phase_boundary(
    model_of: Callable[[Any], Model],
    kind: str,
    start: float,
    stop: float,
    teacher: Callable[[Any], Teacher] | Teacher | None = None,
    *,
    covariance: Callable[[Any], ArrayLike] | ArrayLike | None = None,
    points: int = 50,
    resolution: float = 1.0,
    rsb: Breaking = 0,
) -> Boundary:
    """Trace a threshold as a parameter goes from `start` to `stop`, wherever it exists.

    This is pseudo-arclength continuation, so the line is followed through turning points, and the
    steps shorten where it bends. With broken symmetry the points are evenly spaced.

    Args:
        model_of: builds the model from the parameter, in JAX operations. Each new function object
            compiles anew.
        kind: as for `threshold`, and so is `rsb`.
        teacher: one for the whole line, or a function of the parameter like `model_of`.
        covariance: as for `solve`, or a function of the parameter.
        points: no step covers more than 1/(points − 1) of the range.
    """
    if not callable(model_of):
        raise TypeError(
            "model_of must be a function, such as lambda k: Model(Spherical(), Margin(k))."
        )
    first = make_problem(model_of(start), _at(teacher, start), resolution, _at(covariance, start))
    make_problem(model_of(stop), _at(teacher, stop), resolution, _at(covariance, stop))  # a check
    teacher = teacher if callable(teacher) else first.teacher
    covariance = covariance if callable(covariance) else checked_covariance(covariance)
    named = kind_named(kind, first, rsb)
    line = _ThresholdLine(model_of, teacher, covariance, named, first.resolution)
    return Boundary(*trace(line, start, stop, points))
