"""The arguments and results of the theory, which are in float64."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.numerics.compiling import Arguments, Value, being_compiled, concrete, is_traced
from jaxsl.numerics.float64 import float64_on_host, require_float64
from jaxsl.numerics.hardware import brought_here

# Each value takes a solve of its own, so more would run for hours.
_MOST_VALUES = 10**6


def _to_numpy(leaf: Any) -> Any:
    return np.asarray(leaf)[()] if isinstance(leaf, jax.Array) and not is_traced(leaf) else leaf


def in_float64(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Run a function with x64 on, and return NumPy arrays, which keep their precision after it."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        leaves = jax.tree.leaves((args, kwargs))
        require_float64(f"theory.{function.__name__}", leaves)
        # An accelerator gains nothing on such small systems, and a TPU cannot solve them.
        if is_traced(leaves) or being_compiled():
            with jax.enable_x64(True):
                return jax.tree.map(_to_numpy, function(*args, **kwargs))
        with float64_on_host():
            args, kwargs = brought_here((args, kwargs))
            return jax.tree.map(_to_numpy, function(*args, **kwargs))

    return wrapped


def as_float64(name: str, value: ArrayLike, least: float = -np.inf) -> Array:
    """An argument as a float64 array. Where its numbers are known, they are checked."""
    if not is_traced(value):
        if (size := np.size(value)) > _MOST_VALUES:
            raise ValueError(f"{name} has {size:,} values, and the limit is {_MOST_VALUES:,}.")
        value = np.asarray(value, np.float64)
        bad = ~((value >= least) & (value < np.inf))
        if bad.any():
            limit = "" if least == -np.inf else f" and at least {least:g}"
            raise ValueError(f"{name} must be finite{limit}, not {value[bad].flat[0]}.")
    return jnp.asarray(value, jnp.float64)


def elementwise(function: Callable[..., Value], *trees: Any, batch: int | None = None) -> Value:
    """Apply a function of scalars to trees of arrays that broadcast, `batch` elements at a time."""
    shape = jnp.broadcast_shapes(*(jnp.shape(x) for x in jax.tree.leaves(trees)))
    if not shape:
        return function(*trees)
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, shape).ravel(), trees)
    mapped = jax.lax.map(lambda row: function(*row), rows, batch_size=batch)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), mapped)


def numbers_of(tree: Value, what: str) -> Value:
    """The tree with its actual numbers, for a search on the host. Gradients are restored later."""
    if not (being_compiled() or is_traced(tree := concrete(tree))):
        return tree
    raise TypeError(
        f"{what} runs a search of its own, so it cannot be traced under jit or vmap. jax.grad and "
        "jax.jvp work."
    )
