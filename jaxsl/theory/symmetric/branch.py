"""The replica-symmetric branch: its coordinates, its equations, and walks along it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.continuation import Walk, follow
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, first_of
from jaxsl.theory.float64 import constant
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import Order, replica_free_entropy

# A walk gives up where 1 − q or the sphere's multiplier falls under these: float64 can no longer
# tell the equations apart there. Getting stuck within `_NEAR` times of them counts the same.
LEAST_VARIANCE, _LEAST_PRECISION, _NEAR = 1e-8, 1e-13, 1e4
# With a teacher, m/q is 0/0 at α = 0. Smaller loads are solved as this one.
_LEAST_TEACHER_ALPHA = 1e-9
# Thresholds are looked for up to this load.
GREATEST_ALPHA = 1e15


class Point(NamedTuple):
    """A point of the branch, in coordinates that keep every order parameter in its range."""

    coordinates: Vector  # −log(1 − q), log(1 + q̂), then log A, −log(1 − m), asinh m̂ if present
    alpha: Array


def to_order(problem: Problem, x: Vector) -> Order:
    """The order parameters at these coordinates. Any that follow them in `x` are ignored."""
    order = Order(-jnp.expm1(-x[0]), jnp.expm1(x[1]))
    k = 2 + problem.model.prior.on_sphere
    if problem.model.prior.on_sphere:
        order = order._replace(precision=jnp.exp(x[2]))
    if problem.teacher is not None:
        order = order._replace(
            teacher_overlap=-jnp.expm1(-x[k]), teacher_conjugate=jnp.sinh(x[k + 1])
        )
    return order


def to_coordinates(problem: Problem, order: Order) -> Vector:
    """The inverse of `to_order`."""
    x = [-jnp.log1p(-order.overlap), jnp.log1p(order.conjugate)]
    if problem.model.prior.on_sphere:
        x += [jnp.log(order.precision)]
    if problem.teacher is not None:
        x += [-jnp.log1p(-order.teacher_overlap), jnp.arcsinh(order.teacher_conjugate)]
    return jnp.stack(x)


def stationarity(problem: Problem, alpha: Array, order: Order) -> Vector:
    """The gradient of φ, scaled so that Newton's method sees nearly linear equations.

    φ holds each order parameter in a product with its partner, so an entry of the gradient is the
    gap between the partner and the value that it should have. The gap is taken in the log.
    """
    slope = jax.grad(replica_free_entropy, argnums=2)(problem, alpha, order)
    gaps = [-2 * slope.overlap / (1 + order.conjugate), 2 * slope.conjugate / (1 - order.overlap)]
    if order.precision is not None:
        gaps += [-2 * slope.precision]
    if order.teacher_overlap is not None:
        gaps += [
            slope.teacher_overlap / (1 + jnp.abs(order.teacher_conjugate)),
            slope.teacher_conjugate / (1 + order.teacher_overlap),
        ]
    return jnp.log1p(jnp.stack(gaps))


def solvable_alpha(problem: Problem, alpha: Array) -> Array:
    """The load at which the equations are solved, with the derivatives of `alpha`."""
    if problem.teacher is None:
        return alpha
    return alpha + jax.lax.stop_gradient(jnp.maximum(_LEAST_TEACHER_ALPHA - alpha, 0))


def origin(problem: Problem, alpha: Any = 1.0) -> Point:
    """A guess at the start of the branch, at a load no more than `alpha`."""
    small = (
        jnp.zeros((), jnp.float64) if problem.teacher is None else 1e-3 * jnp.minimum(alpha, 1.0)
    )
    order = Order(small, small, jnp.ones(()), small, small)
    return Point(to_coordinates(problem, order), small)


def walk_in_alpha(
    problem: Problem,
    start: Point,
    alpha: Any,
    event: Callable[[Array, Order], Array] | None = None,
    least_variance: float = LEAST_VARIANCE,
    **options: Any,
) -> Walk:
    """Follow the branch to the load `alpha`, or to a zero of `event(α, order)`."""
    return follow(
        lambda x: stationarity(problem, jnp.expm1(x[-1]), to_order(problem, x)),
        jnp.append(start.coordinates, jnp.log1p(start.alpha)),
        jnp.log1p(alpha),
        allowed=lambda x: inside(problem, x, least_variance) & (x[-1] > -1e-9),
        event=None if event is None else lambda x: event(jnp.expm1(x[-1]), to_order(problem, x)),
        **options,
    )


def walk_from_rest(
    problem: Problem, alpha: Array, event: Callable[[Problem, Array, Order], Array] | None = None
) -> tuple[Walk, Array]:
    """Raise α on the plain sphere, and then the prior's deformation, up to any zero of `event`.

    Also returns whether the event was already negative on the plain sphere. The two legs share one
    compiled walk. The last coordinate is log(1 + α) on the first, and log(1 + h) on the second.
    """

    def place(second: Array, x: Vector) -> tuple[Problem, Array, Order]:
        moving = jnp.expm1(x[-1])
        here = problem.deformed(jnp.where(second, moving, 0))
        return here, jnp.where(second, alpha, moving), to_order(problem, x)

    def leg(point: Vector, second: Array) -> tuple[Vector, Walk]:
        def watch(x: Vector) -> Array:
            assert event is not None
            value = event(*place(second, x))
            return jnp.stack([jnp.where(second, value, 1), value])

        walk = follow(
            lambda x: stationarity(*place(second, x)),
            point,
            jnp.log1p(jnp.where(second, problem.model.prior.sphere_deformation, alpha)),
            allowed=lambda x: inside(problem, x),
            event=event and watch,
            extras=int(event is not None),
        )
        return jnp.where(
            walk.ending == int(Status.ARRIVED), walk.point.at[-1].set(0), jnp.nan
        ), walk

    start = origin(problem, alpha)
    _, walks = jax.lax.scan(
        leg, jnp.append(start.coordinates, jnp.log1p(start.alpha)), jnp.array([False, True])
    )
    arrived = walks.ending[0] == int(Status.ARRIVED)
    last = jax.tree.map(lambda x: x[arrived.astype(jnp.int32)], walks)
    return last, arrived & (walks.values[0, -1] < 0)


def first_point(problem: Problem) -> Point:
    """Where a search along α begins."""
    start = origin(problem)
    if problem.model.prior.sphere_deformation is None:
        return start
    return Point(walk_from_rest(problem, start.alpha)[0].point[:-1], start.alpha)


def inside(problem: Problem, x: Vector, least_variance: float = LEAST_VARIANCE) -> Array:
    """Whether the equations can still be resolved at these coordinates."""
    return (x[0] < -jnp.log(least_variance)) & ~_condensing(problem, x, _LEAST_PRECISION)


def _condensing(problem: Problem, x: Vector, limit: float) -> Array:
    return x[2] < jnp.log(limit) if problem.model.prior.on_sphere else jnp.array(False)


def why_ended(problem: Problem, walk: Walk, no_room: Status = Status.NO_ROOM) -> Array:
    """The reason that a walk did not get where it was going."""
    x = walk.point
    return first_of(
        (_condensing(problem, x, 1e3 * _NEAR * _LEAST_PRECISION), Status.CONDENSED),
        ((walk.turns % 2 == 1) & (walk.tangent[-1] < -1e-4), Status.TURNED_BACK),
        (x[0] > -jnp.log(_NEAR * LEAST_VARIANCE), no_room),
        otherwise=Status.FAILED,
    )


def _at_load(parameters: tuple[Problem, Array], x: Vector) -> Vector:
    return stationarity(*parameters, to_order(parameters[0], x))


def find_saddle(problem: Problem, alpha: Array, guess: Vector | None = None) -> tuple[Order, Array]:
    """The saddle point, differentiable in `problem` and `alpha`, and its status.

    Without a guess, it is the one connected to α = 0.
    """
    alpha = solvable_alpha(problem, alpha)
    fixed, load = constant((problem, alpha))
    if guess is None and problem.model.prior.sphere_deformation is not None:
        walk, _ = walk_from_rest(fixed, load)
    else:
        start = origin(fixed, load) if guess is None else Point(constant(guess), load)
        walk = walk_in_alpha(fixed, start, load)
    status = first_of((walk.ending != int(Status.ARRIVED), why_ended(fixed, walk)))
    x = implicit(_at_load, (problem, alpha), walk.point[:-1])
    return to_order(problem, x), status
