"""Thresholds at which one function of the untilted saddle point changes sign."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.continuation import Walk
from jaxsl.numerics.fixed_point import iterate
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, first_of, succeeded
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.branch import (
    GREATEST_ALPHA,
    Point,
    first_point,
    stationarity,
    walk_in_alpha,
    why_ended,
)
from jaxsl.theory.symmetric.order import FullOrder, to_coordinates, to_order
from jaxsl.theory.symmetric.rivals import contest, rival_wins
from jaxsl.theory.symmetric.saddle import quadrature_fails, suspect
from jaxsl.theory.thresholds.kind import Located, ThresholdKind

# Past this −log(1 − q), rounding alone tells two rules apart, so a line is no longer checked.
_DEEPEST_CHECK = 11.5
# A search changes to another branch at most this often.
_MOST_JUMPS = 4


def search_status(problem: Problem, walk: Walk) -> Array:
    """The status of a walk in search of an event."""
    alpha, order = jnp.expm1(walk.point[-1]), to_order(problem, walk.point)
    ended = why_ended(problem, walk, Status.NOT_BEFORE_CAPACITY)
    # Where the overlap only tends to 1 as α grows, there is no capacity to blame.
    unbounded = (ended == int(Status.NOT_BEFORE_CAPACITY)) & (walk.tangent[-1] > 1e-2)
    status = first_of(
        (
            (walk.ending == int(Status.ARRIVED)) | (unbounded & (walk.ending != int(Status.EVENT))),
            Status.NEVER,
        ),
        (walk.ending != int(Status.EVENT), ended),
    )
    coarse = suspect(problem, status) & quadrature_fails(problem, alpha, order)
    return first_of((coarse, Status.QUADRATURE), (~succeeded(status), status))


def can_jump(problem: Problem) -> bool:
    """Whether a threshold has to follow the measure from one norm to another. With a teacher, it
    keeps to the branch that message passing reaches."""
    return problem.free_norm and problem.teacher is None and not problem.one_branch


def overtaken(problem: Problem, root: Vector) -> tuple[Vector, Array]:
    """The dominant branch at the load of a root, and whether that is another than the root's."""
    own = to_coordinates(problem, to_order(problem, root))
    best, rival = contest(problem, jnp.expm1(root[-1]), own, jnp.array(True))
    return best.coordinates, rival_wins(best, rival)


@compiled
def _holds(problem: Problem, root: Vector) -> Array:
    coarse = quadrature_fails(problem, jnp.expm1(root[-1]), to_order(problem, root))
    coarse &= root[0] <= _DEEPEST_CHECK
    return ~(coarse | overtaken(problem, root)[1]) if can_jump(problem) else ~coarse


class BranchKind(ThresholdKind):
    """The first zero of `excess` along the branch that starts at α = 0, or along those that take
    over from it."""

    @abc.abstractmethod
    def excess(self, problem: Problem, alpha: Array, order: FullOrder) -> Array:
        """Positive below the threshold."""

    def obstacle(self, problem: Problem) -> Array:
        """The reason that this problem has no such threshold, if there is one."""
        return first_of()

    def follows_the_measure(self) -> bool:
        """Whether a zero counts only on the dominant branch."""
        return True

    def _walk(self, problem: Problem, start: Point) -> Walk:
        return walk_in_alpha(
            problem, start, GREATEST_ALPHA, lambda a, o: self.excess(problem, a, o)
        )

    def _across_jumps(self, problem: Problem) -> tuple[Walk, Array]:
        """The last walk, and whether it never got to a zero of its own on the dominant branch."""

        def leg(state: tuple[Walk, Point, Array]) -> tuple[Walk, Point, Array]:
            walk = self._walk(problem, state[1])
            coordinates, lost = overtaken(problem, walk.point)
            return walk, Point(coordinates, jnp.expm1(walk.point[-1])), lost

        def finished(state: tuple[Walk, Point, Array], legs: Array) -> Array:
            _, start, lost = state
            ahead = self.excess(problem, start.alpha, to_order(problem, start.coordinates)) > 0
            return (legs > 0) & ~(lost & ahead)

        start = first_point(problem)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: self._walk(problem, start)))
        walk, _, lost = iterate(leg, finished, (blank, start, jnp.array(False)), _MOST_JUMPS).state
        return walk, lost

    @compiled
    def locate(self, problem: Problem) -> Located:
        if can_jump(problem) and self.follows_the_measure():
            walk, lost = self._across_jumps(problem)
        else:
            walk, lost = self._walk(problem, first_point(problem)), jnp.array(False)
        obstacle, status = self.obstacle(problem), search_status(problem, walk)
        lost &= succeeded(status)
        status = first_of(
            (~succeeded(obstacle), obstacle), (lost, Status.OUTWEIGHED), otherwise=status
        )
        return Located(walk.point, status)

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        alpha, order = jnp.expm1(root[-1]), to_order(problem, root)
        return jnp.append(stationarity(problem, alpha, order), self.excess(problem, alpha, order))

    def confirms(self, problem: Problem, root: Vector) -> bool:
        return bool(_holds(problem, root))
