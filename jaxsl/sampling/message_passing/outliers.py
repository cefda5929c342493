"""Single rows and columns that set patterns apart from independent ones. A spectrum misses them.

Each row is sketched by the signs of its products with random directions, for half a pair of the
sampler's products. Rows at an angle θ differ in a share θ/π of those bits, so twins tend to agree
on a random band of them, and sorting by it brings them side by side.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.instance import Instance
from jaxsl.numerics.compiling import compiled
from jaxsl.sampling.patterns import Patterns

_BITS, _BANDS, _CANDIDATES = 128, 32, 64
# Rows count as twins from this correlation on, or from what chance could give, if that is more.
_CORRELATION = 0.6
# The cube root of a column's mean square may be this far from 1, beyond chance.
_COLUMN_SLACK = 0.15


@compiled
def _sketch(patterns: Patterns, directions: Any) -> tuple[Array, Array]:
    """Each row's bits in two words, and each column's mean square once the rows are normalized."""
    bits = jnp.packbits(jnp.matmul(patterns.matrix, directions.astype(jnp.float32)) > 0, axis=1)
    shares = patterns.present.astype(jnp.float32) / patterns.norms
    columns = jnp.sum(shares[:, None] * patterns.matrix**2, axis=0)
    return bits, columns / jnp.mean(columns)


def _likely_twins(words: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pairs of rows whose bits agree or disagree most, among neighbours in some band."""
    width, found = min(len(words).bit_length() + 2, 32), []
    for band in range(_BANDS):
        places = rng.choice(64, width, replace=False).astype(np.uint64)
        mask, word = np.sum(np.uint64(1) << places), words[:, band % 2]
        order = np.argsort(np.minimum(word & mask, ~word & mask))  # a row and its opposite alike
        ranked = words[order]
        differing = np.bitwise_count(ranked[1:] ^ ranked[:-1]).astype(np.int16)
        likeness = np.abs(differing[:, 0] + differing[:, 1] - _BITS // 2)
        best = np.flatnonzero(likeness > _BITS // 6)
        found.append(np.stack([likeness[best], order[best], order[best + 1]], axis=1))
    pairs = np.concatenate(found)
    return np.sort(pairs[np.argsort(-pairs[:, 0], kind="stable")[:_CANDIDATES], 1:], axis=1)


def outlier(instance: Instance, patterns: Patterns, fetch: Callable[[Any], Any]) -> str | None:
    """A twin row or an odd column, in words, if there is one. `fetch` brings arrays to the host."""
    (m, n), rng = (instance.m, instance.n), np.random.default_rng(0)
    directions = rng.integers(-127, 128, (n, _BITS), np.int8)
    (bits, columns), present = fetch((_sketch(patterns, directions), patterns.present))
    rows = np.flatnonzero(present)
    pairs = rows[_likely_twins(np.ascontiguousarray(bits[rows]).view(np.uint64), rng)]
    first, second = np.asarray(instance.patterns)[pairs.T].astype(np.float64)
    cosines = np.vecdot(first, second) / np.sqrt(
        np.vecdot(first, first) * np.vecdot(second, second)
    )
    least = min(max(_CORRELATION, math.sqrt((4 * math.log(m) + 14) / n)), 0.999)
    if np.abs(cosines).max(initial=0) > least:
        worst = np.argmax(np.abs(cosines))
        a, b = pairs[worst]
        return f"rows {a} and {b} have a correlation of {cosines[worst]:.2f}"
    worst = np.argmax(np.abs(np.cbrt(columns) - 1))
    if abs(np.cbrt(columns[worst]) - 1) > _COLUMN_SLACK + 2 * math.sqrt(2 / m):
        return f"column {worst} has {columns[worst]:.2g} times the mean square of the others"
    return None
