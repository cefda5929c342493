"""Derivatives of elementwise functions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


def slope(f: Callable[[Array], Array], x: Array) -> Array:
    """f′(x), for an f that acts on each element of x alone."""
    return jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def slope_and_curvature(f: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """f′(x) and f″(x), for an f that acts on each element of x alone."""
    return jax.jvp(lambda x: slope(f, x), (x,), (jnp.ones_like(x),))
