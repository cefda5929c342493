"""The linear stability of a fixed point, from a small Jacobian."""

import jax.numpy as jnp
from jaxtyping import Array

# A rate of growth below this is rounding, and not an instability.
_NEUTRAL = 1e-6


def without_last(jacobian: Array) -> Array:
    """Return the Jacobian of the other unknowns, when the last one follows them at once."""
    return jacobian[:-1, :-1] - jacobian[:-1, -1:] * jacobian[-1:, :-1] / jacobian[-1, -1]


def is_stable(jacobian: Array) -> Array:
    """Return whether no small deviation grows under dx/dt = residual, which has this Jacobian.

    If every coefficient of the characteristic polynomial is positive, no eigenvalue is. They come
    from the recursion of Faddeev and LeVerrier.
    """
    identity = jnp.eye(len(jacobian))
    matrix, product, stable = jacobian - _NEUTRAL * identity, identity, jnp.array(True)
    for k in range(1, len(jacobian) + 1):
        product = jnp.sum(matrix[:, :, None] * product[None], axis=1)
        coefficient = -jnp.trace(product) / k
        product, stable = product + coefficient * identity, stable & (coefficient > 0)
    return stable


def eigenvalues_of_two(matrix: Array) -> Array:
    """Return a 2 × 2 matrix's eigenvalues in increasing order. A complex pair gives its real
    part."""
    (a, b), (c, d) = matrix
    square = (a - d) ** 2 / 4 + b * c
    half_gap = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)
    return (a + d) / 2 + jnp.array([-1.0, 1.0]) * half_gap
