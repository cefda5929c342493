"""Roots of monotone functions of one variable, inside a known bracket."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxsl.numerics.fixed_point import iterate


def bisect(below: Callable[[Array], Array], lower: Array, upper: Array, steps: int) -> Array:
    """Where `below` turns false, elementwise, to (upper − lower)/2^steps; or the nearer end."""

    def halve(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, move = carry
        return jnp.where(below(x), x + move, x - move), move / 2

    lower, upper = jax.lax.stop_gradient((lower, upper))
    return jax.lax.fori_loop(0, steps, halve, ((lower + upper) / 2, (upper - lower) / 4))[0]


def rising_root(
    f: Callable[[Array], Array],
    lower: Array,
    upper: Array,
    guess: Array,
    tolerance: float = 1e-8,
    wanted: ArrayLike = True,
) -> tuple[Array, Array]:
    """The zero of a rising f, and whether the search finished.

    Newton steps, which give way to bisection when they leave the bracket or fail to shrink. If f
    keeps its sign, the result is the nearer end. If not `wanted`, no step is taken.
    """

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        lower, upper, x, last = state
        value, slope = jax.jvp(f, (x,), (jnp.ones_like(x),))
        lower, upper = jnp.where(value < 0, x, lower), jnp.where(value < 0, upper, x)
        new = x - value / slope
        trusted = (new >= lower) & (new <= upper) & (jnp.abs(new - x) < 0.8 * last)
        new = jnp.where(trusted, new, (lower + upper) / 2)
        return lower, upper, new, jnp.abs(new - x) + 0 * value

    def finished(state: tuple[Array, ...], _: Array) -> Array:
        return ~(state[3] >= tolerance)  # NaN stops it too

    state: tuple[Array, ...] = (
        lower,
        upper,
        guess,
        jnp.where(wanted, jnp.inf, 0).astype(guess.dtype),
    )
    end = iterate(step, finished, state, 80).state
    return end[2], end[3] < tolerance
