"""Newton's steps in optimistix's loop. It is slow to import, so only a trace does that."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array


class _Newton(optx.AbstractRootFinder):
    """The function's auxiliary output is its `Linearized`. The state is a safeguard and a count."""

    rtol: float = 0.0
    atol: float = 0.0
    norm: Callable[[Any], Array] = optx.max_norm

    def init(self, fn: Any, y: Array, args: Any, options: Any, *_: Any) -> Any:  # type: ignore[override]
        return options["safeguard"], jnp.int32(0)

    def step(self, fn: Any, y: Array, args: Any, options: Any, state: Any, tags: Any) -> Any:
        here = fn(y, args)[1]
        y, safeguard = state[0].step(y, here)
        return y, (safeguard, state[1] + 1), here

    def terminate(self, fn: Any, y: Array, args: Any, options: Any, state: Any, tags: Any) -> Any:
        going = (state[0].size >= options["tolerance"]) & (state[1] < options["max_steps"])
        return ~(going & jnp.isfinite(y).all()), optx.RESULTS.successful

    def postprocess(self, fn: Any, y: Array, aux: Any, *_: Any) -> Any:  # type: ignore[override]
        return y, aux, {}


def run(equations: Any, guess: Array, **options: Any) -> Any:
    """The solution of `optimistix.root_find`."""
    return optx.root_find(
        equations, _Newton(), guess, options=options, has_aux=True, max_steps=None, throw=False
    )
