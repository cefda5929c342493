"""Loops and branches that are JAX's under a trace, and Python's outside one.

Outside, the host reads one flag at each turn. So it can show progress and notice Ctrl-C, and a
branch that is not taken is not compiled.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import Array

from jaxsl.numerics.compiling import being_compiled, flattened, is_traced

State = TypeVar("State")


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
