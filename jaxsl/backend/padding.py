"""Padding of a matrix's rows to one of a few sizes, so that one compiled program serves many M."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

# These are the padded sizes up to a power of two, in 32nds of it. Each is under 15% above the last.
_FINE = 18, 20, 22, 25, 28, 32
# A small product takes far less time than its compilation, so small matrices have fewer sizes.
# Each tier has the most rows, the most entries, and the sizes in 32nds.
_COARSE = (256, 2**16, (32,)), (512, 2**18, (24, 32))
_LEAST_ROWS = 16
# Past this many rows, `_STAGGER` more are added to each size. At a multiple of a large power of
# two, the rows of an array compete for one set of a CPU's cache, and an iteration takes 6% longer.
_ALIASED_ROWS, _STAGGER = 1024, 16
# In a sweep over loads, matrices of up to this many entries share yet fewer sizes.
_SWEPT_ENTRIES = 2**19
# Padding makes a copy, so a matrix with more entries than this is not padded.
MOST_COPIED = 100_000_000


def _size_from(m: int, n: int) -> int:
    """Return the least of the standard sizes that holds m rows of n columns."""
    top = 1 << (m - 1).bit_length()
    if top <= _LEAST_ROWS and _LEAST_ROWS * n <= _COARSE[0][1]:
        return _LEAST_ROWS
    sizes = next((x for rows, entries, x in _COARSE if top <= rows and top * n <= entries), _FINE)
    return next(size * top // 32 for size in sizes if size * top // 32 >= m)


def padded_rows(m: int, n: int = 1) -> int:
    """Return the number of rows to which a matrix of shape (m, n) is padded."""
    if m * n > MOST_COPIED:
        return m
    if m > _ALIASED_ROWS:
        return _size_from(max(m - _STAGGER, _ALIASED_ROWS + 1), n) + _STAGGER
    return _size_from(m, n)


def swept_rows(m: int, n: int) -> int:
    """Return the padded number of rows for a sweep over loads, where compiling takes longest.

    It is a power of two if the matrix is small enough. All loads m/n up to 1 then share one size,
    or failing that all loads up to ¼. It is never below `padded_rows`.
    """
    sizes = (1 << (size - 1).bit_length() for size in (max(m, n), max(m, n // 4)))
    return max(padded_rows(m, n), next((x for x in sizes if x * n <= _SWEPT_ENTRIES), 0))


def pad_rows(array: Array | np.ndarray, rows: int, mode: str = "constant") -> Any:
    """Return a NumPy or JAX array padded to this many rows. An empty array stays empty.

    The new rows are zeros, or with the mode "edge" copies of the last row.
    """
    if len(array) in (0, rows):
        return array
    pad: Any = np.pad if isinstance(array, np.ndarray) else jnp.pad
    return pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), mode)
