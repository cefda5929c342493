"""Hashes of 32-bit words, in integer arithmetic that NumPy and every device do alike.

They give cheap random bits, checksums of matrices, and Owen's scrambling of Sobol's points (Burley,
JCGT 9(4), 1).
"""

import functools
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
import scipy
from jax.typing import DTypeLike
from jaxtyping import Array

Words = TypeVar("Words", Array, np.ndarray)

_GOLDEN = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio
# Swapping the bits under each mask with those a shift away, in turn, reverses a word.
_SWAPS = ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0x0000FFFF))


def scrambled(words: Words) -> Words:
    """Return a hash of each uint32, in which each bit affects every bit of the result.

    It is Appleby's finalizer of MurmurHash3.
    """
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def checksum(table: Array | np.ndarray, first_row: int = 0) -> Array | np.uint32:
    """Return a uint32 checksum of a matrix's entries and their positions.

    The checksums of its blocks of rows add up to that of the whole, modulo 2³², if each block is
    given the index of its `first_row`.
    """
    xp = np if isinstance(table, np.ndarray) else jnp
    if table.dtype.itemsize == 8:  # the upper half of this product depends on every bit
        words = ((table.view(np.uint64) * np.uint64(_GOLDEN)) >> 32).astype(np.uint32)
    else:
        words = (table if table.dtype.itemsize == 4 else table.astype(np.float32)).view(np.uint32)
    rows = scrambled(xp.arange(first_row, first_row + len(words), dtype=np.uint32))
    columns = xp.arange(words.shape[1], dtype=np.uint32) * np.uint32(_GOLDEN >> 32)
    sums = scrambled(words + rows[:, None] + columns[None]).sum(axis=1, dtype=np.uint32)
    return scrambled(sums).sum(dtype=np.uint32)


def _reversed(words: Array) -> Array:
    """Return each uint32 with the order of its bits reversed."""
    for shift, mask in _SWAPS:
        words = ((words >> shift) & np.uint32(mask)) | ((words & np.uint32(mask)) << shift)
    return words


@functools.lru_cache(8)
def net(dimensions: int, points: int) -> np.ndarray:
    """Return Sobol's points as uint32 fractions of 2³², with the shape (dimensions, points).

    The number of points must be a power of two.
    """
    cube = scipy.stats.qmc.Sobol(dimensions, scramble=False).random(points)
    return np.ascontiguousarray((cube.T * 2.0**32).astype(np.uint32))


def scramble(words: Array, first: Array, second: Array) -> Array:
    """Return one coordinate of a Sobol net, scrambled by the random words `first` and `second`.

    Each point is then exactly uniform. The constants are Vegdahl's. They are even, so in a product
    with one of them each bit affects only higher bits.
    """
    words = _reversed(words)
    words = ((words ^ (words * np.uint32(0x3D20ADEA))) + first) * (second | np.uint32(1))
    words = words ^ (words * np.uint32(0x05526C56))
    return _reversed(words ^ (words * np.uint32(0x53A22864)))


def as_fraction(words: Array, dtype: DTypeLike) -> Array:
    """Return uint32 words as uniform numbers x on (0, 1), with x − 1 in place of any above ½.

    Both ends of the interval then keep their digits, and the result is never 0. `tails.quantile`
    takes its fractions in this form.
    """
    return (words.view(jnp.int32).astype(dtype) + 0.5) * 2.0**-32
