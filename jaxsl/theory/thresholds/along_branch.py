"""Thresholds at which one function of the untilted saddle point changes sign."""

import abc

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.continuation import Walk
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, first_of, succeeded
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.branch import (
    GREATEST_ALPHA,
    first_point,
    stationarity,
    walk_in_alpha,
    why_ended,
)
from jaxsl.theory.symmetric.order import FullOrder, to_order
from jaxsl.theory.symmetric.saddle import quadrature_fails, suspect
from jaxsl.theory.thresholds.kind import Located, ThresholdKind

# Past this −log(1 − q), rounding alone tells two rules apart, so a line is no longer checked.
_DEEPEST_CHECK = 11.5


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


@compiled
def _too_coarse(problem: Problem, root: Vector) -> Array:
    return quadrature_fails(problem, jnp.expm1(root[-1]), to_order(problem, root))


class BranchKind(ThresholdKind):
    """The first zero of `excess` along the branch that starts at α = 0."""

    @abc.abstractmethod
    def excess(self, problem: Problem, alpha: Array, order: FullOrder) -> Array:
        """Positive below the threshold."""

    def obstacle(self, problem: Problem) -> Array:
        """The reason that this problem has no such threshold, if there is one."""
        return first_of()

    @compiled
    def locate(self, problem: Problem) -> Located:
        walk = walk_in_alpha(
            problem, first_point(problem), GREATEST_ALPHA, lambda a, o: self.excess(problem, a, o)
        )
        obstacle = self.obstacle(problem)
        return Located(
            walk.point,
            first_of((~succeeded(obstacle), obstacle), otherwise=search_status(problem, walk)),
        )

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        alpha, order = jnp.expm1(root[-1]), to_order(problem, root)
        return jnp.append(stationarity(problem, alpha, order), self.excess(problem, alpha, order))

    def confirms(self, problem: Problem, root: Vector) -> bool:
        return bool(root[0] > _DEEPEST_CHECK) or not _too_coarse(problem, root)
