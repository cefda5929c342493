"""Rank-normalised effective sample size (ESS) and R-hat (Vehtari et al., arXiv 1903.08008).

Each chain is split into two halves of n draws, and each draw is replaced by the normal quantile of
its rank. Let W be the mean variance within a half, B the variance of the halves' means, and ρₜ the
autocorrelation at the lag t. Then

    R-hat = √(1 − 1/n + B/W),    ESS = (number of draws)/(1 + 2·Σₜ ρₜ).

`ess_and_rhat` judges one quantity, and `mixing` looks for the worst direction of a vector.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsl.backend.compiling import compiled
from jaxsl.patterns.linear_map import product

# Each half of a chain needs two draws to have a variance.
LEAST_DRAWS = 4
# Ranks cost a sort, so they are computed only in the directions that look worst without them. This
# many are chosen by the chains' means, and as many by their spreads.
_SUSPECTS = 4
# Principal axes are examined only with so many draws per weight, and up to so many weights.
_DRAWS_A_WEIGHT, _MOST_WEIGHTS = 4, 2000
# The draws are thinned to this number before their principal axes are computed.
_MOST_DRAWS_FOR_AXES = 20_000


class Mixing(NamedTuple):
    """The smallest ESS and the largest R-hat over all the directions that were examined."""

    ess: Float[Array, ""]
    rhat: Float[Array, ""]


def _halves(series: Array) -> Array:
    """Split each chain into its first and its last half, which then count as two chains."""
    half = series.shape[1] // 2
    return jnp.concatenate([series[:, :half], series[:, -half:]])


def _sort_keys(bits: Array) -> Array:
    """Map the bits of floats to integers in the same order, which sort several times faster."""
    return jnp.where(bits < 0, -(bits & jnp.iinfo(bits.dtype).max), bits)


def _scores_and_median(values: Array) -> tuple[Array, Array]:
    """Return the normal quantile of each value's rank, and the median. Ties get their mean rank."""
    size, flat = values.size, values.ravel()
    keys = _sort_keys(flat.view(f"int{8 * flat.itemsize}"))
    ordered = jax.lax.sort(keys, is_stable=False)
    below = jnp.searchsorted(ordered, keys)
    equal = jnp.zeros(size, flat.dtype).at[below].add(1)[below]
    ranks = below.astype(flat.dtype) + (equal + 1) / 2
    middle = ordered[(size - 1) // 2 : size // 2 + 1]
    median = jnp.mean(jnp.sign(middle).astype(flat.dtype) * jnp.abs(middle).view(flat.dtype))
    return jax.scipy.special.ndtri((ranks - 3 / 8) / (size + 1 / 4)).reshape(values.shape), median


def _plain_rhat(halves: Array) -> Array:
    """Return the R-hat of an array (chains, draws, ...). It is infinite where no chain varies."""
    within = (halves - halves[:, :1]).var(axis=1, ddof=1).mean(axis=0)
    ratio = halves.mean(axis=1).var(axis=0, ddof=1) / jnp.maximum(within, 1e-30)
    return jnp.where(within > 1e-20, jnp.sqrt(1 - 1 / halves.shape[1] + ratio), jnp.inf)


def _plain_ess(halves: Array, counted: Array) -> Array:
    """Return the ESS of the `counted` chains, by Geyer's initial monotone sequence estimator."""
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
    """Return the bulk ESS and the rank-normalised R-hat of one quantity.

    R-hat is the larger of its values for the draws and for their distances from the median. A chain
    that never moved adds nothing to the ESS.
    """
    halves = _halves(jnp.asarray(series))
    scores, median = _scores_and_median(halves)
    folded = _scores_and_median(jnp.abs(halves - median))[0]
    ess = _plain_ess(scores, jnp.tile(jnp.ptp(series, axis=1) > 0, 2))
    return Mixing(ess, jnp.maximum(_plain_rhat(scores), _plain_rhat(folded)))


def _standardized(draws: Array) -> Array:
    """Give each coordinate the mean 0 and the variance 1 over all chains and draws."""
    shifted = draws - draws[:1, :1]  # A large mean would otherwise lose its digits.
    centred = shifted - shifted.mean(axis=(0, 1), keepdims=True)
    return centred / jnp.maximum(jnp.sqrt(jnp.mean(centred**2, axis=(0, 1), keepdims=True)), 1e-30)


def _principal_axes(points: Array) -> Array:
    """Return the principal axes of centred points, as rows.

    The points themselves are factored, since their covariance would lose narrow axes in float32.
    """
    tall = jnp.linalg.qr(points, mode="r") if len(points) > 2 * points.shape[1] else points
    return jnp.linalg.svd(tall, full_matrices=False)[2]


def _suspects(draws: Array) -> Array:
    """Return the draws of the coordinates in which the chains' means or spreads differ most."""
    halves, count = _halves(draws), min(_SUSPECTS, draws.shape[2])
    worst = [jax.lax.top_k(_plain_rhat(x), count)[1] for x in (halves, jnp.abs(halves))]
    return jnp.moveaxis(draws[..., jnp.concatenate(worst)], 2, 0)


def _slowest(draws: Array) -> Array:
    """Project each half of the chains on the direction in which the other half differ most.

    A direction that was chosen and judged on the same chains would look slow by chance. The two
    directions need not be alike, so each half is ranked by itself before they are joined.
    """

    def direction(part: Array) -> Array:
        means = _halves(part).mean(axis=1)
        return _principal_axes(means - means.mean(axis=0, keepdims=True))[0]

    half = len(draws) // 2
    # This avoids vmap, since on a CPU jaxlib can hang if several devices each factor a batch.
    first, second = jax.lax.map(direction, jnp.stack([draws[:half], draws[-half:]]))
    series = product(draws[:half], second), product(draws[half:], first)
    return jnp.concatenate([_scores_and_median(x)[0] for x in series])


@compiled
def mixing(
    draws: Float[ArrayLike, "chains draws n"], valid: Bool[Array, " chains"] | None = None
) -> Mixing:
    """Return the worst ESS and R-hat of the `valid` chains.

    The candidates are the weights, their principal axes, and the direction in which the chains'
    means differ most. Both figures are NaN with fewer than four draws, or with no valid chain.
    """
    draws = jnp.asarray(draws)
    (chains, length, n), fraction = draws.shape, jnp.ones((), draws.dtype)
    if length < LEAST_DRAWS:
        return Mixing(fraction * jnp.nan, fraction * jnp.nan)
    if valid is not None:
        # Shapes are fixed, so copies of valid chains replace the others, each beside its original.
        fraction = jnp.mean(valid.astype(draws.dtype))
        places = (fraction * (jnp.arange(chains, dtype=draws.dtype) + 0.5)).astype(jnp.int32)
        draws = jnp.where(fraction > 0, draws[jnp.argsort(~valid, stable=True)[places]], 0)
    bases = [_standardized(draws)]
    if _DRAWS_A_WEIGHT * n <= min(chains * length, _DRAWS_A_WEIGHT * _MOST_WEIGHTS):
        some = bases[0].reshape(-1, n)[:: 1 + chains * length // _MOST_DRAWS_FOR_AXES]
        bases.append(_standardized(product(bases[0], _principal_axes(some).T)))
    series = _suspects(jnp.concatenate(bases, axis=2))
    if chains >= 4:
        series = jnp.concatenate([series, _slowest(bases[-1])[None]])
    ess, rhat = jax.vmap(ess_and_rhat)(series)
    worst = fraction * ess.min(), rhat.max()
    return Mixing(*(jnp.where(fraction > 0, x, jnp.nan) for x in worst))


def greatest_rhat(chains: ArrayLike, draws: float, limit: float) -> Float[Array, ""]:
    """Return the limit on R-hat, raised to allow for chance.

    `mixing` reports the largest of many R-hats, which exceeds 1 by chance if the chains are few or
    short.

    Fitted: `python -m benchmarks.constants rhat`.
    """
    return limit * jnp.sqrt(1 + 32 / (draws * jnp.sqrt(2 * jnp.asarray(chains, jnp.float32) - 1)))
