"""Tracing a line of thresholds through a plane, and saying where and why it ends.

`phase_boundary`: a threshold along a parameter.
"""

import abc
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.backend.compiling import being_compiled, compiled, is_traced
from jaxsl.models.covariance import checked_covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, parameter
from jaxsl.numerics.continuation import Place, Walk, follow
from jaxsl.numerics.roots import Vector, by_autodiff
from jaxsl.status import Status, gave_up, succeeded, words
from jaxsl.theory.broken.search import Breaking
from jaxsl.theory.problem import Problem, in_float64, make_problem
from jaxsl.theory.thresholds.kind import Located, ThresholdKind, kind_named
from jaxsl.theory.weights_side import LINEAR_RANGE, unstretch

# The range of the parameter has this length along the curve, like the range of a logarithm.
_LENGTH = 4.0
# Points traced between two checks that the root being followed is still the threshold.
_CHUNK = 8
# If there is no threshold at either end of the range, this many points inside it are tried.
_PROBES = 7
# Newton's last step at each point. What is left after it is about its square.
_TOLERANCE = 1e-4
# The end of a line that is not smooth is placed by this many bisections.
_BISECTIONS = 3
_MOST_POINTS = 20  # times the number asked for; a closed line would otherwise never end


class Line(eqx.Module):
    """Thresholds along a parameter. A root ends with the `stretch` of the threshold."""

    @abc.abstractmethod
    def locate(self, parameter: float) -> Located:
        """The threshold at one value, with no guess."""

    @abc.abstractmethod
    def equations(self, parameter: Array, root: Vector, found: Located) -> Place:
        """Return the equations, in the form that `found` has. The event is 0 where the line
        ends."""

    @property
    def smooth(self) -> bool:
        """Whether `equations` can continue it. If not, it has to give `relocate` and `slope`."""
        return True

    def relocate(self, parameter: float, near: Located) -> Located:
        """The threshold at one value, helped by one nearby."""
        raise NotImplementedError

    def slope(self, parameter: float, found: Located) -> float:
        """That of the line, at a threshold that was located."""
        raise NotImplementedError

    def confirms(self, parameter: float, root: np.ndarray) -> bool:
        """Whether `locate` would give this root too."""
        return True

    def meeting(self, root: np.ndarray, tangent: np.ndarray) -> float | None:
        """Once the event is 0, how far along the tangent the line ends; None if it goes on."""
        return None


class Node(NamedTuple):
    """A point of a line."""

    parameter: float
    value: float
    slope: float


@dataclasses.dataclass
class _Tracer:
    """A line over a range. Positions in the range run from 0 to `_LENGTH`."""

    line: Line
    start: float
    stop: float
    points: int
    ending: str = ""  # why the latest run stopped short, if it did
    failed: bool = False
    unsure: list[float] = dataclasses.field(default_factory=list)

    @property
    def unit(self) -> float:
        return (self.stop - self.start) / _LENGTH

    @property
    def stride(self) -> float:
        return _LENGTH / (self.points - 1)

    def parameter(self, position: float) -> float:
        return self.stop if abs(position - _LENGTH) < 1e-12 else self.start + self.unit * position

    def node(self, point: np.ndarray, tangent: np.ndarray) -> Node:
        value, rate = unstretch(point[-2], np), np.hypot(unstretch(point[-2], np), LINEAR_RANGE)
        slope = rate * tangent[-2] / (tangent[-1] * self.unit)
        return Node(self.parameter(point[-1]), value, slope)

    def confirms(self, point: np.ndarray) -> bool:
        return self.line.confirms(self.parameter(point[-1]), point[:-1])

    def run(self, position: float, found: Located, target: float) -> Iterator[Node]:
        """The nodes from a known threshold towards one end of the range."""
        self.ending = ""
        for _ in range(_MOST_POINTS * self.points):
            if not succeeded(found.status):
                self.failed |= gave_up(found.status)
                self.ending = f"at {self.parameter(position):.6g}, {words(found.status)}"
                return
            resume: float | None
            if found.status == int(Status.ALWAYS_PEAKED):
                yield Node(self.parameter(position), 0.0, 0.0)
                ahead = self._towards(position, target, self.stride)
                resume = None if position == target else ahead
            elif self.line.smooth:
                resume = yield from self._follow(position, found, target)
            else:
                yield from self._step(position, found, target)
                return
            if resume is None:
                return
            position, found = resume, self.line.locate(self.parameter(resume))
        self.failed, self.ending = True, "it kept changing from one root to another"

    def _towards(self, position: float, target: float, step: float) -> float:
        left = target - position
        return target if abs(left) < 1.001 * step else position + np.sign(left) * step

    def _step(self, position: float, found: Located, target: float) -> Iterator[Node]:
        """The nodes of a line that is searched for anew at each of its evenly spaced points."""
        known, beyond, halvings = {position: found}, None, 0
        while position != target and halvings < _BISECTIONS:
            halvings += beyond is not None
            ahead = self._towards(position, target, self.stride)
            ahead = ahead if beyond is None else (position + beyond) / 2
            tried = self.line.relocate(self.parameter(ahead), known[position])
            if succeeded(tried.status):
                known[position := ahead] = tried
                continue
            if beyond is None:
                self.failed |= gave_up(tried.status)
                self.ending = f"beyond it, {words(tried.status)}"
            beyond = ahead
        # A minimum that is followed may be overtaken by another, so the far end starts afresh.
        rival = None
        for place in reversed(known) if beyond is None else ():
            value = self.parameter(place)
            rival = self.line.locate(value) if rival is None else self.line.relocate(value, rival)
            if not rival.value < known[place].value * (1 - 1e-5):
                break
            known[place] = rival
        for place, found in known.items():
            value = self.parameter(place)
            self.unsure += [value] * (int(found.status) == Status.UNSURE)
            yield Node(value, found.value, self.line.slope(value, found))

    def _follow(
        self, position: float, found: Located, target: float
    ) -> Generator[Node, None, float | None]:
        """The nodes of one smooth piece. Returns where to look for the next piece, if anywhere."""
        point: Any = np.append(found.root, position)
        heading: Any = np.append(np.zeros(found.root.shape), 1.0 if target > 0 else -1.0)
        frame: Any = np.array([self.start, self.unit, target, self.stride])
        for chunk in range(_MOST_POINTS * self.points // _CHUNK):
            walk = _walk(self.line, frame, point, heading, found)
            size, ending = int(walk.taken), int(walk.ending)
            points, tangents = np.asarray(walk.points)[:size], np.asarray(walk.tangents)[:size]
            if ending == Status.WALKING and not -1e-12 <= points[-1, -1] <= _LENGTH + 1e-12:
                size -= 1  # a step past the end, which the next chunk takes again
                points, tangents = points[:size], tangents[:size]
            firsts = (self.confirms(p) for p in points[::-1])
            kept = size - next((k for k, first in enumerate(firsts) if first), size)
            kept = max(kept, min(size, 1))  # the first point is known to be good
            yield from map(self.node, points[chunk > 0 : kept], tangents[chunk > 0 : kept])
            if kept < size:
                return float(points[kept, -1])
            if size:
                point, heading = points[-1], tangents[-1]
            if ending != Status.WALKING:
                return (yield from self._end(ending, point, heading, target))
        self.ending = "it is a closed loop"
        return None

    def _end(
        self, ending: int, point: Any, tangent: Any, target: float
    ) -> Generator[Node, None, float | None]:
        if ending == Status.ARRIVED:
            return None
        if abs(point[-1] - target) > _LENGTH - 1e-6:
            self.ending = "it turns back, and leaves the range on the side that it came from"
            return None
        distance = None
        if ending == Status.EVENT:
            distance = self.line.meeting(point[:-1], tangent[:-1])
        if distance is None or distance < 0:  # look further on, for another root or the reason
            return self._towards(point[-1], target, self.stride / 2)
        last = point + float(distance) * tangent
        if not 0 <= last[-1] <= _LENGTH:
            return target
        if distance != 0:
            yield self.node(last, tangent)
        place = self.parameter(last[-1])
        self.ending = f"it meets the dAT line at {place:.5g}, and does not exist beyond"
        return None


@compiled
def _walk(line: Line, frame: Array, point: Vector, heading: Vector, found: Located) -> Walk:
    start, unit, target, stride = frame

    def equations(x: Vector) -> Place:
        place = line.equations(start + unit * x[-1], x[:-1], found)
        room_behind = _LENGTH + 1e-9 - jnp.abs(x[-1] - target)
        return place._replace(event=jnp.minimum(place.event, room_behind))

    steps = {"longest_step": 1.0, "longest_stride": stride}
    tolerances = {"tolerance": _TOLERANCE, "event_tolerance": 1e-7, "linearize": by_autodiff}
    return follow(equations, point, heading, target, room=_CHUNK, **steps, **tolerances)  # type: ignore[arg-type]


def trace(line: Line, start: float, stop: float, points: int) -> tuple[Any, ...]:
    """Trace a line between two values of its parameter, with at least about `points` points.

    Returns the parameter, the value and the slope at each, whether it converged, and why it ends.
    """
    if is_traced(line, start, stop) or being_compiled():
        raise TypeError(
            "A boundary has as many points as it needs, so it cannot be traced under jit, vmap or "
            "grad. Use its `.slope`, or transform the threshold itself."
        )
    start, stop = float(parameter("start", start)), float(parameter("stop", stop))
    if start == stop:
        raise ValueError(f"start and stop must differ, but both are {start}.")
    tracer = _Tracer(line, start, stop, count("points", points, least=2))
    probes = np.linspace(0, _LENGTH, _PROBES + 2)[1:-1]
    if not line.smooth:
        probes = tracer.stride * np.unique(np.round(probes / tracer.stride))
    for position in (0.0, _LENGTH, *probes.tolist()):
        found = line.locate(tracer.parameter(position))
        if succeeded(found.status):
            break
    else:
        reason = f"no line between {start:g} and {stop:g}: {words(found.status)}"
        return *np.empty((3, 0)), False, reason

    nodes: list[Node] = []
    endings = []
    for target, verb in ((0.0, "begins"), (_LENGTH, "ends")):
        if position != target:
            run = list(tracer.run(position, found, target))
            nodes = run[::-1] if target == 0 else nodes[:-1] + run
            if tracer.ending:
                where = f" at {run[-1].parameter:.5g}" if run else ""
                endings.append(f"the line {verb}{where}: {tracer.ending}")
    if unsure := tracer.unsure:
        endings.append(f"from {min(unsure):.4g} to {max(unsure):.4g} it {Status.UNSURE.reason}")
    reason = "; ".join(endings) or f"converged: traced from {start:g} to {stop:g}"
    columns = np.array(nodes, np.float64).reshape(-1, 3).T
    return *columns, bool(nodes) and not tracer.failed, reason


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
