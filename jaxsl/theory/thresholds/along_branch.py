"""Thresholds at which a function of the untilted saddle point changes sign, or the solution
jumps."""

import abc
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.continuation import Place
from jaxsl.numerics.curves import Curves
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import EXACT, Vector, newton
from jaxsl.status import Status, first_of, succeeded
from jaxsl.theory.problem import LEAST_VARIANCE, Problem, State
from jaxsl.theory.sides.weights import unstretch
from jaxsl.theory.symmetric.curves import GREATEST_ALPHA, trace_curves
from jaxsl.theory.symmetric.measure import teacher_alone
from jaxsl.theory.symmetric.saddle import longitudinal
from jaxsl.theory.thresholds.kind import Located, Threshold, ThresholdKind, either
from jaxsl.theory.thresholds.search import Probe, Rules, search

# A coordinate of q̂ below this is the rounding error of a solution with q = 0.
_SYMMETRIC = 1e-7
# A replicon that is 0 by definition comes out within this.
_MARGINAL = 1e-4
# Two branches count as one when their coordinates of q̂ are this close.
_MERGED = 0.05


def on_branch(problem: Problem, alpha: Array, x: Vector, symmetric: Array) -> tuple[Place, State]:
    """Return the saddle-point equations at the unknowns that x starts with, and the state there."""
    state, names = problem.state(alpha, x), problem.weights.unknowns
    held = symmetric & np.array([name.endswith("conjugate") for name in names])
    allowed = (state.free_fraction > LEAST_VARIANCE) & ~problem.weights.condensing(x)
    return Place(jnp.where(held, x[: len(names)], state.residual), allowed), state


class BranchKind(ThresholdKind):
    """The first zero of `excess` as α grows, on the branch that `solve` gives.

    Attributes:
        stops_at_jump: a jump of that branch to another is the threshold, if it comes first.
        least_variance: it is not looked for where 1 − q/Q is below this.
    """

    stops_at_jump: ClassVar[bool] = False
    least_variance: ClassVar[float] = 0.0

    @abc.abstractmethod
    def excess(self, problem: Problem, alpha: Array, state: State) -> Array:
        """Return a number that is positive below the threshold."""

    def follows_the_measure(self, problem: Problem) -> bool:
        """Return whether the dominant branch counts, and not the one that message passing
        reaches."""
        return problem.teacher is None

    def watched(self, problem: Problem, alpha: Array, state: State) -> tuple[Array, Array]:
        """Return what the search watches for a change of sign, and a number to keep beside it."""
        return self.excess(problem, alpha, state), jnp.zeros(())

    def checked(self, problem: Problem, found: Located, low: Probe, high: Probe) -> Located:
        """Return what the search found between these two probes, with the status that it
        deserves."""
        fine = found.status == int(Status.CONVERGED)
        status = first_of(
            (fine & low.outweighed, Status.METASTABLE),
            (fine & (found.replicon < -_MARGINAL), Status.UNSTABLE),
            otherwise=found.status,
        )
        return found._replace(status=status)

    @compiled
    def _search(self, problem: Problem, curves: Curves, near: Any) -> Located:
        rules = Rules(self.follows_the_measure(problem), self.stops_at_jump, self.least_variance)
        low, high, status = search(problem, curves, partial(self.watched, problem), rules, near)
        symmetric = jnp.abs(low.coordinates[0]) < _SYMMETRIC
        other = None if problem.one_branch else jnp.where(high.alone, jnp.nan, high.coordinates)
        root = jnp.append(low.coordinates, low.load)
        found = Located(root, status, low.state.replicon, symmetric, other)
        return self.checked(problem, found, low, high)

    def locate(self, problem: Problem, near: float = np.nan) -> Located:
        curves = trace_curves(problem, np.float64(GREATEST_ALPHA))
        return self._search(problem, curves, np.float64(near))

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        place, state = on_branch(problem, alpha := unstretch(root[-1]), root, found.symmetric)
        return Place(jnp.append(place.residual, self.excess(problem, alpha, state)), place.allowed)

    def confirms(self, problem: Problem, root: np.ndarray) -> bool:
        return bool(succeeded(np.asarray(self.locate(problem, root[-1]).status)))

    def find(self, problem: Problem) -> Threshold:
        return self.from_search(problem, self.locate(constant(problem)))

    def from_search(self, problem: Problem, found: Located) -> Threshold:
        """Return the threshold with its derivatives, which are those of a jump if it lies on
        one."""
        if found.other is None:
            return self.with_derivatives(problem, found)
        jump = Recovery() if self.follows_the_measure(problem) else Spinodal()
        return either(
            found.status == int(Status.JUMPS),
            problem,
            lambda one: jump.with_derivatives(one, jump.polished(constant(one), found)),
            lambda one: self.with_derivatives(one, found),
        )


class Dat(BranchKind):
    """The line of de Almeida and Thouless, where the replicon changes sign."""

    def excess(self, problem: Problem, alpha: Array, state: State) -> Array:
        return state.replicon


class Spinodal(BranchKind):
    """The branch that message passing reaches turns back: a longitudinal eigenvalue reaches 1."""

    needs_teacher: ClassVar[bool] = True
    stops_at_jump: ClassVar[bool] = True

    def excess(self, problem: Problem, alpha: Array, state: State) -> Array:
        return jnp.ones(())  # so that only a jump ends the search

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        place, _ = on_branch(problem, alpha := unstretch(root[-1]), root, found.symmetric)
        growth = longitudinal(problem, alpha, root[:-1])[0][-1]
        return place._replace(residual=jnp.append(place.residual, 1 - growth))

    def guess(self, found: Located) -> Located:
        """Return a start for Newton's method on `equations`, from a jump that was bracketed."""
        return found

    @compiled
    def polished(self, problem: Problem, found: Located) -> Located:
        """Return the exact place of a jump that was bracketed."""
        plain = jnp.append(found.root[: len(problem.weights.unknowns)], found.root[-1])
        jumps, found = found.status == int(Status.JUMPS), self.guess(found._replace(root=plain))
        steps = 10 * EXACT, jnp.where(jumps, 20, 0), problem.linearizer()
        root, _, converged = newton(
            lambda x: self.equations(problem, x, found)[:2], found.root, *steps
        )
        absent = (Status.NEVER, Status.NOT_BEFORE_CAPACITY, Status.CONDENSED)
        status = first_of(
            (jumps & ~(converged & (jnp.abs(root[-1] - found.root[-1]) < 1e-3)), Status.FAILED),
            (jnp.isin(found.status, np.array(absent, np.int32)), Status.NO_TRANSITION),
            otherwise=found.status,
        )
        return found._replace(root=root, status=status, other=None)

    def locate(self, problem: Problem, near: float = np.nan) -> Located:
        return self.polished(problem, super().locate(problem))

    def confirms(self, problem: Problem, root: np.ndarray) -> bool:
        found = self.locate(problem)
        return bool(succeeded(found.status)) and abs(found.root[-1] - root[-1]) < 1e-4


class Recovery(Spinodal):
    """Another branch, or the teacher alone, has the same free entropy as the dominant one.

    A root has the unknowns of both. Those of the teacher alone are held at 0.
    """

    def follows_the_measure(self, problem: Problem) -> bool:
        return True

    def guess(self, found: Located) -> Located:
        other = found.root[:-1] if found.other is None else found.other
        alone = jnp.isnan(other).any() & (found.status == int(Status.JUMPS))
        root = jnp.concatenate([found.root[:-1], jnp.nan_to_num(other), found.root[-1:]])
        status = first_of((alone, Status.TEACHER_ALONE), otherwise=found.status)
        return found._replace(root=root, status=status)

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        alpha, (first, second) = unstretch(root[-1]), jnp.split(root[:-1], 2)
        alone = found.status == int(Status.TEACHER_ALONE)
        own, state = on_branch(problem, alpha, first, found.symmetric)
        other, beside = on_branch(problem, alpha, jnp.where(alone, first, second), jnp.array(False))
        phi = jnp.where(alone, teacher_alone(problem, alpha)[0], beside.free_entropy)
        rows = own.residual, jnp.where(alone, second, other.residual), state.free_entropy - phi
        # The two branches merge at a critical point.
        apart = jnp.where(alone, 1, jnp.abs(second - first).max() - _MERGED)
        return Place(jnp.hstack(rows), own.allowed & other.allowed, apart)
