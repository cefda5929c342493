"""Loops and branches, in the form that suits where they run.

`iterate` is the driver of every fixed-point iteration.

`repeat` and `when` are JAX's control flow under a trace, and Python's outside one. Outside, the
host reads one flag at each turn. So it can show progress and notice Ctrl-C, and a branch that is
not taken is not compiled.

`only_if`, `counted`, `summed` and `in_blocks` have one form for a CPU and another for an
accelerator. A GPU stops at every test of a `while` and at every `cond`, until the host has read the
flag. It does not stop in a loop whose length is known when it is compiled. A CPU never waits, and
would only lose by the spare work that avoids those stops. The two forms give the same result, up to
rounding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxsl.backend.compiling import flattened, is_traced, runs_eagerly

State = TypeVar("State")

# `in_blocks` takes this many steps between two tests, by platform.
_BLOCKS = {"cpu": 1, "default": 16}


class Iterated(NamedTuple, Generic[State]):
    """The last state of an iteration, the number of steps, and whether it met its criterion."""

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
    """Apply `step` while `going(state)`. The state may have leaves that are not arrays."""
    if runs_eagerly(state):
        while going(state):
            state = step(state)
        return state
    template, arrays = flattened(state)
    arrays = jax.lax.while_loop(
        lambda now: going(template.filled(now)),
        lambda now: flattened(step(template.filled(now)))[1],
        arrays,
    )
    return template.filled(arrays)


def when(condition: Array, change: Callable[[State], State], state: State) -> State:
    """Apply `change` if the condition holds. The state may have leaves that are not arrays."""
    if is_traced(condition):
        template, arrays = flattened(state)
        changed = jax.lax.cond(condition, lambda: flattened(change(state))[1], lambda: arrays)
        return template.filled(changed)
    return change(state) if condition else state


def select(condition: ArrayLike, if_true: State, if_false: State) -> State:
    """Return `jnp.where` of two trees, leaf by leaf."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def only_if(needed: Bool[Array, ""], change: Callable[[State], State], state: State) -> State:
    """Apply `change` if it is needed. An accelerator always computes it, and then chooses."""
    change = jax.jit(change)  # so that both forms share one trace
    return jax.lax.platform_dependent(
        state,
        cpu=lambda old: jax.lax.cond(needed, change, lambda same: same, old),
        default=lambda old: select(needed, change(old), old),
    )


@jax.custom_batching.custom_vmap
def _shared(count: Int[Array, ""]) -> Int[Array, ""]:
    """Return the count, or under `vmap` the greatest, since a mapped switch runs all branches."""
    return count


_shared.def_vmap(lambda _, __, counts: (_shared(jnp.max(counts)), False))


def counted(
    step: Callable[[Bool[Array, ""], State], State],
    count: Int[Array, ""],
    state: State,
    lengths: Sequence[int],
) -> State:
    """Apply `step(True, state)` `count` times, and wait for the host only once.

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
    """Return Σ terms(node) over the nodes, for each of the few arrays that `terms` gives.

    An accelerator fuses the terms into one kernel. A CPU would hold every term in memory, and is
    several times faster with a loop.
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
    """Apply `step` while `going(state)`, at most `most` times.

    An accelerator tests `going` only once for each block of steps, so `step` must leave alone a
    state that has stopped.
    """
    step = jax.jit(step)

    def run(size: int, state: State) -> State:
        def block(state: State) -> State:
            return jax.lax.scan(lambda x, _: (step(x), None), state, length=size)[0]

        return iterate(block, lambda now, _: ~going(now), state, most // size).state

    return jax.lax.platform_dependent(
        state, **{name: functools.partial(run, size) for name, size in _BLOCKS.items()}
    )
