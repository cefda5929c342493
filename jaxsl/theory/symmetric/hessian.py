"""`gardner_hessian`: the Hessian of the replicated free entropy, from four replicas."""

from collections.abc import Callable
from itertools import combinations, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsl.models.covariance import Covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.averages import Rule
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.theory.float64 import as_float64, elementwise, in_float64
from jaxsl.theory.problem import Problem, make_problem, refuse_channel
from jaxsl.theory.sides.order import FullOrder
from jaxsl.theory.solved import Solved
from jaxsl.theory.symmetric.saddle import solve_problem

_PAIRS = np.array(list(combinations(range(4), 2)))  # 12, 13, 14, 23, 24, 34
_CHOICES = np.array(list(product(range(3), repeat=4)))  # one of three nodes for each replica
# One eigenvector of each class: symmetric, singling out a replica, and the replicon.
_MODES = np.array([[1, 1, 1, 1, 1, 1], [1, 1, 1, -1, -1, -1], [1, -1, 0, 0, -1, 1]], float)


class GardnerHessian(Solved):
    """The second derivatives in the couplings of the six pairs 12, 13, 14, 23, 24, 34.

    Attributes:
        energetic: (6, 6), of the factor's term in q_ab.
        entropic: (6, 6), of the prior's term in q̂_ab.
        energetic_eigenvalues: (6,), by class: the symmetric mode, three
            that single out a replica, and the two replicons, γ₁.
        entropic_eigenvalues: likewise, with γ₂.
        replicon: 1 − γ₁γ₂.
        longitudinal: as in `solve`.
    """

    energetic: Any
    entropic: Any
    energetic_eigenvalues: Any
    entropic_eigenvalues: Any
    replicon: Any
    longitudinal: Any


def _four_replicas(rule: Rule, log_partition: Callable[[Array], Array]) -> Float[Array, "6 6"]:
    """The Hessian at e = 0 of G(e) = E log⟨exp Σ e_ab x_a x_b⟩, for replicas in one shared field.

    x is a weight, or for a stability the operator ∂_ω, since a covariance e_ab acts as
    exp(e_ab ∂_a ∂_b). To second order only its mean and variance matter, so three nodes are exact.
    Their weights may be negative, because the variance of ∂_ω, which is ∂²log Z, is.
    """
    mean, variance = slope_and_curvature(log_partition, rule.nodes)
    unit = jax.lax.stop_gradient(jnp.sqrt(jnp.abs(variance) + 1e-6 * mean**2 + 1e-100))
    side = variance / (2 * unit**2)
    x = jnp.stack([mean - unit, mean, mean + unit], axis=1)[:, _CHOICES]
    masses = jnp.stack([side, 1 - 2 * side, side], axis=1)[:, _CHOICES].prod(axis=-1)
    products = x[..., _PAIRS[:, 0]] * x[..., _PAIRS[:, 1]]
    # Taking out the mean changes G by a linear term only, and spares the Hessian a cancellation.
    products -= (mean**2)[:, None, None]

    def replicated(couplings: Array) -> Array:
        return rule.average(jnp.log(jnp.sum(masses * jnp.exp(products @ couplings), axis=1)))

    return jax.hessian(replicated)(jnp.zeros(6))


def _eigenvalues(hessian: Array) -> Float[Array, " 6"]:
    duals = _MODES / np.sum(_MODES**2, 1, keepdims=True)
    by_class = jnp.einsum("ci,...ij,cj->...c", duals, hessian, _MODES)
    return by_class[..., np.array([0, 1, 1, 1, 2, 2])]


@compiled
def _blocks(problem: Problem, alpha: Array, order: FullOrder) -> tuple[Array, ...]:
    def at(alpha: Array, order: FullOrder) -> tuple[Array, ...]:
        sites = problem.patterns.site(order.overlaps), problem.weights.site(order.conjugates)
        return alpha * _four_replicas(*sites[0]), _four_replicas(*sites[1])

    blocks = elementwise(at, alpha, order)
    first, second = map(_eigenvalues, blocks)
    return *blocks, first, second, 1 - first[..., -1] * second[..., -1]


@in_float64
def gardner_hessian(
    model: Model,
    alpha: ArrayLike,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
) -> GardnerHessian:
    """The replica Hessian's two blocks at the saddle point, with their eigenvalues."""
    problem = make_problem(model, teacher, resolution, covariance)
    load = as_float64("alpha", alpha, 0)
    refuse_channel(problem, "gardner_hessian")
    point = solve_problem(problem, load)
    return GardnerHessian(point._status, *_blocks(problem, load, point._order), point.longitudinal)  # type: ignore[call-arg]
