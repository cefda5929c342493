"""The stability of a replica-symmetric point."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.numerics.averages import Rule
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import cavity_rule, replica_free_entropy
from jaxsl.theory.symmetric.order import FullOrder
from jaxsl.theory.symmetric.weights import Site, prior_site


def sites(problem: Problem, alpha: Array, order: FullOrder) -> tuple[Site, Site]:
    """For a stability and for a weight: the law of its field, and its log partition in that field.

    The first law has the total mass α.
    """
    means = cavity_rule(problem, alpha, order)
    return (
        (Rule(means.nodes, alpha * means.weights), lambda x: problem.log_z(x, order.variance)),
        prior_site(problem, order),
    )


def gammas(problem: Problem, alpha: Array, order: FullOrder) -> tuple[Array, Array]:
    """γ₁ = α E[2Φ(u) (∂²_ω log Z)²] and γ₂ = E[(∂²_B log ζ)²]."""
    first, second = (
        rule.average(slope_and_curvature(log_partition, rule.nodes)[1] ** 2)
        for rule, log_partition in sites(problem, alpha, order)
    )
    return first, second


def replicon(problem: Problem, alpha: Array, order: FullOrder) -> Float[Array, ""]:
    """1 − γ₁γ₂, positive where replica symmetry is stable."""
    first, second = gammas(problem, alpha, order)
    return 1 - first * second


def longitudinal(problem: Problem, alpha: Array, order: FullOrder) -> Float[Array, " modes"]:
    """The eigenvalues of the map (q, m) → (q, m) that the saddle-point equations define.

    They come from the Hessian of φ. Its own eigenvalues depend on the coordinates; these do not.
    They are in increasing order, and a complex pair is given by its real part. A free norm follows
    at once, and the overlaps are taken in its units.
    """
    rows = jax.hessian(replica_free_entropy, 2)(problem, alpha, order)

    def block(first: list[str], second: list[str]) -> Array:
        return jnp.array([[getattr(getattr(rows, a), b) for b in second] for a in first])

    k, free = 1 + (problem.teacher is not None), problem.free_norm
    overlaps = ["overlap", "teacher_overlap"][:k] + ["self_overlap"] * free
    conjugates = ["conjugate", "teacher_conjugate"][:k] + ["precision"] * free
    response = block(conjugates, conjugates)
    if problem.model.prior.on_sphere:  # the multiplier follows, to keep the weights on the sphere
        own = ["multiplier" if problem.has_multiplier else "precision"]
        mixed = block(conjugates, own)
        response -= mixed @ mixed.T / block(own, own)
    pairing = jnp.linalg.inv(block(conjugates, overlaps))
    jacobian = pairing @ response @ pairing.T @ block(overlaps, overlaps)
    if free:
        along = jnp.stack([order.overlap, *([order.teacher_overlap / 2] if k > 1 else [])])
        units = jnp.eye(k + 1).at[:k, k].set(along / order.square)
        jacobian = jnp.linalg.solve(units, jacobian @ units)
        jacobian = jacobian[:k, :k] + jnp.outer(jacobian[:k, k], jacobian[k, :k]) / (
            1 - jacobian[k, k]
        )
    if k == 1:
        return jacobian[0]
    (a, b), (c, d) = jacobian
    square = (a - d) ** 2 / 4 + b * c
    half_gap = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)
    return (a + d) / 2 + jnp.array([-1.0, 1.0]) * half_gap
