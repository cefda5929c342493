"""The one driver of fixed-point iterations."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

State = TypeVar("State")
CPU_BLOCK = 1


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


def in_blocks(
    step: Callable[[State], State], going: Callable[[State], Array], state: State, most: int
) -> State:
    """Apply `step` while `going`, at most `most` times, testing that once for each block of steps.

    So `step` must leave alone a state that has stopped. An accelerator waits for the host at every
    test, and a CPU does not, so there each step is a block.
    """

    step = jax.jit(step)  # which is then traced once

    def run(size: int, state: State) -> State:
        def block(state: State) -> State:
            return jax.lax.scan(lambda x, _: (step(x), None), state, length=size, unroll=True)[0]

        return iterate(block, lambda now, _: ~going(now), state, most // size).state

    sizes = {"cpu": CPU_BLOCK, "default": 16}
    return jax.lax.platform_dependent(
        state, **{name: functools.partial(run, size) for name, size in sizes.items()}
    )
