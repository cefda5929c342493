"""The replica-symmetric free entropy at order parameters that a user gives.

`gardner_hessian`: the Hessian of the replicated free entropy, from four replicas.
"""

from collections.abc import Callable
from itertools import combinations, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsl.backend.compiling import compiled
from jaxsl.models.covariance import Covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.averages import Rule
from jaxsl.numerics.derivatives import constant, slope_and_curvature
from jaxsl.numerics.roots import Vector, implicit, rising_root
from jaxsl.theory.problem import (
    Problem,
    Solved,
    as_float64,
    elementwise,
    in_float64,
    make_problem,
    refuse_channel,
)
from jaxsl.theory.symmetric.saddle import solve_problem
from jaxsl.theory.weights_side import Conjugates, FullOrder, Order, Overlaps, Weights

# The log of the least precision on the sphere is looked for within ± this.
_MULTIPLIER_REACH = 30.0


def as_order(problem: Problem, order: Order) -> Order:
    """Return the order parameters in float64, with 0 for those that the problem does not have."""
    if not isinstance(order, Order):
        raise TypeError(f"order must be a theory.Order, such as solve(...).order, not {order!r}.")
    has_a, taught = bool(problem.weights.norm_unknowns), problem.teacher is not None
    if problem.prior.discrete and order.precision is None:  # as for weights of ±1
        order = order._replace(precision=0.0)
    fields = []
    for name, value, needed in zip(
        Order._fields, order, (1, 1, has_a, taught, taught), strict=True
    ):
        if needed and value is None:
            raise ValueError(f"The order parameters lack `{name}`, which this problem needs.")
        fields.append(jnp.asarray(value if needed else 0.0, jnp.float64))
    return Order(*fields)


def _with_least_precision(weights: Weights, given: Conjugates, log_least: Array) -> Conjugates:
    weakest = jnp.min(weights.modes.nodes * given.precision)
    return given._replace(multiplier=jnp.exp(log_least[0]) - weakest)


def _off_the_sphere(parameters: tuple[Weights, Conjugates], log_least: Array) -> Array:
    response = parameters[0].respond(_with_least_precision(*parameters, log_least))
    return -jnp.log(response.square)[None]


def _conjugates(weights: Weights, order: Order) -> Conjugates:
    """Return the conjugates in `order`, with the multiplier that a covariance leaves out of it."""
    given = Conjugates(order.conjugate, order.precision, order.teacher_conjugate, jnp.zeros(()))
    if len(weights.norm_unknowns) < 2:
        return given
    fixed, reach = constant((weights, given)), jnp.array(_MULTIPLIER_REACH)
    root = rising_root(lambda x: _off_the_sphere(fixed, x[None])[0], -reach, reach, 0 * reach)
    log_least = implicit(_off_the_sphere, (weights, given), root.value[None])
    return _with_least_precision(weights, given, log_least)


@compiled
def starting_point(problem: Problem, alpha: Array, start: Order | Array) -> Vector:
    """Return the unknowns that go with some order parameters, or with a value of q/Q."""
    weights = problem.weights
    if isinstance(start, Order):
        return weights.coordinates(_conjugates(weights, start))
    # Every overlap is the one given, and the conjugates are those that the patterns ask for.
    unit = weights.unit
    overlaps = Overlaps(start * unit, (1 - start) * unit, start * (unit * weights.power) ** 0.5)
    asked = Conjugates(*(alpha.mean() * x for x in problem.patterns.respond(overlaps).conjugates))
    if problem.prior.on_sphere:
        asked = asked._replace(multiplier=1 / (1 - start) - asked.precision * weights.power)
    return weights.coordinates(asked)


@compiled
def _free_entropy(problem: Problem, alpha: Array, order: Order) -> Array:
    def at(alpha: Array, order: Order) -> Array:
        weights, given = problem.weights, _conjugates(problem.weights, order)
        response = weights.respond(given)
        square = response.overlaps.square if weights.free_norm else weights.power
        overlaps = Overlaps(order.overlap, square - order.overlap, order.teacher_overlap)
        rule, log_z = problem.patterns.site(overlaps)
        entropy = weights.entropy(FullOrder(overlaps, given), response.log_partition)
        return entropy + alpha * rule.average(log_z(rule.nodes))

    return elementwise(at, alpha, order)


@in_float64
def free_entropy(
    model: Model,
    alpha: ArrayLike,
    order: Order,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
) -> Array:
    """Return φ as a function of the order parameters. `solve(...).order` is its saddle point.

    A free norm Q is set to the ⟨w²⟩ that the prior gives with these conjugates.
    """
    problem = make_problem(model, teacher, resolution, covariance)
    return _free_entropy(problem, as_float64("alpha", alpha, 0), as_order(problem, order))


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
