"""Derivatives of a root, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxsl.numerics.newton import Vector


@eqx.filter_custom_jvp
def _root(inputs: tuple[Any, Vector], *, residual: Callable[[Any, Vector], Vector]) -> Vector:
    return inputs[1]


@_root.def_jvp
def _root_jvp(primals: Any, tangents: Any, *, residual: Callable[[Any, Vector], Vector]) -> Any:
    (parameters, _), (moves, _) = primals[0], tangents[0]
    root = _root(primals[0], residual=residual)
    if not jax.tree.leaves(moves):
        return root, jnp.zeros_like(root)
    _, shift = eqx.filter_jvp(lambda p: residual(p, root), (parameters,), (moves,))
    return root, -jnp.linalg.solve(jax.jacfwd(lambda x: residual(parameters, x))(root), shift)


def implicit(residual: Callable[[Any, Vector], Vector], parameters: Any, root: Vector) -> Vector:
    """A known root of `residual(parameters, ·)`, with its derivatives of any order in `parameters`.

    `residual` must not close over traced values. It is only traced if a derivative is asked for.
    """
    return _root((parameters, jax.lax.stop_gradient(root)), residual=residual)
