"""What defines a threshold: a square system of equations, and a way to find its right root."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.newton import Vector
from jaxsl.theory.branch import inside
from jaxsl.theory.problem import Problem


class Located(NamedTuple):
    """A threshold, found without derivatives."""

    root: Vector  # ends with log(1 + α)
    status: Array  # also tells the system which form to take, where it has two


class Condition(eqx.Module):
    """One kind of threshold. A root starts with the branch's coordinates, unless said otherwise."""

    @abc.abstractmethod
    def locate(self, problem: Problem) -> Located:
        """The first root in α, with no guess to start from."""

    @abc.abstractmethod
    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        """The equations."""

    def overlap(self, root: Vector) -> Array:
        """The untilted overlap at a root."""
        return -jnp.expm1(-root[0])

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
