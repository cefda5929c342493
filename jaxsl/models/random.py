"""The ensemble of random instances."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.models.instance import Instance, Teacher
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.numerics.hardware import platform

# Rows are drawn this many at a time: the generator's temporaries are several times its output.
_ROWS_AT_ONCE = 256


def _draw(key: PRNGKeyArray, size: int, binary: bool) -> Float[Array, " size"]:
    if binary:
        return 1 - 2 * (jax.random.bits(key, (size,), jnp.uint32) >> 31).astype(jnp.float32)
    return jax.random.normal(key, (size,), jnp.float32)


def _teacher_weights(key: PRNGKeyArray, n: int, teacher: Teacher) -> Float[Array, " n"]:
    values_key, support_key = jax.random.split(key)
    rank = jax.random.permutation(support_key, jnp.arange(n, dtype=jnp.int32))
    active = rank.astype(jnp.float32) < jnp.maximum(jnp.round(teacher.density * n), 1)
    weights = jnp.where(active, _draw(values_key, n, teacher.binary), 0)
    return weights / jnp.sqrt(jnp.mean(weights**2))


@functools.partial(compiled, hot=True)
def _draw_rows(
    key: PRNGKeyArray, m: int, n: int, binary: bool, teacher: Teacher | None, root: Any
) -> tuple[Array, Array, Array | None]:
    """The patterns, their labels or targets, and the teacher's weights. No row depends on m."""
    patterns_key, labels_key, teacher_key = jax.random.split(key, 3)

    def write_block(block: Array, patterns: Array) -> Array:
        start = jnp.minimum(block * rows, m - rows).astype(jnp.uint32)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            patterns_key, start + jnp.arange(rows, dtype=jnp.uint32)
        )
        drawn = jax.vmap(lambda row_key: _draw(row_key, n, binary))(keys)
        if root is not None:
            drawn = (
                drawn * root[None]
                if root.ndim == 1
                else jnp.matmul(drawn, root.T, precision="highest")
            )
        return jax.lax.dynamic_update_slice_in_dim(patterns, drawn, start, 0)

    rows = min(m, _ROWS_AT_ONCE)
    patterns = jax.lax.fori_loop(0, -(-m // rows), write_block, jnp.zeros((m, n), jnp.float32))
    if teacher is None:
        return patterns, _draw(labels_key, m, binary=True), None
    teacher = cast(teacher, jnp.float32)
    weights = _teacher_weights(teacher_key, n, teacher)
    field = jnp.matmul(patterns, weights, precision="highest") / n**0.5
    field += teacher.noise * _draw(labels_key, m, binary=False)
    if teacher.channel is not None:
        own_key, places = jax.random.fold_in(labels_key, 1), jnp.arange(m, dtype=jnp.uint32)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(own_key, places)
        return patterns, jax.vmap(teacher.channel.draw)(keys, field), weights
    return patterns, 1 - 2 * (field < 0).astype(jnp.float32), weights


@compiled
def _sliced(arrays: list[Array], m: int) -> list[Array]:
    return [x[:m] for x in arrays]


def _first_rows(arrays: list[Array], m: int) -> list[Array]:
    """On a CPU, NumPy cuts them, which compiles nothing for each m."""
    if len(arrays[0]) == m:
        return arrays
    if is_traced(arrays) or platform() != "cpu":
        return _sliced(arrays, m)
    return jax.device_put([np.asarray(x)[:m] for x in arrays])


def _root(covariance: Any) -> Any:
    if covariance is None:
        return None
    xp: Any = np if isinstance(covariance, np.ndarray) else jnp
    return (xp.sqrt if covariance.ndim == 1 else xp.linalg.cholesky)(covariance).astype(np.float32)


def draw_instance(
    key: PRNGKeyArray,
    shape: tuple[int, int],
    rows: int,
    binary: bool,
    teacher: Teacher | None,
    covariance: Any,
) -> Instance:
    """It draws this many rows and drops the last, so that the costly program serves many loads."""
    *drawn, weights = _draw_rows(key, rows, shape[1], binary, teacher, _root(covariance))
    patterns, labels = _first_rows(drawn, shape[0])
    has_targets = teacher is not None and teacher.channel is not None
    bare = Instance(patterns, targets=labels) if has_targets else Instance(patterns, labels)
    return eqx.tree_at(
        lambda instance: (instance.teacher_weights, instance.teacher, instance.covariance),
        bare,
        (weights, teacher, covariance),
        is_leaf=lambda x: x is None,
    )
