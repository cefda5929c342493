"""Tests of whether patterns look as if their entries were independent, which AMP assumes.

The first test is of the spectrum. For rows of unit norm with independent entries, XᵀX follows the
Marchenko–Pastur law: mean α, variance α, and no eigenvalue beyond (1 + √α)². Random probes estimate
the variance and the largest eigenvalue, for about the cost of one iteration of the sampler.

The second looks for single odd rows and columns, which a spectrum misses. Each row is sketched by
the signs of its products with random directions, for half a pair of the sampler's products. Rows at
an angle θ differ in a fraction θ/π of those bits, so near copies tend to agree on a random band of
them, and then fall into the same bucket of a hash table.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsl.backend.compiling import compiled
from jaxsl.models.instance import Instance
from jaxsl.numerics.hashing import scrambled
from jaxsl.patterns.linear_map import Patterns, product

# A row's sketch has this many bits. So many bands of them are tried, and each offers so many pairs.
_BITS, _BANDS, _CANDIDATES = 128, 32, 4
# A band is summed in float32, which holds this many bits.
_WIDEST_BAND = 24
# Rows count as twins from this correlation on, or from what chance could give, if that is more.
_CORRELATION = 0.6
# The cube root of a column's mean square may be this far from 1, beyond chance.
_COLUMN_SLACK = 0.15
_PROBES, _POWER_STEPS = 16, 8
# How far the variance may be from α, and the top eigenvalue's distance from α may exceed that of
# the edge, as fractions. Inside these, AMP's overlap stays within about 0.005 of VAMP's.
# Fitted: `python -m benchmarks.constants independence`.
_VARIANCE_SLACK, _EDGE_SLACK = 0.03, 0.15


class Twins(NamedTuple):
    """Two rows that are more alike than chance allows."""

    first: int
    second: int
    correlation: float


class OddColumn(NamedTuple):
    """A column whose mean square, over that of the others, is far from 1."""

    column: int
    square: float


def _sketch(patterns: Patterns) -> Bool[Array, "m bits"]:
    """Return the sign of each row's product with a fixed set of random directions."""
    n = patterns.shape[1]
    words = scrambled(jnp.arange(_BITS * n, dtype=jnp.uint32)).reshape(_BITS, n)
    directions = (words >> 24).astype(jnp.float32) - 127.5
    return product(patterns.matrix, directions.T) > 0


def _likely_twins(bits: Bool[Array, "m bits"], present: Array) -> Int[Array, "2 pairs"]:
    """Return the pairs of rows whose bits agree or disagree most, among those in one bucket."""
    m, rng = len(bits), np.random.default_rng(0)
    width = min(m.bit_length() + 2, _WIDEST_BAND)
    values = np.zeros((_BANDS, _BITS), np.float32)
    for band in values:
        band[rng.choice(_BITS, width, replace=False)] = 2.0 ** np.arange(width)
    bands = product(jnp.asarray(values), bits.T.astype(jnp.float32)).astype(jnp.int32)
    shifts, rows = np.arange(32, dtype=np.uint32)[None, None], jnp.arange(m, dtype=jnp.int32)
    words = jnp.sum(bits.reshape(m, -1, 32).astype(jnp.uint32) << shifts, 2, jnp.uint32)

    def in_band(band: Int[Array, " m"]) -> Array:
        bucket = jnp.minimum(band, 2**width - 1 - band)  # a row and its opposite alike
        last = jnp.zeros(2 ** (width - 1), jnp.int32).at[bucket].max(jnp.where(present, rows, 0))
        partner = last[bucket]
        differing = jnp.sum(jax.lax.population_count(words ^ words[partner]), 1, jnp.float32)
        likeness = jnp.where(present & (partner > rows), jnp.abs(differing - _BITS / 2), -1)
        scores, best = jax.lax.top_k(likeness, min(_CANDIDATES, m))
        return jnp.stack([best, jnp.where(scores < 0, best, partner[best])])

    return jax.lax.map(in_band, bands).swapaxes(0, 1).reshape(2, -1)


def extremes(patterns: Patterns) -> tuple[Int[Array, "3"], Float[Array, "2"]]:
    """Return the two rows that are most alike, and the column whose size is oddest.

    The first result holds the three indices. The second holds the rows' correlation, and the
    column's mean square once the rows are normalized.
    """
    pairs = _likely_twins(_sketch(patterns), patterns.present)
    first, second = patterns.matrix[pairs] * jax.lax.rsqrt(patterns.norms[pairs])[..., None]
    cosines = jnp.where(pairs[0] == pairs[1], 0, jnp.mean(first * second, axis=1))
    shares = patterns.present.astype(jnp.float32) / patterns.norms
    columns = jnp.sum(shares[:, None] * patterns.matrix**2, axis=0)
    columns /= jnp.mean(columns)
    pair, column = jnp.argmax(jnp.abs(cosines)), jnp.argmax(jnp.abs(jnp.cbrt(columns) - 1))
    places = jnp.append(pairs[:, pair], column.astype(jnp.int32))
    return places, jnp.stack([cosines[pair], columns[column]])


def _twin_correlation(count: int, length: int) -> float:
    """Return the correlation from which two of so many vectors of this length count as twins."""
    return min(max(_CORRELATION, math.sqrt((4 * math.log(count) + 14) / length)), 0.999)


def has_twin_columns(instance: Instance) -> bool:
    """Return whether two columns are more alike than chance allows. It costs MN², on the host."""
    columns = np.asarray(instance.patterns)
    columns = (columns / np.linalg.norm(columns, axis=0).clip(1e-30)).astype(np.float32)
    cosines = np.triu(columns.T @ columns, 1)
    return bool(np.abs(cosines).max() > _twin_correlation(instance.n, instance.m))


def outlier(instance: Instance, places: Array, sizes: Array) -> Twins | OddColumn | None:
    """Return the twin rows or the odd column among the `extremes`, if there is one."""
    m, n = instance.m, instance.n
    (first, second, column), (cosine, square) = places.tolist(), sizes.tolist()
    if abs(cosine) > _twin_correlation(m, n):
        return Twins(first, second, cosine)
    if abs(np.cbrt(square) - 1) > _COLUMN_SLACK + 2 * math.sqrt(2 / m):
        return OddColumn(column, square)
    return None


class Spectrum(NamedTuple):
    """The variance and the top eigenvalue of XᵀX, each over its value for independent entries."""

    variance: float
    edge: float
    independent: bool


class Survey(NamedTuple):
    """The patterns' spectrum and, if that is as expected, any row or column that is not."""

    spectrum: Spectrum
    outlier: Twins | OddColumn | None
    whitened: bool = False  # whether they were whitened by their known covariance for the test

    @property
    def independent(self) -> bool:
        return self.spectrum.independent and self.outlier is None


@compiled
def probe(patterns: Patterns) -> tuple[Array, Array, Array]:
    """Return the fields of a `Spectrum` as arrays."""
    n = patterns.shape[1]
    alpha = jnp.maximum(jnp.sum(patterns.present.astype(jnp.float32)), 1) / n

    def centred(w: Array) -> Array:
        return patterns.backward(patterns.forward(w) / patterns.norms) - alpha * w

    def power_step(_: int, w: Array) -> Array:
        return centred(w / jnp.maximum(jnp.linalg.norm(w), 1e-30))

    images = jax.vmap(centred)(jax.random.normal(jax.random.key(0), (_PROBES, n), jnp.float32))
    longest = images[jnp.argmax(jnp.sum(images**2, axis=1))]
    top = jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, power_step, longest))
    variance, edge = jnp.mean(images**2) / alpha, top / (1 + 2 * jnp.sqrt(alpha))
    # Four standard deviations of the estimate, from the probes and from the instance itself.
    m = jnp.sum(patterns.given, dtype=jnp.float32)
    noise = 4 * jnp.sqrt(2 * (2 + n / m) / (_PROBES * n)) + 4 / jnp.minimum(m, n)
    usual = jnp.abs(variance - 1) <= _VARIANCE_SLACK + jnp.minimum(noise, 0.5)
    return variance, edge, usual & (edge <= 1 + _EDGE_SLACK)


def looks_independent(patterns: Patterns) -> Array:
    """Return whether the patterns pass the test of the spectrum, as a pure function."""
    return probe(jax.lax.stop_gradient(patterns))[2]


def spectrum(patterns: Patterns) -> Spectrum:
    """Test the patterns. The probes are fixed, so the answer depends on the patterns alone."""
    variance, edge, independent = probe(patterns)
    return Spectrum(float(variance), float(edge), bool(independent))
