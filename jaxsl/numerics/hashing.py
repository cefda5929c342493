"""Scrambled bits, from integer arithmetic that NumPy and every device do alike."""

from typing import Any

import jax.numpy as jnp
import numpy as np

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
