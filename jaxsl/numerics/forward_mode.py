"""Reverse derivatives in a few numbers, by forward mode, which keeps nothing of a long path."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxsl.numerics.compiling import is_traced

# Each number costs about one more run. Past so many, going back along the path is faster.
_FEW = 2


@eqx.filter_custom_jvp
def _applied(given: tuple[Any, ...], *, function: Callable[..., Any]) -> Any:
    return function(*given)


@_applied.def_jvp
def _applied_jvp(primals: Any, tangents: Any, *, function: Callable[..., Any]) -> Any:
    pushed = functools.partial(eqx.filter_jvp, lambda given: function(*given), primals)
    if sum(jnp.size(x) for x in jax.tree.leaves(tangents)) > _FEW:
        return pushed(tangents)
    flat, unravel = ravel_pytree(tangents)
    units = jnp.eye(flat.size, dtype=flat.dtype)
    value, slopes = jax.vmap(lambda unit: pushed(unravel(unit)), out_axes=(None, -1))(units)
    along = functools.partial(jnp.matmul, precision="highest")
    return value, jax.tree.map(lambda x: along(x, flat.astype(x.dtype)), slopes)


def applied(function: Callable[..., Any], *given: Any) -> Any:
    """`function(*given)`. It must not close over traced values."""
    return _applied(given, function=function) if is_traced(given) else function(*given)
