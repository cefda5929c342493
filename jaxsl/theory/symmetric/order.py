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
    """

    overlap: Any
    conjugate: Any
    precision: Any = None
    teacher_overlap: Any = None
    teacher_conjugate: Any = None


class FullOrder(NamedTuple):
    """An `Order`, and Q = ‖w‖²/N where the prior leaves it free."""

    overlap: Any
    conjugate: Any
    precision: Any = None
    teacher_overlap: Any = None
    teacher_conjugate: Any = None
    self_overlap: Any = None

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


def to_order(problem: Problem, x: Vector) -> FullOrder:
    """The order parameters at coordinates that keep each in its range, whatever the norm.

    They are −log(1 − q/Q) and log(1 + q̂Q); then log A on the sphere, or asinh AQ and log Q with a
    free norm; then −log(1 − m/√Q) and asinh m̂√Q with a teacher. Any that follow are ignored.

    Under a `bias` they are graded towards 0, where the branch turns a sharp corner.
    """
    square: Any = jnp.exp(x[3]) if problem.free_norm else 1.0
    order, k = FullOrder(-square * jnp.expm1(-x[0]), jnp.expm1(x[1]) / square), 2
    if problem.model.prior.on_sphere:
        order, k = order._replace(precision=jnp.exp(x[2])), 3
    if problem.free_norm:
        order, k = order._replace(precision=jnp.sinh(x[2]) / square, self_overlap=square), 4
    if problem.teacher is not None:
        order = order._replace(
            teacher_overlap=-(square**0.5) * jnp.expm1(-x[k]),
            teacher_conjugate=jnp.sinh(x[k + 1]) / square**0.5,
        )
    if problem.bias:
        order = order._replace(
            overlap=square * jax.nn.sigmoid(x[0]),
            conjugate=problem.bias * jnp.sinh(x[1]) / square,
            teacher_overlap=square**0.5 * jax.nn.sigmoid(x[k]),
            teacher_conjugate=problem.bias * jnp.sinh(x[k + 1]) / square**0.5,
        )
    return order


def to_coordinates(problem: Problem, order: FullOrder) -> Vector:
    """The inverse of `to_order`."""
    square: Any = order.self_overlap if problem.free_norm else 1.0
    x = [-jnp.log1p(-order.overlap / square), jnp.log1p(order.conjugate * square)]
    if problem.model.prior.on_sphere:
        x += [jnp.log(order.precision)]
    if problem.free_norm:
        x += [jnp.arcsinh(order.precision * square), jnp.log(square)]
    if problem.teacher is not None:
        x += [-jnp.log1p(-order.teacher_overlap / square**0.5)]
        x += [jnp.arcsinh(order.teacher_conjugate * square**0.5)]
    if problem.bias:
        x[0] = jax.scipy.special.logit(order.overlap / square)
        x[1] = jnp.arcsinh(order.conjugate * square / problem.bias)
        x[-2] = jax.scipy.special.logit(order.teacher_overlap / square**0.5)
        x[-1] = jnp.arcsinh(order.teacher_conjugate * square**0.5 / problem.bias)
    return jnp.stack(x)
