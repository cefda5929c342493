"""Scrambled bits, from integer arithmetic that NumPy and every device do alike.

Sobol's points, with Owen's scrambling done by a hash (Burley, JCGT 9(4), 1).
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax.typing import DTypeLike
from jaxtyping import Array

_GOLDEN = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio


def scrambled(words: Any) -> Any:
    """Appleby's finalizer of MurmurHash3, for uint32. Each bit sways every bit of the result."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def checksum(table: Any, first_row: int = 0) -> Any:
    """Of the bits of a matrix and their places. Those of its blocks of rows add up, modulo 2³²."""
    xp: Any = np if isinstance(table, np.ndarray) else jnp
    if table.dtype.itemsize == 8:  # the upper half of this product depends on every bit
        words = ((table.view(np.uint64) * np.uint64(_GOLDEN)) >> 32).astype(np.uint32)
    else:
        words = (table if table.dtype.itemsize == 4 else table.astype(np.float32)).view(np.uint32)
    rows = scrambled(xp.arange(first_row, first_row + len(words), dtype=np.uint32))
    columns = xp.arange(words.shape[1], dtype=np.uint32) * np.uint32(_GOLDEN >> 32)
    sums = scrambled(words + rows[:, None] + columns[None]).sum(axis=1, dtype=np.uint32)
    return scrambled(sums).sum(dtype=np.uint32)


_SWAPS = ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0x0000FFFF))


def _reversed(words: Array) -> Array:
    for shift, mask in _SWAPS:
        words = ((words >> shift) & np.uint32(mask)) | ((words & np.uint32(mask)) << shift)
    return words


@functools.lru_cache(8)
def net(dimensions: int, points: int) -> np.ndarray:
    """(dimensions, points), as 32 bits each. The number of points is a power of two."""
    cube = scipy.stats.qmc.Sobol(dimensions, scramble=False).random(points)
    return np.ascontiguousarray((cube.T * 2.0**32).astype(np.uint32))


def scramble(words: Array, first: Array, second: Array) -> Array:
    """One coordinate, shuffled by two random words. Each point is then exactly uniform.

    The constants are Vegdahl's. In a product with an even one, each bit sways only higher bits.
    """
    words = _reversed(words)
    words = ((words ^ (words * np.uint32(0x3D20ADEA))) + first) * (second | np.uint32(1))
    words = words ^ (words * np.uint32(0x05526C56))
    return _reversed(words ^ (words * np.uint32(0x53A22864)))


def as_share(words: Array, dtype: DTypeLike) -> Array:
    """A uniform x on (0, 1), with x − 1 in the place of any above ½. It is never 0."""
    return (words.view(jnp.int32).astype(dtype) + 0.5) * 2.0**-32
