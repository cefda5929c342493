"""A kind of threshold: a square system of equations, and a way to find its right root."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, or_nan
from jaxsl.theory.broken.search import Breaking, Solution
from jaxsl.theory.float64 import numbers_of
from jaxsl.theory.problem import Problem
from jaxsl.theory.solved import Solved
from jaxsl.theory.symmetric.branch import inside
from jaxsl.theory.symmetric.order import to_order
from jaxsl.theory.symmetric.weights import plain_overlaps


class Located(NamedTuple):
    """A threshold, found without derivatives."""

    root: Vector  # ends with log(1 + α)
    status: Array  # also tells the system which form to take, where it has two
    solution: Solution | None = None  # with broken symmetry

    @property
    def value(self) -> float:
        return math.expm1(self.root[-1])


class Threshold(Solved):
    """A threshold.

    Attributes:
        alpha: the load.
        overlap: of two samples, at that load.
        overlaps: with broken symmetry, q₀ to q_k there.
        sizes: and m₁ to m_k. At capacity they vanish, and these are the m_l/(1 − q_k).
        contacts: at a broken capacity, the patterns that touch their wall, per weight.
        error: for rsb="full", an estimate of how far more steps would lower α.
    """

    alpha: Any
    overlap: Any
    overlaps: Any = None
    sizes: Any = None
    contacts: Any = None
    error: Any = None


class ThresholdKind(eqx.Module):
    """One kind of threshold. A root starts with the branch's coordinates, unless said otherwise."""

    needs_teacher: ClassVar[bool] = False
    smooth: ClassVar[bool] = True  # a line of it can be continued by `residual`

    @abc.abstractmethod
    def locate(self, problem: Problem) -> Located:
        """The first root in α, with no guess to start from."""

    def relocate(self, problem: Problem, near: Located) -> Located:
        """The same, helped by the threshold of a problem nearby."""
        return self.locate(problem)

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        """The equations, which a `smooth` kind has to give."""
        raise NotImplementedError

    def suited_to(self, problem: Problem) -> "ThresholdKind":
        """The object that finds this threshold for this problem, where it takes several forms."""
        return self

    def restated(self, problem: Problem) -> Problem:
        """The problem that is solved in place of the one that was asked."""
        return problem

    def vanishes(self, problem: Problem) -> Any:
        """Whether the threshold is known to be exactly 0, with no search."""
        return False

    def find(self, problem: Problem) -> Threshold:
        """The threshold, with its derivatives in the problem."""
        return self.with_derivatives(problem, self.locate(constant(problem)))

    def differentiated(self, problem: Problem) -> Problem:
        """The problem whose equations the derivatives are taken from."""
        return problem

    @compiled
    def with_derivatives(self, problem: Problem, found: Located) -> Threshold:
        """The threshold at a root that `locate` found."""
        root = implicit(_equations, (self, problem, found.status), found.root)
        values = jnp.expm1(root[-1]), self.overlap(problem, root)
        return Threshold(found.status, *or_nan(found.status, values))

    def load(self, problem: Problem, found: Located) -> Array:
        """Its α alone, with a first derivative at least."""
        return self.with_derivatives(problem, found).alpha

    def overlap(self, problem: Problem, root: Vector) -> Array:
        """The untilted overlap at a root."""
        return plain_overlaps(problem, to_order(problem, root)).overlap

    def resolved(self, problem: Problem, root: Vector) -> Array:
        """Whether float64 can still follow the line here."""
        return inside(problem, root)

    def margin(self, problem: Problem, root: Vector, status: Array) -> Array:
        """Positive for as long as a root that is followed is the threshold."""
        return jnp.ones(())

    def confirms(self, problem: Problem, root: Vector) -> bool:
        """Whether a search would give this root too: none overtook it, and the quadrature holds."""
        return True

    def meeting(self, root: Vector, tangent: Vector) -> Array | None:
        """How far along the tangent the line ends, once `margin` has reached 0."""
        return None


class BrokenKind(ThresholdKind):
    """One with `rsb` steps of breaking. A search on the host finds it, and its root is α alone."""

    rsb: Breaking = eqx.field(static=True)

    smooth: ClassVar[bool] = False

    @abc.abstractmethod
    def relocate(self, problem: Problem, near: Located | None) -> Located:
        """For a problem with its actual numbers."""

    def locate(self, problem: Problem) -> Located:
        return self.relocate(problem, None)

    def find(self, problem: Problem) -> Threshold:
        found = self.locate(numbers_of(problem, "A threshold with broken symmetry"))
        return self.with_derivatives(problem, found)


def searched(status: Status, alpha: float = math.nan, solution: Solution | None = None) -> Located:
    """What a `BrokenKind` has found."""
    return Located(jnp.log1p(jnp.array([alpha])), jnp.int32(status), solution)


def _equations(parameters: tuple[ThresholdKind, Problem, Array], root: Vector) -> Vector:
    kind, problem, status = parameters
    return kind.residual(kind.differentiated(problem), root, status)
