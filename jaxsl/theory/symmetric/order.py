"""The replica-symmetric order parameters, and the coordinates in which they are solved for."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.newton import Vector
from jaxsl.theory.problem import Problem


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


class FullOrder(NamedTuple):
    """An `Order`; Q, where it is not 1; and the sphere's multiplier, where A does not hold it."""

    overlap: Any
    conjugate: Any
    precision: Any = None
    teacher_overlap: Any = None
    teacher_conjugate: Any = None
    self_overlap: Any = None
    multiplier: Any = None

    @property
    def square(self) -> Array:
        """Q, free or not."""
        return jnp.ones_like(self.overlap) if self.self_overlap is None else self.self_overlap

    @property
    def variance(self) -> Array:
        """V = Q − q."""
        return self.square - self.overlap

    @property
    def total_precision(self) -> Array:
        """A, or 0 where it drops out."""
        return jnp.zeros_like(self.overlap) if self.precision is None else self.precision


def _weakest(problem: Problem, order: FullOrder) -> Array:
    """What the patterns add to the precision of the mode of least variance."""
    assert problem.modes is not None
    return problem.modes.nodes.min() * order.precision


def with_least_precision(problem: Problem, order: FullOrder, least: Array) -> FullOrder:
    """With the multiplier that gives this precision to the mode that has the least."""
    assert problem.modes is not None
    return order._replace(multiplier=least - jnp.min(problem.modes.nodes * order.precision))


def to_order(problem: Problem, x: Vector) -> FullOrder:
    """The order parameters at coordinates that keep each in its range, whatever the norm.

    They are −log(1 − q/Q) and log(1 + q̂Q); then log A on the sphere, or asinh AQ and log Q with a
    free norm; then −log(1 − m/√Q) and asinh m̂√Q with a teacher. Any that follow are ignored.
    Beside a covariance, the sphere has both: those of a free norm, and then the log of the
    precision of the weakest mode.

    Under a `bias` they are graded towards 0, where the branch turns a sharp corner.
    """
    square: Any = jnp.exp(x[3]) if problem.free_norm else problem.power
    order, k = FullOrder(-square * jnp.expm1(-x[0]), jnp.expm1(x[1]) / square), 2
    if problem.free_norm:
        order, k = order._replace(precision=jnp.sinh(x[2]) / square), 4
    elif problem.model.prior.on_sphere:
        order, k = order._replace(precision=jnp.exp(x[2])), 3
    if problem.free_norm or problem.modes is not None:
        order = order._replace(self_overlap=square)
    if problem.has_multiplier:
        order, k = order._replace(multiplier=jnp.exp(x[4]) - _weakest(problem, order)), 5
    most = (square * problem.power) ** 0.5
    if problem.teacher is not None:
        order = order._replace(
            teacher_overlap=-most * jnp.expm1(-x[k]), teacher_conjugate=jnp.sinh(x[k + 1]) / most
        )
    if problem.bias:
        order = order._replace(
            overlap=square * jax.nn.sigmoid(x[0]),
            conjugate=problem.bias * jnp.sinh(x[1]) / square,
            teacher_overlap=most * jax.nn.sigmoid(x[k]),
            teacher_conjugate=problem.bias * jnp.sinh(x[k + 1]) / most,
        )
    return order


def to_coordinates(problem: Problem, order: FullOrder) -> Vector:
    """The inverse of `to_order`."""
    square: Any = order.self_overlap if problem.free_norm else problem.power
    x = [-jnp.log1p(-order.overlap / square), jnp.log1p(order.conjugate * square)]
    if problem.free_norm:
        x += [jnp.arcsinh(order.precision * square), jnp.log(square)]
    elif problem.model.prior.on_sphere:
        x += [jnp.log(order.precision)]
    if problem.has_multiplier:
        x += [jnp.log(order.multiplier + _weakest(problem, order))]
    most = (square * problem.power) ** 0.5
    if problem.teacher is not None:
        x += [
            -jnp.log1p(-order.teacher_overlap / most),
            jnp.arcsinh(order.teacher_conjugate * most),
        ]
    if problem.bias:
        x[0] = jax.scipy.special.logit(order.overlap / square)
        x[1] = jnp.arcsinh(order.conjugate * square / problem.bias)
        x[-2] = jax.scipy.special.logit(order.teacher_overlap / most)
        x[-1] = jnp.arcsinh(order.teacher_conjugate * most / problem.bias)
    return jnp.stack(x)
