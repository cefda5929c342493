"""From an instance to `Patterns` on the device: rounded to float32, padded, and fingerprinted."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.inference.patterns import Patterns, signed
from jaxsl.models.instance import Instance, row_blocks
from jaxsl.numerics.compiling import being_compiled, compiled, is_traced
from jaxsl.numerics.float64 import device_has_float64
from jaxsl.numerics.hardware import brought_here, platform
from jaxsl.numerics.hashing import checksum
from jaxsl.numerics.padding import MOST_COPIED, pad_rows, padded_rows

# A checksum for each of the patterns, the labels and the offsets.
Fingerprint = tuple[int, ...]
# The host pads this many entries of its own memory in far less time than a program compiles.
_FEW_ENTRIES = 2**17


def arrays_of(instance: Instance) -> list[Any]:
    """Those that have a row a pattern."""
    return [instance.patterns, instance.labels, instance.offsets]


def _has_jax_type(array: np.ndarray) -> bool:
    return array.dtype.isnative and array.dtype.itemsize <= 8


def _host_checksum(array: Any) -> int:
    """JAX's arrays cannot change, and count as 0."""
    if not isinstance(array, np.ndarray):
        return 0
    table, kind = array.reshape(len(array), -1), None if _has_jax_type(array) else np.float64
    blocks = ((np.ascontiguousarray(table[rows], kind), rows.start) for rows in row_blocks(table))
    return sum(int(checksum(*block)) for block in blocks) % 2**32


def fingerprint(instance: Instance) -> Fingerprint:
    """Of an instance's NumPy arrays, which their owner can change in place."""
    return tuple(map(_host_checksum, arrays_of(instance)))


@compiled
def _prepared(
    arrays: Sequence[Any], rows: int, summed: tuple[int, ...], with_matrix: bool
) -> tuple[Any, dict[int, Any]]:
    sums = {k: checksum(arrays[k].reshape(len(arrays[k]), -1)) for k in summed}
    rounded = jax.tree.map(lambda x: pad_rows(x.astype(jnp.float32), rows), arrays)
    matrix, *others = jax.tree.leaves(signed(*rounded), is_leaf=lambda x: x is None)
    return (matrix if with_matrix else None, *others), sums


def prepared(
    arrays: Sequence[Any], rows: int, summed: tuple[int, ...] = ()
) -> tuple[Patterns, dict[int, Any]]:
    """Patterns of this many rows, and the checksums of the arrays that are to be `summed`."""
    matrix = arrays[0]
    ready = isinstance(matrix, jax.Array) and (len(matrix), matrix.dtype) == (rows, jnp.float32)
    (copy, *others), sums = _prepared(arrays, rows, summed, with_matrix=not ready)
    return Patterns(matrix if ready else copy, *others), sums


def _is_for_the_host(array: Any) -> bool:
    """The host also rounds what the device cannot hold, or may lack the room for."""
    if not isinstance(array, np.ndarray):
        return array is not None and array.size <= _FEW_ENTRIES and platform() == "cpu"
    if array.dtype.itemsize == 8 and not device_has_float64():
        return True
    return not (_FEW_ENTRIES < array.size <= MOST_COPIED and _has_jax_type(array))


def to_device(instance: Instance, rows: int | None = None) -> tuple[Patterns, Fingerprint]:
    """On the default device, with this many rows; by default its `padded_rows`."""
    rows, arrays = rows or padded_rows(instance.m, instance.n), brought_here(arrays_of(instance))
    sums = [0] * len(arrays)
    for k, array in enumerate(arrays):
        if _is_for_the_host(array):
            sums[k] = _host_checksum(array)
            arrays[k] = jax.device_put(pad_rows(np.array(array, np.float32), rows))
    summed = tuple(k for k, array in enumerate(arrays) if isinstance(array, np.ndarray))
    with jax.enable_x64(device_has_float64()):  # or JAX would round float64 on the host
        patterns, found = prepared(arrays, rows, summed)
    return patterns, tuple(int(found.get(k, known)) for k, known in enumerate(sums))


def patterns_of(instance: Instance) -> Patterns:
    """Those of an instance that may be traced."""
    arrays = arrays_of(instance)
    if not (is_traced(arrays) or being_compiled()):
        return to_device(instance)[0]
    rounded = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), arrays)
    return prepared(rounded, padded_rows(instance.m, instance.n))[0]
