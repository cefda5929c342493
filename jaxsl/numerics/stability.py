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
