"""A kind of threshold: a square system of equations, a search for its root, and a check of it.

`threshold`: the load at which something happens, with its gradient.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.backend.compiling import compiled, is_traced, remembered
from jaxsl.catalog import BROKEN_THRESHOLDS, THRESHOLDS, check_choice, look_up
from jaxsl.models.covariance import Covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.continuation import Place
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.roots import Vector, implicit
from jaxsl.status import Status, or_nan
from jaxsl.theory.broken.saddle import check_covered
from jaxsl.theory.broken.search import Breaking, Solution, checked
from jaxsl.theory.problem import (
    Problem,
    Solved,
    in_float64,
    make_problem,
    numbers_of,
    refuse_channel,
)
from jaxsl.theory.weights_side import stretch, unstretch


class Located(NamedTuple):
    """A threshold, found without derivatives.

    Attributes:
        root: it starts with the unknowns of the saddle point, and ends with `stretch(α)`.
        status: it also tells the equations which form to take, where they have two.
        symmetric: whether q = 0 there. The equations hold it so, since they are singular otherwise.
        other: if the status says that the solution jumps, the unknowns of the one that takes over.
        solution: the minimum that was found, with broken symmetry.
    """

    root: Any
    status: Any
    replicon: Any = math.nan
    symmetric: Any = False
    other: Any = None
    solution: Solution | None = None

    @property
    def value(self) -> float:
        return float(unstretch(np.asarray(self.root)[-1], np))


def _reason(status: int, replicon: float) -> str:
    words = Status(status).reason
    # Rounding leaves about 1e-10 where it is 0 by definition.
    return words if np.isnan(replicon) else f"{words}. The replicon is {round(replicon, 6) + 0:.3g}"


class Threshold(Solved):
    """A threshold.

    Attributes:
        alpha: the load.
        overlap: of two samples, at that load.
        replicon: of the symmetric solution there. It has no derivatives.
        overlaps: with broken symmetry, q₀ to q_k there.
        sizes: and m₁ to m_k. At capacity they vanish, and these are the m_l/(1 − q_k).
        contacts: at a broken capacity, the patterns that touch their wall, per weight.
        error: for rsb="full", an estimate of how far more steps would lower α.
    """

    alpha: Any
    overlap: Any
    replicon: Any = None
    overlaps: Any = None
    sizes: Any = None
    contacts: Any = None
    error: Any = None

    @property
    def reason(self) -> Any:
        if self.replicon is None:
            return super().reason
        return np.vectorize(_reason, otypes=[object])(self._status, self.replicon).tolist()


class ThresholdKind(eqx.Module):
    """One kind of threshold."""

    needs_teacher: ClassVar[bool] = False
    smooth: ClassVar[bool] = True  # a line of it can be continued by `equations`

    @abc.abstractmethod
    def locate(self, problem: Problem) -> Located:
        """Return the first root in α, with no guess to start from."""

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        """Return the equations, in the form that `found` has. A `smooth` kind has to give them."""
        raise NotImplementedError

    def confirms(self, problem: Problem, root: np.ndarray) -> bool:
        """Return whether a search would give this root too, which was followed from elsewhere."""
        return True

    def meeting(self, root: np.ndarray, tangent: np.ndarray) -> float | None:
        """Return how far along the tangent a line ends once its event is 0, or None if it goes
        on."""
        return None

    def suited_to(self, problem: Problem) -> "ThresholdKind":
        """Return the object that finds this threshold, where that depends on the problem."""
        return self

    def restated(self, problem: Problem) -> Problem:
        """Return the problem that is solved in place of the one that was asked."""
        return problem

    def find(self, problem: Problem) -> Threshold:
        """Return the threshold, with its derivatives in the problem."""
        return self.with_derivatives(problem, self.locate(constant(problem)))

    def with_derivatives(self, problem: Problem, found: Located) -> Threshold:
        """Return the threshold at a root that `locate` found."""
        return self._result(problem, implicit(_residual, (self, problem, found), found.root), found)

    @compiled
    def _result(self, problem: Problem, root: Vector, found: Located) -> Threshold:
        values = unstretch(root[-1]), self.overlap(problem, root), found.replicon
        return Threshold(found.status, *or_nan(found.status, values))

    def load(self, problem: Problem, found: Located) -> Array:
        """Return its α alone, with a first derivative at least."""
        return self.with_derivatives(problem, found).alpha

    def overlap(self, problem: Problem, root: Vector) -> Array:
        """Return the untilted overlap at a root."""
        return problem.weights.respond(problem.weights.conjugates(root)).plain.overlap


def _residual(parameters: tuple[ThresholdKind, Problem, Located], root: Vector) -> Vector:
    kind, problem, found = parameters
    return kind.equations(problem, root, found).residual


def either(flag: Any, problem: Problem, *ways: Callable[[Problem], Threshold]) -> Threshold:
    """Return the first way's threshold if `flag`, and else the second's.

    Under a trace both are taken, and the one that is not used leaks no NaN into a derivative.
    """
    if not is_traced(flag):
        return ways[0 if flag else 1](problem)

    def live_if(used: Array) -> Problem:
        arrays, rest = eqx.partition(problem, eqx.is_inexact_array)
        return eqx.combine(jax.tree.map(lambda x: jnp.where(used, x, constant(x)), arrays), rest)

    first, second = ways[0](live_if(flag)), ways[1](live_if(~flag))
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), first, second)


class BrokenKind(ThresholdKind):
    """One with `rsb` steps of breaking. A search on the host finds it, and its root is α alone."""

    rsb: Breaking = eqx.field(static=True)

    smooth: ClassVar[bool] = False

    @abc.abstractmethod
    def relocate(self, problem: Problem, near: Located | None) -> Located:
        """Return the threshold of a problem that has its actual numbers."""

    def locate(self, problem: Problem) -> Located:
        return self.relocate(problem, None)

    def find(self, problem: Problem) -> Threshold:
        found = self.locate(numbers_of(problem, "A threshold with broken symmetry"))
        return self.with_derivatives(problem, found)


def searched(status: Status, alpha: float = math.nan, solution: Solution | None = None) -> Located:
    """Return what a `BrokenKind` has found."""
    return Located(stretch(np.array([alpha]), np), np.int32(status), solution=solution)


def kind_named(name: str, problem: Problem, rsb: Breaking = 0) -> ThresholdKind:
    """The kind of threshold of this name. One that the problem rules out is refused."""
    check_choice("kind", name, THRESHOLDS | BROKEN_THRESHOLDS)
    if name == "capacity":
        refuse_channel(problem, 'The "capacity" threshold')
    if not checked(rsb) and name in THRESHOLDS:
        kind: ThresholdKind = look_up("kind", name, THRESHOLDS)()
        if kind.needs_teacher and problem.teacher is None:
            raise ValueError(f'The "{name}" threshold needs a teacher.')
        return kind.suited_to(problem)
    if name not in BROKEN_THRESHOLDS:
        raise ValueError(
            f'The "{name}" threshold is a property of the symmetric solution, and takes no rsb.'
        )
    check_covered(problem)
    return look_up("kind", name, BROKEN_THRESHOLDS)(checked(rsb))


@remembered
@in_float64
def threshold(
    model: Model,
    kind: str,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
    rsb: Breaking = 0,
) -> Threshold:
    """The least α at which something happens to the solutions.

    It is differentiable in every numeric parameter of the model and the teacher.

    Args:
        kind: "capacity" (no solution is left), "dat" (the replicon vanishes), "sl" (sampling by
            SL fails), "dynamical" or "kauzmann". With a teacher, a first-order transition has
            "recovery" (the teacher, or a branch near it, outweighs the first branch) and "spinodal"
            (the first branch vanishes). With a channel, SL fails from "sl" to "spinodal" only.
            "gardner" is where one step of breaking becomes unstable.
        covariance: as for `solve`.
        resolution: multiplies the number of quadrature nodes.
        rsb: for the capacity, the steps of replica symmetry breaking, or "full". With breaking it
            can be differentiated, but not traced by `jit` or `vmap`.
    """
    problem = make_problem(model, teacher, resolution, covariance)
    named = kind_named(kind, problem, rsb)
    return named.find(named.restated(problem))
