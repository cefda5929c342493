"""Bisection with a fixed number of steps, elementwise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


def bisect(below: Callable[[Array], Array], lower: Array, upper: Array, steps: int) -> Array:
    """Where `below` turns false, elementwise, to (upper − lower)/2^steps; or the nearer end."""

    def halve(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, move = carry
        return jnp.where(below(x), x + move, x - move), move / 2

    lower, upper = jax.lax.stop_gradient((lower, upper))
    return jax.lax.fori_loop(0, steps, halve, ((lower + upper) / 2, (upper - lower) / 4))[0]
