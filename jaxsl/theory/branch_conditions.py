"""Thresholds at which one function of the untilted saddle point changes sign."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import allows, panels
from jaxsl.numerics.averages import REACH, graded_rule
from jaxsl.numerics.continuation import EXACT, Ending, Walk
from jaxsl.numerics.convolution import NODES, log_convolution
from jaxsl.numerics.derivatives import slope
from jaxsl.numerics.newton import Vector, newton
from jaxsl.numerics.tails import log_pdf
from jaxsl.theory.branch import (
    GREATEST_ALPHA,
    Point,
    find_saddle,
    first_point,
    stationarity,
    to_coordinates,
    to_order,
    walk_in_alpha,
    why_ended,
)
from jaxsl.theory.compiling import compiled
from jaxsl.theory.condition import Condition, Located
from jaxsl.theory.problem import Problem
from jaxsl.theory.replica import Order, cavity_rule, hard_limit, replica_free_entropy
from jaxsl.theory.saddle import quadrature_fails, suspect
from jaxsl.theory.stability import longitudinal, replicon
from jaxsl.theory.status import Status, first_of, succeeded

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
            (walk.ending == int(Ending.ARRIVED)) | (unbounded & (walk.ending != int(Ending.EVENT))),
            Status.NEVER,
        ),
        (walk.ending != int(Ending.EVENT), ended),
    )
    coarse = suspect(problem, status) & quadrature_fails(problem, alpha, order)
    return first_of((coarse, Status.QUADRATURE), (~succeeded(status), status))


@compiled
def _too_coarse(problem: Problem, root: Vector) -> Array:
    return quadrature_fails(problem, jnp.expm1(root[-1]), to_order(problem, root))


class BranchCondition(Condition):
    """The first zero of `excess` along the branch that starts at α = 0."""

    @abc.abstractmethod
    def excess(self, problem: Problem, alpha: Array, order: Order) -> Array:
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
        return Located(walk.point, jnp.where(obstacle > 0, obstacle, search_status(problem, walk)))

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        alpha, order = jnp.expm1(root[-1]), to_order(problem, root)
        return jnp.append(stationarity(problem, alpha, order), self.excess(problem, alpha, order))

    def confirms(self, problem: Problem, root: Vector) -> bool:
        return bool(root[0] > _DEEPEST_CHECK) or not _too_coarse(problem, jnp.asarray(root))


class Dat(BranchCondition):
    """De Almeida and Thouless: the replicon reaches 0."""

    def excess(self, problem: Problem, alpha: Array, order: Order) -> Array:
        return replicon(problem, alpha, order)

    def locate(self, problem: Problem) -> Located:
        if problem.model.prior._strength is None:
            return super().locate(problem)
        return self._locate_diluted(problem)

    @compiled
    def _locate_diluted(self, problem: Problem) -> Located:
        """A diluted prior may be unstable, or condensed, at small α as well as at large α.

        So the search starts from a moderate load. It goes up, and if it finds nothing, down.
        """
        alpha = jnp.minimum(0.5, 0.25 / hard_limit(problem, jnp.zeros(()))[0])
        order, status = find_saddle(problem, alpha)

        def search(stop: Array) -> Located:
            start = Point(to_coordinates(problem, order), alpha)
            walk = walk_in_alpha(problem, start, stop, lambda a, o: replicon(problem, a, o))
            return Located(walk.point, search_status(problem, walk))

        found = jax.lax.map(search, jnp.array([GREATEST_ALPHA, 1e-3]))
        root, code = (x[jnp.argmax(succeeded(found.status))] for x in found)
        return Located(root, jnp.where(succeeded(status), code, status))


class Spinodal(BranchCondition):
    """The branch turns back in α: a longitudinal eigenvalue reaches 1."""

    def excess(self, problem: Problem, alpha: Array, order: Order) -> Array:
        return 1 - longitudinal(jax.hessian(replica_free_entropy, 2)(problem, alpha, order))[-1]


def _teacher_is_a_solution(problem: Problem) -> Array:
    teacher, prior = problem.teacher, problem.model.prior
    lower, *_, upper = panels(problem.model.factor)
    if teacher is None or upper is not None or not (prior.on_sphere or teacher.binary):
        return jnp.array(False)
    in_prior = jnp.logical_or(prior.on_sphere, teacher.density == 1)
    return in_prior & (True if lower is None else (teacher.noise == 0) & (lower <= 0))


def _log_z_of_power(problem: Problem, omega: Array, variance: Array, power: Array) -> Array:
    factor = problem.model.factor
    return log_convolution(
        lambda s: power * factor.log_weight(s),
        panels(factor),
        omega,
        variance,
        problem.nodes(NODES),
    )


class ZeroEntropy(BranchCondition):
    """The capacity of discrete weights: the entropy, φ − α⟨log ψ⟩, reaches 0."""

    def excess(self, problem: Problem, alpha: Array, order: Order) -> Array:
        means = cavity_rule(problem, alpha, order)
        mean_log = slope(
            lambda power: _log_z_of_power(problem, means.nodes, 1 - order.overlap, power),
            jnp.ones(()),
        )
        return replica_free_entropy(problem, alpha, order) - alpha * means.average(mean_log)

    def obstacle(self, problem: Problem) -> Array:
        return first_of((_teacher_is_a_solution(problem), Status.NO_CAPACITY))


class Recovery(BranchCondition):
    """φ falls to that of the teacher alone, whose stabilities are |x| with x standard normal."""

    def excess(self, problem: Problem, alpha: Array, order: Order) -> Array:
        factor = problem.model.factor
        layers = [(jnp.zeros(()), jnp.array(1e-3)), *problem.factor_layers(jnp.ones(()))]
        s, weights = graded_rule(jnp.zeros(()), jnp.array(REACH), layers, problem.nodes())
        used = allows(factor, s) & (weights > 0)
        energy = jnp.where(used, factor.log_weight(jnp.where(used, s, REACH)), 0)
        alone = alpha * jnp.sum(2 * weights * jnp.exp(log_pdf(s)) * energy)
        return replica_free_entropy(problem, alpha, order) - alone

    def obstacle(self, problem: Problem) -> Array:
        assert problem.teacher is not None
        exact = (problem.teacher.noise == 0) & problem.model.prior.discrete
        return first_of((~(exact & _teacher_is_a_solution(problem)), Status.NO_RECOVERY))


class SphereCapacity(Condition):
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
            (soft | _teacher_is_a_solution(problem), Status.NO_CAPACITY),
            (~root.converged, Status.FAILED),
            (jnp.logical_not(convex), Status.UPPER_BOUND),
        )
        return Located(root.value, status)

    def overlap(self, root: Vector) -> Array:
        return jnp.ones(())

    def resolved(self, problem: Problem, root: Vector) -> Array:
        return root[1] < jnp.log(GREATEST_ALPHA)
