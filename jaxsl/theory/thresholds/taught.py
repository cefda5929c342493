"""The thresholds that need a teacher."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.continuation import follow
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, first_of, succeeded
from jaxsl.theory.float64 import known
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.branch import first_point, inside, stationarity, walk_in_alpha
from jaxsl.theory.symmetric.free_entropy import replica_free_entropy
from jaxsl.theory.symmetric.measure import teacher_alone
from jaxsl.theory.symmetric.order import FullOrder, to_order
from jaxsl.theory.symmetric.saddle import quadrature_fails
from jaxsl.theory.symmetric.stability import longitudinal
from jaxsl.theory.thresholds.along_branch import BranchKind
from jaxsl.theory.thresholds.kind import Located, ThresholdKind

# The second branch is looked for this share past the spinodal.
_PAST = 1e-3
# Two branches count as one within this of log(Q − q).
_MERGED = 0.05


class Spinodal(BranchKind):
    """The branch turns back in α: a longitudinal eigenvalue reaches 1."""

    needs_teacher: ClassVar[bool] = True

    def excess(self, problem: Problem, alpha: Array, order: FullOrder) -> Array:
        return 1 - longitudinal(problem, alpha, order)[-1]


class Recovery(BranchKind):
    """φ falls to that of the teacher alone."""

    needs_teacher: ClassVar[bool] = True

    def excess(self, problem: Problem, alpha: Array, order: FullOrder) -> Array:
        return replica_free_entropy(problem, alpha, order) - teacher_alone(problem, alpha)

    def obstacle(self, problem: Problem) -> Array:
        return first_of((jnp.isinf(teacher_alone(problem, jnp.ones(()))), Status.NO_RECOVERY))

    def suited_to(self, problem: Problem) -> ThresholdKind:
        """With targets the rival is a branch too, unless discrete weights leave it no variance."""
        if problem.targets is None:
            return self
        if not problem.model.prior.discrete:
            return Crossing()
        status = Crossing().locate(constant(problem)).status
        return self if known(~succeeded(status) & (status != int(Status.NEVER))) else Crossing()


def _both(problem: Problem, root: Vector) -> tuple[Array, FullOrder, FullOrder]:
    first, second = jnp.split(root[:-1], 2)
    return jnp.expm1(root[-1]), to_order(problem, first), to_order(problem, second)


class Crossing(ThresholdKind):
    """The branch near the teacher outweighs the first. A root has the coordinates of both."""

    def _equations(self, problem: Problem, root: Vector) -> Array:
        alpha, *orders = _both(problem, root)
        return jnp.concatenate([stationarity(problem, alpha, order) for order in orders])

    def _lead(self, problem: Problem, root: Vector) -> Array:
        alpha, *orders = _both(problem, root)
        first, second = (replica_free_entropy(problem, alpha, order) for order in orders)
        return first - second

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        return jnp.append(self._equations(problem, root), self._lead(problem, root))

    @compiled
    def _from_spinodal(self, problem: Problem, spinodal: Located) -> Located:
        """Only the second branch is left just past it. Both are followed back from there."""
        past = jnp.expm1(spinodal.root[-1]) * (1 + _PAST)
        second = walk_in_alpha(problem, first_point(problem), past)
        start = jnp.concatenate([spinodal.root[:-1], second.point[:-1], spinodal.root[-1:]])
        walk = follow(
            lambda root: self._equations(problem, root),
            start,
            0.0,
            allowed=lambda root: self.resolved(problem, root),
            event=lambda root: self._lead(problem, root),
            heading=jnp.zeros_like(start).at[0].set(-1),
            longest_step=0.5,
        )
        alpha, *orders = _both(problem, walk.point)
        lost = (second.ending != int(Status.ARRIVED)) | (walk.ending != int(Status.EVENT))
        status = first_of(
            (~succeeded(spinodal.status), spinodal.status),
            (lost | (self.margin(problem, walk.point, walk.ending) < 0), Status.FAILED),
            *((quadrature_fails(problem, alpha, order), Status.QUADRATURE) for order in orders),
        )
        return Located(walk.point, status)

    def locate(self, problem: Problem) -> Located:
        return self._from_spinodal(problem, Spinodal().locate(problem))

    def resolved(self, problem: Problem, root: Vector) -> Array:
        return inside(problem, jnp.split(root[:-1], 2)[1])

    def margin(self, problem: Problem, root: Vector, status: Array) -> Array:
        """The two branches merge at a critical point."""
        return root[root.size // 2] - root[0] - _MERGED
