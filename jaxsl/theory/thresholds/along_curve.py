"""Thresholds that are properties of the curve of stationary points of φ_t.

Each is the load at which a ratio first reaches 1 somewhere along the curve. Every ratio is γ₁γ₂ at
q = r. The depth, the shift, the gain and the cost are defined in `tilted`, where t = λ − shift. The
ratios, and what happens when they reach 1, are:

    SL          d shift/dλ    t stops increasing
    dynamical   shift/λ       t returns to 0
    Kauzmann    gain/cost     φ₀ is as high as at q = r
"""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.parameters import Values
from jaxsl.numerics.continuation import Place
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.optimization import highest_peak
from jaxsl.numerics.roots import Vector
from jaxsl.status import Status, first_of, succeeded
from jaxsl.theory.problem import Problem, State
from jaxsl.theory.thresholds.along_branch import BranchKind, Probe, on_branch
from jaxsl.theory.thresholds.capacity import Frozen
from jaxsl.theory.thresholds.kind import Located, Threshold, either
from jaxsl.theory.tilted import QUADRATURE_TOLERANCE, Stationary, StationaryCurve, always_peaked
from jaxsl.theory.weights_side import FullOrder, Overlaps, unstretch

# The ratio is scanned at these fractions of the greatest depth. They are dense near 0, where a peak
# is born as the transition turns discontinuous.
_SCAN = np.concatenate([[0.001, 0.003], np.linspace(0, 1, 23)[1:] ** 1.5])
# The greatest depth leaves 1 − q at about 1e-7 for discrete weights, and at least 2e-6 otherwise.
_DISCRETE_DEPTH, _CONTINUOUS_DEPTH, _LEAST_TILTED_VARIANCE = 3.0, 6.0, 2e-6
# Below this 1 − r, rounding swamps the ratios. Only convex problems get there without a threshold.
SEARCHED_VARIANCE = 1e-4
# Peaks of the scan above this are refined. An optimized potential has several, almost equal.
_CONTENDER = 0.95
# A peak is taken to be where the ratio is equal at the depths ± this. That moves α by about 1e-8.
_HALF_WIDTH = 3e-4
# A line is followed to this depth, and extrapolated from there to where it meets the dAT line.
_END_DEPTH = 2e-2


def greatest_depth(problem: Problem, order: Overlaps) -> Array:
    """Return the depth up to which the ratios are scanned."""
    if problem.prior.discrete:
        return jnp.array(_DISCRETE_DEPTH)
    room = order.variance / order.square / _LEAST_TILTED_VARIANCE
    return jnp.clip(jnp.log(room), 1, _CONTINUOUS_DEPTH)


class CurveKind(BranchKind):
    """The first α at which `ratio` reaches 1. A root is (the unknowns, the depth, `stretch(α)`).

    With the status CONTINUOUS the depth is held at 0, and the root is the dAT point.

    Attributes:
        continuous: whether the dAT point or a jump counts as this threshold.
    """

    stops_at_jump: ClassVar[bool] = True
    least_variance: ClassVar[float] = SEARCHED_VARIANCE
    continuous: ClassVar[bool] = False

    @abc.abstractmethod
    def ratio(self, curve: StationaryCurve, depth: Array) -> tuple[Array, Stationary]:
        """Return the ratio at this depth, and the stationary point there.

        Below the threshold, the ratio is less than 1 at every depth.
        """

    def vanishes(self, problem: Problem) -> Array | bool:
        """Return whether the threshold is known to be exactly 0, with no search."""
        return problem.prior.discrete and always_peaked(problem.model)

    def highest(
        self, problem: Problem, alpha: Array, order: FullOrder, first: Values
    ) -> tuple[Array, Array]:
        """Return the greatest ratio and its depth, given the ratio `first` at depth 0.

        The ratio is NaN if the quadrature fails anywhere along the curve.
        """
        curve = StationaryCurve(problem, alpha, order)

        def checked_ratio(depth: Array) -> Array:
            ratio, point = self.ratio(curve, depth)
            return jnp.where(point.error < QUADRATURE_TOLERANCE, ratio, jnp.nan)

        depths = np.append(0, _SCAN) * greatest_depth(problem, order.overlaps)
        return highest_peak(checked_ratio, depths, jnp.asarray(first), _CONTENDER)

    def watched(self, problem: Problem, alpha: Array, state: State) -> tuple[Array, Array]:
        """Return minus the log of the greatest ratio, and the depth at which it lies."""
        ratio, depth = self.highest(problem, alpha, state.order, 1 - state.replicon)
        return -jnp.log(jnp.maximum(ratio, 1e-30)), depth

    def checked(self, problem: Problem, found: Located, low: Probe, high: Probe) -> Located:
        depth, jumps = low.extra, found.status == int(Status.JUMPS)
        status = first_of(
            (jumps, Status.JUMPS if self.continuous else Status.OUTWEIGHED),
            (~succeeded(found.status), found.status),
            (depth >= greatest_depth(problem, low.state.order.overlaps), Status.AT_THE_EDGE),
            (depth == 0, Status.CONTINUOUS if self.continuous else Status.DAT_COMES_FIRST),
            (low.outweighed, Status.METASTABLE),
        )
        return found._replace(root=jnp.hstack([low.coordinates, depth, low.load]), status=status)

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        """Return the saddle-point equations, and two more: the ratio has a peak, of height 1."""
        # Discrete weights may set the threshold near 1 − q = 1e-6. The usual rule gives the right
        # ratio there, but its derivatives are 1% off.
        problem = problem.scaled(1.5) if problem.prior.discrete else problem
        depth, alpha, held = root[-2], unstretch(root[-1]), found.status == int(Status.CONTINUOUS)
        place, state = on_branch(problem, alpha, root, found.symmetric)
        curve = StationaryCurve(problem, alpha, state.order)
        depths = jnp.where(held, 0, depth + _HALF_WIDTH * jnp.array([-1.0, 1.0]))
        before, after = jax.lax.map(lambda depth: self.ratio(curve, depth)[0], depths)
        flat = jnp.where(held, depth, (after - before) / (2 * _HALF_WIDTH))
        allowed = place.allowed & (state.free_fraction > SEARCHED_VARIANCE)
        allowed &= depth < greatest_depth(problem, state.order.overlaps)
        ends = jnp.where(held, 1, jnp.minimum(depth - _END_DEPTH, state.replicon))
        return Place(jnp.hstack([place.residual, flat, (before + after) / 2 - 1]), allowed, ends)

    def locate(self, problem: Problem, near: float = np.nan) -> Located:
        """Return the threshold of a concrete problem. `find` also takes a traced one."""
        if self.vanishes(problem):
            return Located.at(Status.ALWAYS_PEAKED, 0.0)
        return super().locate(problem, near)

    def find(self, problem: Problem) -> Threshold:
        def zero(_: Problem) -> Threshold:
            status = first_of(otherwise=Status.ALWAYS_PEAKED)
            return Threshold(status, jnp.zeros(()), jnp.zeros(()), jnp.full((), jnp.nan))

        def searched(one: Problem) -> Threshold:
            return self.from_search(one, BranchKind.locate(self, constant(one)))

        return either(self.vanishes(constant(problem)), problem, zero, searched)

    def meeting(self, root: np.ndarray, tangent: np.ndarray) -> float | None:
        return -root[-2] / tangent[-2] if root[-2] < 1.01 * _END_DEPTH else 0.0


class Sl(CurveKind):
    """The load at which φ_t first has a second maximum, or the measure leaves the branch of AMP."""

    continuous: ClassVar[bool] = True

    def ratio(self, curve: StationaryCurve, depth: Array) -> tuple[Array, Stationary]:
        return curve.rise(depth)

    def meeting(self, root: np.ndarray, tangent: np.ndarray) -> float | None:
        return None  # This line does not end on the dAT line, but goes on along it.


class Dynamical(CurveKind):
    """The dynamical transition, at which φ₀ gains a second maximum."""

    def ratio(self, curve: StationaryCurve, depth: Array) -> tuple[Array, Stationary]:
        point = curve.through_patterns(depth)
        return point.shift / curve.conjugate(depth), point


class Kauzmann(CurveKind):
    """The Kauzmann transition, at which the second maximum of φ₀ is as high as the first."""

    def ratio(self, curve: StationaryCurve, depth: Array) -> tuple[Array, Stationary]:
        point = curve.through_patterns(depth)
        return point.gain / point.cost, point

    def vanishes(self, problem: Problem) -> Array | bool:
        return False

    def from_search(self, problem: Problem, found: Located) -> Threshold:
        """Return the threshold, which is the load of zero entropy if the maximum is at q = 1.

        Only discrete weights have a maximum there.
        """
        frozen = problem.prior.discrete and found.status == int(Status.AT_THE_EDGE)
        return either(frozen, problem, Frozen().find, lambda one: self.with_derivatives(one, found))
