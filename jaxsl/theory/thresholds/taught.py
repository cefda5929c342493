"""The thresholds that need a teacher."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import allows, panels
from jaxsl.numerics.averages import REACH, graded_rule
from jaxsl.numerics.tails import log_pdf
from jaxsl.status import Status, first_of
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import Order, replica_free_entropy
from jaxsl.theory.symmetric.stability import longitudinal
from jaxsl.theory.thresholds.along_branch import BranchKind


def teacher_is_a_solution(problem: Problem) -> Array:
    """Whether the prior and the factor both allow the teacher's weights."""
    teacher, prior = problem.teacher, problem.model.prior
    lower, *_, upper = panels(problem.model.factor)
    if teacher is None or upper is not None or not (prior.on_sphere or teacher.binary):
        return jnp.array(False)
    in_prior = jnp.logical_or(prior.on_sphere, teacher.density == 1)
    return in_prior & (True if lower is None else (teacher.noise == 0) & (lower <= 0))


class Spinodal(BranchKind):
    """The branch turns back in α: a longitudinal eigenvalue reaches 1."""

    needs_teacher: ClassVar[bool | None] = True

    def excess(self, problem: Problem, alpha: Array, order: Order) -> Array:
        return 1 - longitudinal(jax.hessian(replica_free_entropy, 2)(problem, alpha, order))[-1]


class Recovery(BranchKind):
    """φ falls to that of the teacher alone, whose stabilities are |x| with x standard normal."""

    needs_teacher: ClassVar[bool | None] = True

    def excess(self, problem: Problem, alpha: Array, order: Order) -> Array:
        factor = problem.model.factor
        layers = [(jnp.zeros(()), jnp.array(1e-3)), *problem.factor_layers(jnp.ones(()))]
        s, weights = graded_rule(jnp.zeros(()), jnp.array(REACH), layers, problem.nodes())
        used = allows(factor, s) & (weights > 0)
        energy = jnp.where(used, factor.log_weight(jnp.where(used, s, REACH)), 0)
        alone = alpha * jnp.sum(2 * weights * jnp.exp(log_pdf(s)) * energy)
        alone += jnp.mean(problem.model.prior.spin_log_weights(jnp.float64))
        return replica_free_entropy(problem, alpha, order) - alone

    def obstacle(self, problem: Problem) -> Array:
        assert problem.teacher is not None
        spins = ~jnp.isnan(problem.model.prior.spin_log_weights(jnp.float64)[0])
        exact = (problem.teacher.noise == 0) & spins
        return first_of((~(exact & teacher_is_a_solution(problem)), Status.NO_RECOVERY))
