"""The one driver of fixed-point iterations."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

State = TypeVar("State")


class Iterated(NamedTuple, Generic[State]):
    """Where an iteration stopped, and whether it had finished."""

    state: State
    iterations: Int[Array, ""]
    finished: Bool[Array, ""]


def iterate(
    step: Callable[[State], State],
    finished: Callable[[State, Array], Array],
    state: State,
    max_iterations: ArrayLike,
) -> Iterated[State]:
    """Apply `step` until `finished(state, iterations)`, at most `max_iterations` times."""

    def unfinished(carry: tuple[State, Array]) -> Array:
        return ~finished(*carry) & (carry[1] < max_iterations)

    state, iterations = jax.lax.while_loop(
        unfinished, lambda carry: (step(carry[0]), carry[1] + 1), (state, jnp.zeros((), jnp.int32))
    )
    return Iterated(state, iterations, finished(state, iterations))
