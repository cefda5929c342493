"""The stability of a replica-symmetric point."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.numerics.averages import Rule
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import Order, cavity_rule, field_rule, total_precision

Site = tuple[Rule, Callable[[Array], Array]]


def sites(problem: Problem, alpha: Array, order: Order) -> tuple[Site, Site]:
    """For a stability and for a weight: the law of its field, and its log partition in that field.

    The first law has the total mass α.
    """
    means, prior = cavity_rule(problem, alpha, order), problem.model.prior
    return (
        (Rule(means.nodes, alpha * means.weights), lambda x: problem.log_z(x, 1 - order.overlap)),
        (field_rule(problem, order), lambda x: prior.log_partition(total_precision(order), x)),
    )


def gammas(problem: Problem, alpha: Array, order: Order) -> tuple[Array, Array]:
    """γ₁ = α E[2Φ(u) (∂²_ω log Z)²] and γ₂ = E[(∂²_B log ζ)²]."""
    first, second = (
        rule.average(jax.vmap(jax.hessian(log_partition))(rule.nodes) ** 2)
        for rule, log_partition in sites(problem, alpha, order)
    )
    return first, second


def replicon(problem: Problem, alpha: Array, order: Order) -> Float[Array, ""]:
    """1 − γ₁γ₂, positive where replica symmetry is stable."""
    first, second = gammas(problem, alpha, order)
    return 1 - first * second


def longitudinal(hessian: Order) -> Float[Array, " modes"]:
    """The eigenvalues of the map (q, m) → (q, m) that the saddle-point equations define.

    `hessian` is that of φ. Its own eigenvalues depend on the coordinates; these do not. They come
    in increasing order, and a complex pair is given by its real part.
    """
    pairs = [("overlap", "conjugate", 2.0), ("teacher_overlap", "teacher_conjugate", -1.0)]
    overlaps, conjugates, scales = zip(
        *pairs[: 1 + (hessian.teacher_overlap is not None)], strict=True
    )

    def block(rows: tuple[str, ...], columns: tuple[str, ...]) -> Array:
        return jnp.array([[getattr(getattr(hessian, a), b) for b in columns] for a in rows])

    response = block(conjugates, conjugates)
    if hessian.precision is not None:  # the multiplier follows, to keep the weights on the sphere
        mixed = block(conjugates, ("precision",))
        response -= mixed @ mixed.T / hessian.precision.precision
    scale = jnp.diag(jnp.array(scales))
    jacobian = scale @ response @ scale @ block(overlaps, overlaps)
    if len(scales) == 1:
        return jacobian[0]
    (a, b), (c, d) = jacobian
    square = (a - d) ** 2 / 4 + b * c
    half_gap = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)
    return (a + d) / 2 + jnp.array([-1.0, 1.0]) * half_gap
