"""The one driver of fixed-point iterations.

Loops and branches that are JAX's under a trace, and Python's outside one.

Outside, the host reads one flag at each turn. So it can show progress and notice Ctrl-C, and a
branch that is not taken is not compiled.

Loops and branches that have one form for a CPU, and another for an accelerator.

A GPU stops at every test of a `while` and at every `cond`, until the host has read the flag. It
does not stop in a loop whose length is known when it is compiled. A CPU never waits, and would only
lose by the spare work that avoids those stops. The two forms give the same result, up to rounding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxsl.backend.compiling import being_compiled, flattened, is_traced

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


def repeat(going: Callable[[State], Array], step: Callable[[State], State], state: State) -> State:
    """Apply `step` while `going`."""
    if is_traced(state) or being_compiled():
        template, arrays = flattened(state)
        return template.filled(
            jax.lax.while_loop(
                lambda now: going(template.filled(now)),
                lambda now: flattened(step(template.filled(now)))[1],
                arrays,
            )
        )
    while going(state):
        state = step(state)
    return state


def when(condition: Array, change: Callable[[State], State], state: State) -> State:
    """Apply `change` if the condition holds."""
    if is_traced(condition):
        template, arrays = flattened(state)
        changed = jax.lax.cond(condition, lambda: flattened(change(state))[1], lambda: arrays)
        return template.filled(changed)
    return change(state) if condition else state


# The steps that `in_blocks` takes between two tests.
BLOCKS = {"cpu": 1, "default": 16}


def only_if(needed: Bool[Array, ""], change: Callable[[State], State], state: State) -> State:
    """Apply `change` if it is needed. An accelerator always computes it, and then chooses."""
    change = jax.jit(change)  # which is then traced once
    return jax.lax.platform_dependent(
        state,
        cpu=lambda old: jax.lax.cond(needed, change, lambda same: same, old),
        default=lambda old: jax.tree.map(functools.partial(jnp.where, needed), change(old), old),
    )


@jax.custom_batching.custom_vmap
def _shared(count: Int[Array, ""]) -> Int[Array, ""]:
    """Return the count, or under `vmap` the greatest. A mapped switch would take every branch."""
    return count


_shared.def_vmap(lambda _, __, counts: (_shared(jnp.max(counts)), False))


def counted(
    step: Callable[[Bool[Array, ""], State], State],
    count: Int[Array, ""],
    state: State,
    lengths: Sequence[int],
) -> State:
    """Apply `step(True, state)` so many times, with one wait for the host.

    An accelerator has a loop for each of the `lengths`, and takes the shortest that is long enough.
    Its spare turns call `step(False, state)`, which must leave the state as it is.
    """
    step = jax.jit(step)

    def loop(length: ArrayLike, state: State) -> State:
        return jax.lax.fori_loop(jnp.int32(0), length, lambda k, x: step(k < count, x), state)

    def shortest(state: State) -> State:
        loops = [functools.partial(loop, np.int32(length)) for length in lengths]
        return jax.lax.switch(jnp.sum(_shared(count) > np.array(lengths, np.int32)), loops, state)

    return jax.lax.platform_dependent(state, cpu=functools.partial(loop, count), default=shortest)


def summed(terms: Callable[[Array], State], nodes: Array) -> State:
    """Return the sums over the nodes of a few arrays.

    An accelerator fuses them into one kernel. A CPU would hold every term in memory, and is several
    times faster with a loop.
    """
    terms = jax.jit(terms)

    def in_turn() -> State:
        def add(sums: State, node: Array) -> tuple[State, None]:
            return jax.tree.map(jnp.add, sums, terms(node)), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(terms, nodes[0]))
        return jax.lax.scan(add, zeros, nodes)[0]

    def at_once() -> State:
        return jax.tree.map(lambda x: x.sum(axis=0), jax.vmap(terms)(nodes))

    return jax.lax.platform_dependent(cpu=in_turn, default=at_once)


def in_blocks(
    step: Callable[[State], State], going: Callable[[State], Array], state: State, most: int
) -> State:
    """Apply `step` while `going`, at most `most` times, testing that once for each block of steps.

    So `step` must leave alone a state that has stopped.
    """
    step = jax.jit(step)

    def run(size: int, state: State) -> State:
        def block(state: State) -> State:
            return jax.lax.scan(lambda x, _: (step(x), None), state, length=size)[0]

        return iterate(block, lambda now, _: ~going(now), state, most // size).state

    return jax.lax.platform_dependent(
        state, **{name: functools.partial(run, size) for name, size in BLOCKS.items()}
    )
