"""The replica-symmetric free entropy at order parameters that a user gives."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxsl.models.covariance import Covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import Vector, rising_root
from jaxsl.theory.float64 import as_float64, elementwise, in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.sides.order import Conjugates, FullOrder, Order, Overlaps
from jaxsl.theory.sides.weights import Weights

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
