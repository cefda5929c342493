"""Random instances."""

import contextlib
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.models.instance import Instance, Teacher
from jaxsl.models.memory import require_memory, room_for_patterns
from jaxsl.models.parameters import cast, count, positive

# Rows are drawn this many at a time: the generator's temporaries are several times its output.
_ROWS_AT_ONCE = 256


def as_key(key: Any) -> PRNGKeyArray:
    """Check a JAX random key, new style or old, and return it in the new style."""
    if eqx.is_array(key):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key
        if key.dtype == jnp.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(key)
    raise TypeError(f"The first argument must be one key, such as jax.random.key(0), not {key!r}.")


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


@eqx.filter_jit
def _generate(
    key: PRNGKeyArray, m: int, n: int, binary: bool, teacher: Teacher | None
) -> tuple[Array, Array, Array | None]:
    patterns_key, labels_key, teacher_key = jax.random.split(key, 3)

    def write_block(block: Array, patterns: Array) -> Array:
        start = jnp.minimum(block * rows, m - rows).astype(jnp.uint32)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            patterns_key, start + jnp.arange(rows, dtype=jnp.uint32)
        )
        drawn = jax.vmap(lambda row_key: _draw(row_key, n, binary))(keys)
        return jax.lax.dynamic_update_slice_in_dim(patterns, drawn, start, 0)

    rows = min(m, _ROWS_AT_ONCE)
    patterns = jax.lax.fori_loop(0, -(-m // rows), write_block, jnp.zeros((m, n), jnp.float32))
    if teacher is None:
        return patterns, _draw(labels_key, m, binary=True), None
    teacher = cast(teacher, jnp.float32)
    weights = _teacher_weights(teacher_key, n, teacher)
    field = jnp.matmul(patterns, weights, precision="highest") / n**0.5
    field += teacher.noise * _draw(labels_key, m, binary=False)
    return patterns, 1 - 2 * (field < 0).astype(jnp.float32), weights


def random_instance(
    key: PRNGKeyArray,
    n: int,
    alpha: float,
    teacher: Teacher | None = None,
    entries: Literal["gaussian", "binary"] = "gaussian",
) -> Instance:
    """Draw round(α·n) patterns with independent entries, standard normal or ±1, in float32.

    The labels are random, or come from `teacher`, whose weights are kept in `.teacher_weights`.
    """
    n = count("n", n)
    m = round(float(positive("alpha", alpha)) * n)
    if m == 0:
        raise ValueError(f"alpha = {alpha} and n = {n} give no pattern. Raise one of them.")
    if entries not in ("gaussian", "binary"):
        raise ValueError(f'entries must be "gaussian" or "binary", not {entries!r}.')
    if teacher is not None and not isinstance(teacher, Teacher):
        raise TypeError(f"teacher must be a Teacher or None, not {teacher!r}.")
    require_memory(4 * m * n, f"An instance with N = {n} and M = {m}")
    # Patterns that one device cannot hold stay on the host, until a run cuts them into blocks.
    fits = 4 * m * n <= room_for_patterns(jax.local_devices()[0])
    with contextlib.nullcontext() if fits else jax.default_device("cpu"):
        patterns, labels, weights = _generate(as_key(key), m, n, entries == "binary", teacher)
    return Instance(patterns, labels, teacher_weights=weights, teacher=teacher)
