"""The thresholds that need a teacher."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.status import Status, first_of
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import replica_free_entropy
from jaxsl.theory.symmetric.measure import teacher_alone
from jaxsl.theory.symmetric.order import FullOrder
from jaxsl.theory.symmetric.stability import longitudinal
from jaxsl.theory.thresholds.along_branch import BranchKind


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
