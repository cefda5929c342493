"""The load at which the norm jumps, because another branch takes over from the first."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import Vector
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import replica_free_entropy
from jaxsl.theory.symmetric.order import FullOrder, to_coordinates, to_order
from jaxsl.theory.symmetric.rivals import contest
from jaxsl.theory.thresholds.along_branch import BranchKind, can_jump, overtaken


class Jump(BranchKind):
    """Message passing stays on the first branch, so SL fails from here on."""

    def excess(self, problem: Problem, alpha: Array, order: FullOrder) -> Array:
        """φ is stationary on the rival too, so its coordinates need no derivative."""
        own = to_coordinates(problem, order)
        rival = contest(*constant((problem, alpha, own)), jnp.array(True))[1]
        exists = rival.free_entropy > -jnp.inf
        other = to_order(problem, jnp.where(exists, rival.coordinates, constant(own)))
        first, second = (replica_free_entropy(problem, alpha, x) for x in (order, other))
        return jnp.where(exists, first - second, 1)

    def follows_the_measure(self) -> bool:
        return False


@compiled
def _outweighed(problem: Problem, root: Vector) -> Array:
    return overtaken(problem, root)[1]


def is_outweighed(problem: Problem, root: Vector) -> Array:
    """Whether the measure has left the branch of a root, which starts with its coordinates."""
    return _outweighed(problem, root) if can_jump(problem) else jnp.array(False)
