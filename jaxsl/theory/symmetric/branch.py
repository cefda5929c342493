"""The replica-symmetric branch: its equations, and walks along it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.inferred import mean_square
from jaxsl.numerics.continuation import Walk, follow
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, first_of
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import replica_free_entropy
from jaxsl.theory.symmetric.order import FullOrder, to_coordinates, to_order

# A walk gives up where 1 − q/Q or the sphere's multiplier falls under these: float64 can no longer
# tell the equations apart there. Getting stuck within `_NEAR` times of them counts the same.
LEAST_VARIANCE, _LEAST_PRECISION, _NEAR = 1e-8, 1e-13, 1e4
# With a teacher, m/q is 0/0 at α = 0, and with a free norm A is 0. Smaller loads count as this.
_LEAST_ALPHA = 1e-9
# Thresholds are looked for up to this load.
GREATEST_ALPHA = 1e15


class Point(NamedTuple):
    """A point of the branch."""

    coordinates: Vector  # see `to_order`
    alpha: Array


def stationarity(problem: Problem, alpha: Array, order: FullOrder) -> Vector:
    """The gradient of φ, scaled so that Newton's method sees nearly linear equations.

    φ holds each order parameter in a product with its partner, so an entry of the gradient is the
    gap between the partner and the value that it should have. The gap is taken in the log.
    """
    slope = jax.grad(replica_free_entropy, argnums=2)(problem, alpha, order)
    square, norm = order.square, jnp.sqrt(order.square * problem.power)
    gaps = [
        -2 * slope.overlap / (1 / square + order.conjugate),
        2 * slope.conjugate / order.variance,
    ]
    if order.precision is not None:
        gaps += [-2 * slope.precision / square]
    if order.multiplier is not None:
        gaps += [-2 * slope.multiplier]
    if order.teacher_overlap is not None:
        gaps += [
            slope.teacher_overlap / (1 / norm + jnp.abs(order.teacher_conjugate)),
            slope.teacher_conjugate / (norm + order.teacher_overlap),
        ]
    logs = jnp.log1p(jnp.stack(gaps))
    if not problem.free_norm:
        return logs
    asked = order.precision - 2 * (slope.self_overlap + slope.overlap)  # which may be negative
    return jnp.append(logs, jnp.arcsinh(asked * square) - jnp.arcsinh(order.precision * square))


def _starts_at_zero(problem: Problem) -> bool:
    return problem.teacher is None and not problem.free_norm


def solvable_alpha(problem: Problem, alpha: Array) -> Array:
    """The load at which the equations are solved, with the derivatives of `alpha`."""
    if _starts_at_zero(problem):
        return alpha
    return alpha + jax.lax.stop_gradient(jnp.maximum(_LEAST_ALPHA - alpha, 0))


def origin(problem: Problem, alpha: Any = 1.0) -> Point:
    """A guess at the start of the branch, at a load no more than `alpha`."""
    prior, zero, one = problem.model.prior, jnp.zeros(()), jnp.ones(())
    small = zero if _starts_at_zero(problem) else 1e-3 * jnp.minimum(alpha, 1.0)
    if prior.sphere_deformation is not None:  # the walk starts from the plain sphere
        return Point(to_coordinates(problem, FullOrder(small, small, one, small, small)), small)
    square = mean_square(prior, jnp.float64)
    load, small = (
        small,
        problem.bias * one if problem.targets and problem.targets.even[0] else small,
    )
    slight, field = small / square, jnp.zeros(1)
    precision = prior.total_precision(slight, field)
    mean, variance = prior.moments(precision + 1e-3 / square, field)
    square, slight, multiplier = problem.power * square, slight / problem.power, None
    if problem.modes is not None:
        precision, multiplier = slight, precision - small if prior.on_sphere else None
    overlap = square * (small + (1 - small) * (mean**2 / (mean**2 + variance))[0])
    hint = problem.bias or small
    most = (square * problem.power) ** 0.5
    order = FullOrder(overlap, slight, precision, hint * most, hint / most, square, multiplier)
    return Point(to_coordinates(problem, order), load)


def walk_in_alpha(
    problem: Problem,
    start: Point,
    alpha: Any,
    event: Callable[[Array, FullOrder], Array] | None = None,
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
    problem: Problem,
    alpha: Array,
    event: Callable[[Problem, Array, FullOrder], Array] | None = None,
) -> tuple[Walk, Array]:
    """Raise α on the plain sphere, and then the prior's deformation, up to any zero of `event`.

    Also returns whether the event was already negative on the plain sphere. The two legs share one
    compiled walk. The last coordinate is log(1 + α) on the first, and log(1 + h) on the second.
    """

    def place(second: Array, x: Vector) -> tuple[Problem, Array, FullOrder]:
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
    if not problem.model.prior.on_sphere:
        return jnp.array(False)
    return x[4 if problem.has_multiplier else 2] < jnp.log(limit)


def why_ended(problem: Problem, walk: Walk, no_room: Status = Status.NO_ROOM) -> Array:
    """The reason that a walk did not get where it was going."""
    x = walk.point
    return first_of(
        (_condensing(problem, x, 1e3 * _NEAR * _LEAST_PRECISION), Status.CONDENSED),
        ((walk.turns % 2 == 1) & (walk.tangent[-1] < -1e-4), Status.TURNED_BACK),
        (x[0] > -jnp.log(_NEAR * LEAST_VARIANCE), no_room),
        otherwise=Status.FAILED,
    )


def at_load(parameters: tuple[Problem, Array], x: Vector) -> Vector:
    """The equations of a problem at one load."""
    return stationarity(*parameters, to_order(parameters[0], x))


def walk_to(problem: Problem, alpha: Array, guess: Vector | None) -> tuple[Vector, Array]:
    """The coordinates of `find_saddle`, with no derivatives, and its status."""
    if guess is None and problem.model.prior.sphere_deformation is not None:
        walk, _ = walk_from_rest(problem, alpha)
    else:
        start = origin(problem, alpha) if guess is None else Point(guess, alpha)
        walk = walk_in_alpha(problem, start, alpha)
    return walk.point[:-1], first_of((walk.ending != int(Status.ARRIVED), why_ended(problem, walk)))


def find_saddle(
    problem: Problem, alpha: Array, guess: Vector | None = None
) -> tuple[FullOrder, Array]:
    """The saddle point, differentiable in `problem` and `alpha`, and its status.

    Without a guess, it is the one connected to α = 0.
    """
    alpha = solvable_alpha(problem, alpha)
    x, status = walk_to(*constant((problem, alpha, guess)))
    return to_order(problem, implicit(at_load, (problem, alpha), x)), status
