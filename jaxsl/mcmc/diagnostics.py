"""Rank-normalised effective sample size and R-hat (Vehtari et al., arXiv 1903.08008)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsl.backend.compiling import compiled
from jaxsl.patterns.linear_map import product

LEAST_DRAWS = 4
# Ranks cost a sort, so they are taken only in the directions that look worst without them: this
# many by their means, and as many by their spreads.
_SUSPECTS = 4
# Principal axes are looked for while there are this many draws for each of at most so many weights.
_DRAWS_A_WEIGHT, _MOST_WEIGHTS = 4, 2000
_MOST_DRAWS_FOR_AXES = 20_000


class Mixing(NamedTuple):
    """The least ESS and the greatest R-hat over all directions that were looked at."""

    ess: Float[Array, ""]
    rhat: Float[Array, ""]


def _halves(series: Array) -> Array:
    half = series.shape[1] // 2
    return jnp.concatenate([series[:, :half], series[:, -half:]])


def _mirror_negatives(bits: Array) -> Array:
    """From the bits of floats to integers in the same order, which sort several times faster."""
    return jnp.where(bits < 0, -(bits & jnp.iinfo(bits.dtype).max), bits)


def _scores_and_median(values: Array) -> tuple[Array, Array]:
    """The normal quantile of each value's rank. Equal values share theirs."""
    size, flat = values.size, values.ravel()
    keys = _mirror_negatives(flat.view(f"int{8 * flat.itemsize}"))
    ordered = jax.lax.sort(keys, is_stable=False)
    below = jnp.searchsorted(ordered, keys)
    equal = jnp.zeros(size, flat.dtype).at[below].add(1)[below]
    ranks = below.astype(flat.dtype) + (equal + 1) / 2
    middle = ordered[(size - 1) // 2 : size // 2 + 1]
    median = jnp.mean(jnp.sign(middle).astype(flat.dtype) * jnp.abs(middle).view(flat.dtype))
    return jax.scipy.special.ndtri((ranks - 3 / 8) / (size + 1 / 4)).reshape(values.shape), median


def _plain_rhat(halves: Array) -> Array:
    """Of (chains, draws, ...). It is infinite where no chain varies."""
    within = (halves - halves[:, :1]).var(axis=1, ddof=1).mean(axis=0)
    ratio = halves.mean(axis=1).var(axis=0, ddof=1) / jnp.maximum(within, 1e-30)
    return jnp.where(within > 1e-20, jnp.sqrt(1 - 1 / halves.shape[1] + ratio), jnp.inf)


def _plain_ess(halves: Array, counted: Array) -> Array:
    """The autocorrelations are summed by Geyer's initial monotone sequence."""
    n, means = halves.shape[1], halves.mean(axis=1)
    powers = jnp.abs(jnp.fft.rfft(halves - means[:, None], 2 * n)) ** 2
    covariance = jnp.fft.irfft(jnp.mean(powers, axis=0, where=counted[:, None]))[:n] / n
    total = covariance[0] + means.var(ddof=1, where=counted)
    correlation = (1 - (covariance[0] * n / (n - 1) - covariance) / total).at[0].set(1)
    pairs = correlation[: n // 2 * 2].reshape(-1, 2).sum(axis=1)[: max(n - 3, 0) // 2 + 1]
    last = jnp.argmax(jnp.append(pairs[:-1] <= 0, True))
    tail = jnp.where(pairs[last] >= 0, correlation[2 * last], jnp.maximum(correlation[2 * last], 0))
    time = 2 * jnp.sum(jax.lax.cummin(pairs), where=jnp.arange(len(pairs)) < last) - 1 + tail
    size = n * jnp.sum(counted, dtype=halves.dtype)
    return jnp.where(size > 0, size / jnp.maximum(time, 1 / jnp.log10(size)), 0)


@compiled
def ess_and_rhat(series: Float[ArrayLike, "chains draws"]) -> Mixing:
    """The bulk ESS and the rank-normalised R-hat of one quantity.

    A chain that never moved adds nothing to the ESS.
    """
    halves = _halves(jnp.asarray(series))
    scores, median = _scores_and_median(halves)
    folded = _scores_and_median(jnp.abs(halves - median))[0]
    ess = _plain_ess(scores, jnp.tile(jnp.ptp(series, axis=1) > 0, 2))
    return Mixing(ess, jnp.maximum(_plain_rhat(scores), _plain_rhat(folded)))


def _standardized(draws: Array) -> Array:
    shifted = draws - draws[:1, :1]  # or the mean would lose its digits
    centred = shifted - shifted.mean(axis=(0, 1), keepdims=True)
    return centred / jnp.maximum(jnp.sqrt(jnp.mean(centred**2, axis=(0, 1), keepdims=True)), 1e-30)


def _principal_axes(points: Array) -> Array:
    """As rows. The covariance itself would lose the narrow ones in float32."""
    tall = jnp.linalg.qr(points, mode="r") if len(points) > 2 * points.shape[1] else points
    return jnp.linalg.svd(tall, full_matrices=False)[2]


def _suspects(draws: Array) -> Array:
    """The coordinates in which the chains differ most, in their means or in their spreads."""
    halves, count = _halves(draws), min(_SUSPECTS, draws.shape[2])
    worst = [jax.lax.top_k(_plain_rhat(x), count)[1] for x in (halves, jnp.abs(halves))]
    return jnp.moveaxis(draws[..., jnp.concatenate(worst)], 2, 0)


def _slowest(draws: Array) -> Array:
    """Each half of the chains, along the direction in which those of the other half differ most.

    A direction that is chosen and judged on the same chains would look slow by chance. The two
    directions need not be alike, so each half is ranked by itself before they are joined.
    """

    def direction(part: Array) -> Array:
        means = _halves(part).mean(axis=1)
        return _principal_axes(means - means.mean(axis=0, keepdims=True))[0]

    half = len(draws) // 2
    # Not vmap: on a CPU, jaxlib can hang if several devices each factor a batch of matrices.
    first, second = jax.lax.map(direction, jnp.stack([draws[:half], draws[-half:]]))
    series = product(draws[:half], second), product(draws[half:], first)
    return jnp.concatenate([_scores_and_median(x)[0] for x in series])


@compiled
def mixing(
    draws: Float[ArrayLike, "chains draws n"], valid: Bool[Array, " chains"] | None = None
) -> Mixing:
    """Over the weights, their principal axes, and the slowest direction, of the `valid` chains.

    Both figures are NaN with fewer than four draws, or with no such chain.
    """
    draws = jnp.asarray(draws)
    (chains, length, n), share = draws.shape, jnp.ones((), draws.dtype)
    if length < LEAST_DRAWS:
        return Mixing(share * jnp.nan, share * jnp.nan)
    if valid is not None:  # copies fill the gaps, each beside its original
        share = jnp.mean(valid.astype(draws.dtype))
        places = (share * (jnp.arange(chains, dtype=draws.dtype) + 0.5)).astype(jnp.int32)
        draws = jnp.where(share > 0, draws[jnp.argsort(~valid, stable=True)[places]], 0)
    bases = [_standardized(draws)]
    if _DRAWS_A_WEIGHT * n <= min(chains * length, _DRAWS_A_WEIGHT * _MOST_WEIGHTS):
        some = bases[0].reshape(-1, n)[:: 1 + chains * length // _MOST_DRAWS_FOR_AXES]
        bases.append(_standardized(product(bases[0], _principal_axes(some).T)))
    series = _suspects(jnp.concatenate(bases, axis=2))
    if chains >= 4:
        series = jnp.concatenate([series, _slowest(bases[-1])[None]])
    ess, rhat = jax.vmap(ess_and_rhat)(series)
    return Mixing(*(jnp.where(share > 0, x, jnp.nan) for x in (share * ess.min(), rhat.max())))


def greatest_rhat(chains: ArrayLike, draws: float, limit: float) -> Float[Array, ""]:
    """A limit on R-hat, raised by what chance adds to the greatest of many, in few short chains.

    Fitted: `python -m benchmarks.constants rhat`.
    """
    return limit * jnp.sqrt(1 + 32 / (draws * jnp.sqrt(2 * jnp.asarray(chains, jnp.float32) - 1)))
