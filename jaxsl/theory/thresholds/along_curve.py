"""Thresholds that are properties of the curve of stationary points of φ_t.

Each is where a ratio first reaches 1 somewhere along the curve, and each ratio starts from γ₁γ₂
at q = r. With t = λ − pull:

    SL          d pull/dλ     t stops increasing
    dynamical   pull/λ        t returns to 0
    Kauzmann    gain/cost     φ₀ is as high as at q = r
"""

import abc
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.backend.compiling import is_traced
from jaxsl.numerics.continuation import Place
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.optimization import highest_peak
from jaxsl.numerics.roots import Vector
from jaxsl.status import Status, first_of, succeeded
from jaxsl.theory.problem import Problem, State
from jaxsl.theory.thresholds.along_branch import BranchKind, Probe, on_branch
from jaxsl.theory.thresholds.capacity import Frozen
from jaxsl.theory.thresholds.kind import Located, Threshold, either
from jaxsl.theory.tilted import QUADRATURE_TOLERANCE, Curve, Stationary, always_peaked
from jaxsl.theory.weights_side import FullOrder, Overlaps, unstretch

# The ratio is scanned at these shares of the greatest depth. They are dense near 0, where a peak
# is born as the transition turns discontinuous.
_SCAN = np.concatenate([[0.001, 0.003], np.linspace(0, 1, 23)[1:] ** 1.5])
# The greatest depth leaves 1 − q at about 1e-7 for discrete weights, and at least 2e-6 otherwise.
_DISCRETE_DEPTH, _CONTINUOUS_DEPTH, _LEAST_TILTED_VARIANCE = 3.0, 6.0, 2e-6
# Below this 1 − r, rounding swamps the ratios. Only convex problems get there without a threshold.
SEARCHED_VARIANCE = 1e-4
# Peaks of the scan above this are refined. An optimised potential has several, almost equal.
_CONTENDER = 0.95
# A peak is where the ratio is equal at depths ± this. That moves α by about 1e-8.
_HALF_WIDTH = 3e-4
# A line is followed to this depth, and extrapolated from there to where it meets the dAT line.
_END_DEPTH = 2e-2


def greatest_depth(problem: Problem, order: Overlaps) -> Array:
    """How deep the ratios are scanned."""
    if problem.prior.discrete:
        return jnp.array(_DISCRETE_DEPTH)
    room = order.variance / order.square / _LEAST_TILTED_VARIANCE
    return jnp.clip(jnp.log(room), 1, _CONTINUOUS_DEPTH)


class CurveKind(BranchKind):
    """The first α at which `ratio` reaches 1. A root is (the unknowns, the depth, `stretch(α)`).

    With the status CONTINUOUS the depth is held at 0, and the root is the dAT point.
    """

    stops_at_jump: ClassVar[bool] = True
    least_variance: ClassVar[float] = SEARCHED_VARIANCE
    continuous: ClassVar[bool] = False  # whether the dAT point or a jump counts as this threshold

    @abc.abstractmethod
    def ratio(self, curve: Curve, depth: Array) -> tuple[Array, Stationary]:
        """Return a number that is below 1 at every depth under the threshold, and the point
        there."""

    def vanishes(self, problem: Problem) -> Any:
        """Return whether the threshold is known to be exactly 0, with no search."""
        return always_peaked(problem.model)

    def highest(self, problem: Problem, alpha: Array, order: FullOrder, first: Array) -> Any:
        """Return the greatest ratio and its depth, given the `first`. NaN if the quadrature
        fails."""
        depths = np.append(0, _SCAN) * greatest_depth(problem, order.overlaps)
        ratio = functools.partial(self._checked_ratio, Curve(problem, alpha, order))
        return highest_peak(ratio, depths, first, _CONTENDER)

    def _checked_ratio(self, curve: Curve, depth: Array) -> Array:
        ratio, point = self.ratio(curve, depth)
        return jnp.where(point.error < QUADRATURE_TOLERANCE, ratio, jnp.nan)

    def watched(self, problem: Problem, alpha: Array, state: State) -> tuple[Array, Array]:
        ratio, depth = self.highest(problem, alpha, state.order, 1 - state.replicon)
        return -jnp.log(jnp.maximum(ratio, 1e-30)), depth

    def excess(self, problem: Problem, alpha: Array, state: State) -> Array:
        return self.watched(problem, alpha, state)[0]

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
        # Discrete weights may set the threshold near 1 − q = 1e-6. The usual rule gives the right
        # ratio there, but its derivatives are 1% off.
        problem = problem.scaled(1.5) if problem.prior.discrete else problem
        depth, alpha, held = root[-2], unstretch(root[-1]), found.status == int(Status.CONTINUOUS)
        place, state = on_branch(problem, alpha, root, found.symmetric)
        curve = Curve(problem, alpha, state.order)
        depths = jnp.where(held, 0, depth + _HALF_WIDTH * jnp.array([-1.0, 1.0]))
        before, after = jax.lax.map(lambda depth: self.ratio(curve, depth)[0], depths)
        flat = jnp.where(held, depth, (after - before) / (2 * _HALF_WIDTH))
        allowed = place.allowed & (state.free_fraction > SEARCHED_VARIANCE)
        allowed &= depth < greatest_depth(problem, state.order.overlaps)
        ends = jnp.where(held, 1, jnp.minimum(depth - _END_DEPTH, state.replicon))
        return Place(jnp.hstack([place.residual, flat, (before + after) / 2 - 1]), allowed, ends)

    def locate(self, problem: Problem, near: float = np.nan) -> Located:
        if problem.prior.discrete and not is_traced(peaked := self.vanishes(problem)) and peaked:
            return Located(np.zeros(1), np.int32(Status.ALWAYS_PEAKED))
        return super().locate(problem, near)

    def find(self, problem: Problem) -> Threshold:
        def zero(_: Problem) -> Threshold:
            status = first_of(otherwise=Status.ALWAYS_PEAKED)
            return Threshold(status, jnp.zeros(()), jnp.zeros(()), jnp.full((), jnp.nan))

        peaked = problem.prior.discrete and self.vanishes(constant(problem))
        return either(peaked, problem, zero, super().find)

    def meeting(self, root: np.ndarray, tangent: np.ndarray) -> float | None:
        return -root[-2] / tangent[-2] if root[-2] < 1.01 * _END_DEPTH else 0.0


class Sl(CurveKind):
    """φ_t has a second maximum at some time, or the measure leaves the branch of AMP."""

    continuous: ClassVar[bool] = True

    def ratio(self, curve: Curve, depth: Array) -> tuple[Array, Stationary]:
        return curve.rise(depth)

    def meeting(self, root: np.ndarray, tangent: np.ndarray) -> float | None:
        return None  # this line does not end on the dAT line, but goes on along it


class Dynamical(CurveKind):
    """φ₀ has a second maximum."""

    def ratio(self, curve: Curve, depth: Array) -> tuple[Array, Stationary]:
        point = curve.through_patterns(depth)
        return point.pull / curve.conjugate(depth), point


class Kauzmann(CurveKind):
    """The second maximum of φ₀ is as high as the first."""

    def ratio(self, curve: Curve, depth: Array) -> tuple[Array, Stationary]:
        point = curve.through_patterns(depth)
        return point.gain / point.cost, point

    def vanishes(self, problem: Problem) -> Any:
        return False

    def from_search(self, problem: Problem, found: Located) -> Threshold:
        """For discrete weights, a second maximum at q = 1 wins where the entropy vanishes."""
        frozen = problem.prior.discrete and found.status == int(Status.AT_THE_EDGE)
        return either(frozen, problem, Frozen().find, lambda one: self.with_derivatives(one, found))
