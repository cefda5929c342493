"""Derivatives of a root, by the implicit function theorem.

The rule belongs to a primitive of its own. JAX drops a `custom_jvp` when it hoists constants out of
a `scan`, and a second derivative through that loop is then silently wrong.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled, flattened, is_traced
from jaxsl.numerics.newton import Vector

Residual = Callable[[Any, Vector], Vector]
# From a root, the parameters, and their tangents (None for 0), to the tangent of the root.
Slope = Callable[[Array, list[Array], list[Any]], Array]
# For up to this many parameters, one forward pass gives the whole Jacobian.
_MOST_FORWARD = 16

_root = Primitive("implicit_root")
_root.def_impl(lambda root, *_, slope: root)
_root.def_abstract_eval(lambda root, *_, slope: root)
mlir.register_lowering(_root, lambda _, root, *leaves, slope: [root])


def _jvp(primals: Any, tangents: Any, *, slope: Slope) -> tuple[Array, Array]:
    root = _root.bind(*primals, slope=slope)
    moves = [None if isinstance(one, ad.Zero) else one for one in tangents[1:]]
    if all(move is None for move in moves):
        return root, jnp.zeros_like(root)
    return root, slope(root, list(primals[1:]), moves)


def _batch(arguments: Any, axes: Any, *, slope: Slope) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    mapped = [batching.bdim_at_front(*pair, size) for pair in zip(arguments, axes, strict=True)]
    return _root.bind(*mapped, slope=jax.vmap(slope)), 0


ad.primitive_jvps[_root] = _jvp
batching.primitive_batchers[_root] = _batch


@compiled
def _sensitivity(residual: Residual, moving: Any, fixed: Any, root: Vector) -> Array:
    """Return the derivatives of a root in the numbers of `moving`, which `fixed` completes."""
    flat, unravel = ravel_pytree(moving)

    def at(x: Array) -> Array:
        return residual(
            eqx.combine(unravel(x[root.size :].astype(flat.dtype)), fixed), x[: root.size]
        )

    jacobian = jax.jacfwd if flat.size <= _MOST_FORWARD else jax.jacrev
    rows = jacobian(at)(jnp.concatenate([root, flat.astype(root.dtype)]))
    return -jnp.linalg.solve(rows[:, : root.size], rows[:, root.size :])


def implicit(residual: Residual, parameters: Any, root: Vector) -> Vector:
    """Return a known root of `residual(parameters, ·)`, with its derivatives of any order.

    `residual` must not close over traced values. It is only traced if a derivative is asked for.
    """
    template, arrays = flattened(parameters)

    def slope(root: Array, leaves: list[Array], moves: list[Any]) -> Array:
        flags = template.filled([move is not None for move in moves])
        whole = template.filled(list(map(jnp.asarray, leaves)))
        flags = jax.tree.map(lambda x, flag: eqx.is_array(x) and flag, whole, flags)
        change = jnp.concatenate(
            [move.ravel().astype(root.dtype) for move in moves if move is not None]
        )
        return jnp.matmul(
            _sensitivity(residual, *eqx.partition(whole, flags), root), change, precision="highest"
        )

    if not is_traced(arrays):
        return jax.lax.stop_gradient(root)
    return _root.bind(jax.lax.stop_gradient(root), *arrays, slope=slope)
