"""The capacity: the load beyond which there is no solution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import panels
from jaxsl.numerics.continuation import EXACT
from jaxsl.numerics.convolution import NODES, log_convolution
from jaxsl.numerics.derivatives import slope
from jaxsl.numerics.newton import Vector, newton
from jaxsl.status import Status, first_of
from jaxsl.theory.compiling import compiled
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.branch import (
    GREATEST_ALPHA,
)
from jaxsl.theory.symmetric.free_entropy import Order, cavity_rule, hard_limit, replica_free_entropy
from jaxsl.theory.thresholds.along_branch import BranchKind
from jaxsl.theory.thresholds.kind import Located, ThresholdKind
from jaxsl.theory.thresholds.taught import teacher_is_a_solution


def _log_z_of_power(problem: Problem, omega: Array, variance: Array, power: Array) -> Array:
    factor = problem.model.factor
    return log_convolution(
        lambda s: power * factor.log_weight(s),
        panels(factor),
        omega,
        variance,
        problem.nodes(NODES),
    )


class Capacity(BranchKind):
    """Off the sphere: the entropy, φ − α⟨log ψ⟩, reaches 0."""

    def suited_to(self, problem: Problem) -> ThresholdKind:
        return SphereCapacity() if problem.model.prior.on_sphere else self

    def excess(self, problem: Problem, alpha: Array, order: Order) -> Array:
        means = cavity_rule(problem, alpha, order)
        mean_log = slope(
            lambda power: _log_z_of_power(problem, means.nodes, 1 - order.overlap, power),
            jnp.ones(()),
        )
        return replica_free_entropy(problem, alpha, order) - alpha * means.average(mean_log)

    def obstacle(self, problem: Problem) -> Array:
        return first_of((teacher_is_a_solution(problem), Status.NO_CAPACITY))


class SphereCapacity(ThresholdKind):
    """The capacity on the sphere, where q → 1.

    There 2(1 − q)φ tends to 1 − m² − α E[2Φ(u) d²], with d the distance from a standard normal ω
    to the factor's support. The capacity is where its maximum over m is 0. The root is (atanh m,
    log(1 + α)), with m = 0 for random labels.
    """

    def _limit(self, problem: Problem, x: Array, alpha: Array) -> Array:
        return -jnp.log(alpha * hard_limit(problem, x)[0] * jnp.cosh(x) ** 2)

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        return jnp.stack(jax.value_and_grad(self._limit, 1)(problem, root[0], jnp.expm1(root[1])))

    @compiled
    def locate(self, problem: Problem) -> Located:
        grid = jnp.linspace(0.0, 8.0, 33)
        loads = jax.vmap(lambda x: self._limit(problem, x, jnp.ones(())))(grid)
        best = jnp.argmax(loads)
        guess = jnp.stack([grid[best], jnp.logaddexp(0, loads[best])])
        root = newton(lambda z: self.residual(problem, z, first_of()), guess, EXACT, 30)
        lower, *_, upper = panels(problem.model.factor)
        soft = lower is None and upper is None
        convex = (lower is None or lower >= 0) if upper is None else lower is None and upper <= 0
        status = first_of(
            (soft | teacher_is_a_solution(problem), Status.NO_CAPACITY),
            (~root.converged, Status.FAILED),
            (jnp.logical_not(convex), Status.UPPER_BOUND),
        )
        return Located(root.value, status)

    def overlap(self, root: Vector) -> Array:
        return jnp.ones(())

    def resolved(self, problem: Problem, root: Vector) -> Array:
        return root[1] < jnp.log(GREATEST_ALPHA)
