"""Random instances: patterns with independent entries, and random labels or a teacher's."""

import functools
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.backend.compiling import compiled, is_traced
from jaxsl.backend.hardware import (
    default_device,
    device_memory,
    host_device,
    platform,
    require_memory,
    room_for_patterns,
    working_on,
)
from jaxsl.backend.padding import padded_rows
from jaxsl.keys import as_key
from jaxsl.models.covariance import Covariance, checked_covariance, for_size
from jaxsl.models.instance import Instance, Teacher
from jaxsl.models.parameters import Values, array_module, cast, count, positive

# Rows are drawn this many at a time: the generator's temporaries are several times its output.
_ROWS_AT_ONCE = 256


def _draw(key: PRNGKeyArray, size: int, binary: bool) -> Float[Array, " size"]:
    """Return independent entries that are ±1 if `binary`, and otherwise standard normal."""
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
    key: PRNGKeyArray, m: int, n: int, binary: bool, teacher: Teacher | None, root: Values | None
) -> tuple[Array, Array, Array | None]:
    """Return m patterns, their labels or targets, and the teacher's weights.

    Each row has its own key, so none depends on m. `root` is a square root of the covariance.
    """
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
    """Return the first m rows of each array. On a CPU NumPy cuts them, and nothing is compiled."""
    if len(arrays[0]) == m:
        return arrays
    if is_traced(arrays) or platform() != "cpu":
        return _sliced(arrays, m)
    return jax.device_put([np.asarray(x)[:m] for x in arrays])


def _root(covariance: Values | None) -> Values | None:
    if covariance is None:
        return None
    xp = array_module(covariance)
    return (xp.sqrt if covariance.ndim == 1 else xp.linalg.cholesky)(covariance).astype(np.float32)


def draw_instance(
    key: PRNGKeyArray,
    shape: tuple[int, int],
    rows: int,
    binary: bool,
    teacher: Teacher | None,
    covariance: Values | None,
) -> Instance:
    """Draw an instance of this shape, by drawing `rows` rows and dropping the last ones.

    One compiled program then serves many loads.
    """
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


def check_kinds(entries: str, teacher: Teacher | None) -> None:
    """Refuse a kind of entries or a teacher that `random_instance` does not know."""
    if entries not in ("gaussian", "binary"):
        raise ValueError(f'entries must be "gaussian" or "binary", not {entries!r}.')
    if teacher is not None and not isinstance(teacher, Teacher):
        raise TypeError(f"teacher must be a Teacher or None, not {teacher!r}.")


def random_instance(
    key: PRNGKeyArray,
    n: int,
    alpha: float,
    teacher: Teacher | None = None,
    entries: Literal["gaussian", "binary"] = "gaussian",
    *,
    covariance: Covariance = None,
) -> Instance:
    """Draw round(α·n) patterns with independent entries, standard normal or ±1, in float32.

    The labels are random, or come from `teacher`, whose weights are kept in `.teacher_weights`.
    A teacher with a channel gives targets instead.

    Args:
        covariance: of a pattern: a matrix, or a vector of variances that share the coordinates
            equally. The instance remembers it, and both SL and the summary's theory use it.
    """
    n = count("n", n)
    m = round(float(positive("alpha", alpha)) * n)
    if m == 0:
        raise ValueError(f"alpha = {alpha} and n = {n} give no pattern. Raise one of them.")
    check_kinds(entries, teacher)
    covariance = for_size(checked_covariance(covariance), n)
    # Patterns that one device cannot hold stay on the host, until a run cuts them into blocks.
    fits = 4 * m * n <= room_for_patterns(default_device())
    with working_on(None if fits else host_device()), device_memory():
        if platform() == "cpu":
            require_memory(4 * m * n, f"An instance with N = {n} and M = {m}")
        rows, binary = padded_rows(m, n), entries == "binary"
        return draw_instance(as_key(key), (m, n), rows, binary, teacher, covariance)
