"""The replica-symmetric order parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.averages import Rule

# The law of the field on a weight or on a stability, and the log partition function of that field.
Site = tuple[Rule, Callable[[Array], Array]]


class Order(NamedTuple):
    """The order parameters. Those that a problem does not have are None.

    Attributes:
        overlap: q.
        conjugate: q̂.
        precision: A, with the sphere's multiplier in it. For `Binary` it drops out.
        teacher_overlap: m.
        teacher_conjugate: m̂.

    With a covariance Σ, q and m are measured through it, and A has no multiplier in it.
    """

    overlap: Any
    conjugate: Any
    precision: Any = None
    teacher_overlap: Any = None
    teacher_conjugate: Any = None


class Overlaps(NamedTuple):
    """What the weights give to the patterns: q, the variance V = Q − q, and m.

    V is kept apart from Q, because it may be far smaller than the rounding error of q.
    """

    overlap: Array
    variance: Array
    teacher_overlap: Any = 0.0

    @property
    def square(self) -> Array:
        """Return Q, the mean square of a weight."""
        return self.overlap + self.variance

    def over(self, square: Array) -> "Overlaps":
        """Return the overlaps of the weights divided by √square."""
        return Overlaps(self[0] / square, self[1] / square, self[2] / square**0.5)

    def summary(self) -> Array:
        """Return q/Q, m/√Q and log Q along a last axis. Distances between branches are taken in
        these."""
        return jnp.stack([*self.over(self.square)[::2], jnp.log(self.square)], axis=-1)


class Conjugates(NamedTuple):
    """What the patterns give to the weights: q̂, A and m̂. The multiplier μ holds a sphere."""

    conjugate: Any = 0.0
    precision: Any = 0.0
    teacher_conjugate: Any = 0.0
    multiplier: Any = 0.0


class FullOrder(NamedTuple):
    """Every order parameter of a problem. Those that it does not have are 0."""

    overlaps: Overlaps
    conjugates: Conjugates
