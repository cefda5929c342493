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


def value_and_slopes(f: Callable[[Array], Array], x: Array) -> tuple[Array, Array, Array]:
    """Return f(x), f′(x) and f″(x), for an f that acts on each element of x alone."""
    ones = jnp.ones_like(x)
    (value, first), (_, second) = jax.jvp(lambda x: jax.jvp(f, (x,), (ones,)), (x,), (ones,))
    return value, first, second


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + eˣ). Unlike that of `jax.nn.softplus`, its slope does not need its value."""
    if x.dtype != jnp.float32:
        return jax.nn.softplus(x)
    # log(1 + e) = 2 atanh(e/(2 + e)). This series is as accurate as XLA's log1p, and twice as fast.
    small = jnp.exp(-jnp.abs(x))
    z, series = small / (2 + small), jnp.zeros_like(x)
    for power in range(13, 0, -2):
        series = series * (z * z) + 2 / power
    return jnp.maximum(x, 0) + z * series


softplus.defjvps(lambda tangent, _, x: jax.nn.sigmoid(x) * tangent)
