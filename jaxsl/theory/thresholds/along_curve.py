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

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import Vector
from jaxsl.numerics.peaks import highest_peak
from jaxsl.status import Status, first_of, succeeded
from jaxsl.theory.float64 import known
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.branch import (
    GREATEST_ALPHA,
    Point,
    first_point,
    inside,
    stationarity,
    walk_in_alpha,
)
from jaxsl.theory.symmetric.order import FullOrder, to_order
from jaxsl.theory.symmetric.stability import replicon
from jaxsl.theory.thresholds.along_branch import can_jump, search_status
from jaxsl.theory.thresholds.capacity import Frozen
from jaxsl.theory.thresholds.jump import Jump, is_outweighed
from jaxsl.theory.thresholds.kind import Located, Threshold, ThresholdKind
from jaxsl.theory.tilted.curve import QUADRATURE_TOLERANCE, Curve, Stationary
from jaxsl.theory.tilted.edge_peak import always_peaked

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


def greatest_depth(problem: Problem, order: FullOrder) -> Array:
    """How deep the ratios are scanned."""
    if problem.model.prior.discrete:
        return jnp.array(_DISCRETE_DEPTH)
    return jnp.clip(
        jnp.log(order.variance / order.square / _LEAST_TILTED_VARIANCE), 1, _CONTINUOUS_DEPTH
    )


def _live_if(flag: Array, problem: Problem) -> Problem:
    """The problem, with derivatives only if `flag`. An unused branch then leaks no NaN."""
    return jax.tree.map(
        lambda x: jnp.where(flag, x, jax.lax.stop_gradient(x)) if eqx.is_inexact_array(x) else x,
        problem,
    )


def _either(flag: Array, first: Threshold, second: Threshold) -> Threshold:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), first, second)


class CurveKind(ThresholdKind):
    """The first α at which `ratio` reaches 1. A root is (branch coordinates, depth, log(1 + α)).

    With the status CONTINUOUS the depth is pinned to 0, and the root is the dAT point.
    """

    continuous: ClassVar[bool] = False  # whether the dAT point counts as this threshold

    @abc.abstractmethod
    def ratio(self, curve: Curve, depth: Array) -> tuple[Array, Stationary]:
        """Below 1 at every depth while α is under the threshold. Also returns the point there."""

    @compiled
    def vanishes(self, problem: Problem) -> Any:
        return always_peaked(problem.model)

    def differentiated(self, problem: Problem) -> Problem:
        # Discrete weights may set the threshold near 1 − q = 1e-6. The usual rule gives the right
        # ratio there, but its derivatives are 1% off.
        return problem.scaled(1.5) if problem.model.prior.discrete else problem

    def find(self, problem: Problem) -> Threshold:
        if not problem.model.prior.discrete:
            return super().find(problem)
        peaked = self.vanishes(constant(problem))
        zero = Threshold(first_of(otherwise=Status.ALWAYS_PEAKED), jnp.zeros(()), jnp.zeros(()))
        if known(peaked):
            return zero
        return _either(peaked, zero, super().find(_live_if(~peaked, problem)))

    def _checked_ratio(self, curve: Curve, depth: Array) -> Array:
        ratio, point = self.ratio(curve, depth)
        return jnp.where(point.error < QUADRATURE_TOLERANCE, ratio, jnp.nan)

    def scanned(self, problem: Problem, alpha: Array, order: FullOrder) -> Array:
        """The ratio at each depth of the scan. NaN where the quadrature fails."""
        ratio = functools.partial(self._checked_ratio, Curve(problem, alpha, order))
        return jax.lax.map(ratio, _SCAN * greatest_depth(problem, order))

    def highest(self, problem: Problem, alpha: Array, order: FullOrder) -> tuple[Array, Array]:
        """The greatest value of the ratio, and its depth. NaN if the quadrature fails."""
        return highest_peak(
            functools.partial(self._checked_ratio, Curve(problem, alpha, order)),
            np.append(0, _SCAN) * greatest_depth(problem, order),
            1 - replicon(problem, alpha, order),
            _CONTENDER,
        )

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        order, depth, alpha = to_order(problem, root), root[-2], jnp.expm1(root[-1])
        curve, pinned = Curve(problem, alpha, order), status == int(Status.CONTINUOUS)
        depths = depth + jnp.where(pinned, 0, _HALF_WIDTH) * jnp.array([-1.0, 1.0])
        before, after = jax.lax.map(lambda depth: self.ratio(curve, depth)[0], depths)
        flat = jnp.where(pinned, depth, (after - before) / (2 * _HALF_WIDTH))
        return jnp.append(
            stationarity(problem, alpha, order), jnp.stack([flat, (before + after) / 2 - 1])
        )

    @compiled
    def _search(self, problem: Problem, start: Point, stop: Array) -> tuple[Located, Array]:
        """Walk the branch until the ratio reaches 1. Also returns the log of its last value."""

        def event(alpha: Array, order: FullOrder) -> Array:
            ratio, depth = self.highest(problem, alpha, order)
            return jnp.stack([-jnp.log(jnp.maximum(ratio, 1e-30)), depth])

        walk = walk_in_alpha(
            problem, start, stop, event, SEARCHED_VARIANCE, extras=1, event_tolerance=1e-9
        )
        status, depth = search_status(problem, walk), walk.values[1]
        undefined = walk.ending == int(Status.UNDEFINED)
        status = first_of(
            (can_jump(problem) & (walk.turns > 0), Status.OUTWEIGHED),
            ((status == int(Status.FAILED)) & undefined, Status.QUADRATURE),
            (~succeeded(status), status),
            (depth >= greatest_depth(problem, to_order(problem, walk.point)), Status.AT_THE_EDGE),
            (depth == 0, Status.CONTINUOUS if self.continuous else Status.DAT_COMES_FIRST),
        )
        return Located(jnp.insert(walk.point, walk.point.size - 1, depth), status), -walk.values[0]

    def locate(self, problem: Problem) -> Located:
        root, status, _ = self._search(problem, first_point(problem), jnp.float64(GREATEST_ALPHA))[
            0
        ]
        left = is_outweighed(problem, root)
        return Located(root, first_of((left, Status.OUTWEIGHED), otherwise=status))

    def resolved(self, problem: Problem, root: Vector) -> Array:
        deepest = greatest_depth(problem, to_order(problem, root))
        return inside(problem, root, SEARCHED_VARIANCE) & (root[-2] < deepest)

    def margin(self, problem: Problem, root: Vector, status: Array) -> Array:
        stable = replicon(problem, jnp.expm1(root[-1]), to_order(problem, root))
        return jnp.where(
            status == int(Status.CONTINUOUS), 1, jnp.minimum(root[-2] - _END_DEPTH, stable)
        )

    def confirms(self, problem: Problem, root: Vector) -> bool:
        here = Point(root[:-2], jnp.expm1(root[-1]))
        first = self._search(problem, here, here.alpha)[1] < 1e-6
        return bool(first & ~is_outweighed(problem, root))

    def meeting(self, root: Vector, tangent: Vector) -> Array | None:
        return -root[-2] / tangent[-2] if root[-2] < 1.01 * _END_DEPTH else jnp.zeros(())


class Sl(CurveKind):
    """φ_t has a second maximum at some time, or the measure leaves the branch of AMP."""

    continuous: ClassVar[bool] = True

    def ratio(self, curve: Curve, depth: Array) -> tuple[Array, Stationary]:
        return curve.rise(depth)

    def with_derivatives(self, problem: Problem, found: Located) -> Threshold:
        if can_jump(problem):
            problem = _live_if(found.status != int(Status.OUTWEIGHED), problem)
        return super().with_derivatives(problem, found)

    def find(self, problem: Problem) -> Threshold:
        found = super().find(problem)
        jumps = found._status == int(Status.OUTWEIGHED)
        if not can_jump(problem) or known(~jumps):
            return found
        jump = Jump().find(_live_if(jumps, problem))
        status = first_of((succeeded(jump._status), Status.JUMPS), otherwise=jump._status)
        return _either(jumps, Threshold(status, jump.alpha, jump.overlap), found)

    def meeting(self, root: Vector, tangent: Vector) -> Array | None:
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

    def find(self, problem: Problem) -> Threshold:
        if not problem.model.prior.discrete:
            return super().find(problem)
        # A second maximum at q = 1 is a single configuration. It wins where the entropy vanishes.
        found = self.locate(constant(problem))
        frozen = found.status == int(Status.AT_THE_EDGE)
        usual = self.with_derivatives(_live_if(~frozen, problem), found)
        if known(~frozen):
            return usual
        return _either(frozen, Frozen().find(_live_if(frozen, problem)), usual)
