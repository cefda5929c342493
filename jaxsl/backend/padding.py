"""A few sizes for each doubling of the rows, so that one compiled program serves many."""

from typing import Any

import jax.numpy as jnp
import numpy as np

# The sizes up to a power of two, in 32nds of it. None is 15% above the one before.
_FINE = 18, 20, 22, 25, 28, 32
# A small product takes far less time than its compilation. So up to these rows and entries, there
# are fewer sizes.
_COARSE = (256, 2**16, (32,)), (512, 2**18, (24, 32))
_LEAST_ROWS = 16
# Past this many rows, each size has a few more. At a multiple of a large power of two, the rows of
# an array compete for one set of a CPU's cache, and an iteration takes 6% longer.
_ALIASED_ROWS, _STAGGER = 1024, 16
# In a sweep over loads, matrices of up to this many entries share yet fewer sizes.
_SWEPT_ENTRIES = 2**19
# Padding makes a copy, and a matrix with more entries than this gets none.
MOST_COPIED = 100_000_000


def _size_from(m: int, n: int) -> int:
    top = 1 << (m - 1).bit_length()
    if top <= _LEAST_ROWS and _LEAST_ROWS * n <= _COARSE[0][1]:
        return _LEAST_ROWS
    sizes = next((x for rows, entries, x in _COARSE if top <= rows and top * n <= entries), _FINE)
    return next(size * top // 32 for size in sizes if size * top // 32 >= m)


def padded_rows(m: int, n: int = 1) -> int:
    """The number of rows that a matrix of shape (m, n) is filled up to."""
    if m * n > MOST_COPIED:
        return m
    if m > _ALIASED_ROWS:
        return _size_from(max(m - _STAGGER, _ALIASED_ROWS + 1), n) + _STAGGER
    return _size_from(m, n)


def swept_rows(m: int, n: int) -> int:
    """Like `padded_rows`, where many loads follow each other, and compiling would take longest.

    It is a power of two. The loads up to 1 share one, or else those up to ¼, if it is that small.
    """
    sizes = (1 << (size - 1).bit_length() for size in (max(m, n), max(m, n // 4)))
    return max(padded_rows(m, n), next((x for x in sizes if x * n <= _SWEPT_ENTRIES), 0))


def pad_rows(array: Any, rows: int, mode: Any = "constant") -> Any:
    """A NumPy or JAX array with zeros after it, or for the mode "edge" with its last row again."""
    if len(array) in (0, rows):
        return array
    pad: Any = np.pad if isinstance(array, np.ndarray) else jnp.pad
    return pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), mode)
