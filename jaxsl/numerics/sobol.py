"""Sobol's points, with Owen's scrambling done by a hash (Burley, JCGT 9(4), 1)."""

import functools

import jax.numpy as jnp
import numpy as np
import scipy
from jax.typing import DTypeLike
from jaxtyping import Array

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
