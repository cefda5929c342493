"""Rank-normalised effective sample size and R-hat (Vehtari et al., arXiv 1903.08008)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

# Ranks cost a sort, so they are taken only in this many directions of each kind: those that look
# worst without ranks.
_SUSPECTS = 3
# Principal axes are looked for while there are this many draws for each of at most so many weights.
_DRAWS_A_WEIGHT, _MOST_WEIGHTS = 4, 2000
_MOST_DRAWS_FOR_AXES = 20_000


class Mixing(NamedTuple):
    """The least ESS and the greatest R-hat over all directions that were looked at."""

    ess: float
    rhat: float


def _halves(series: np.ndarray) -> np.ndarray:
    half = series.shape[1] // 2
    return np.concatenate([series[:, :half], series[:, -half:]])


def _scores(values: np.ndarray) -> np.ndarray:
    """The normal quantile of each value's rank. Equal values share theirs."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts - 1) / 2
    return scipy.special.ndtri((ranks - 3 / 8) / (values.size + 1 / 4))[which].reshape(values.shape)


def _plain_rhat(halves: np.ndarray) -> np.ndarray:
    """Of (chains, draws, ...). It is infinite where no chain varies."""
    within = halves.var(axis=1, ddof=1).mean(axis=0)
    ratio = halves.mean(axis=1).var(axis=0, ddof=1) / np.maximum(within, 1e-30)
    return np.where(within > 1e-20, np.sqrt(1 - 1 / halves.shape[1] + ratio), np.inf)


def _plain_ess(halves: np.ndarray) -> float:
    """The autocorrelations are summed by Geyer's initial monotone sequence."""
    n = halves.shape[1]
    spectrum = np.fft.rfft(halves - halves.mean(axis=1, keepdims=True), 2 * n)
    covariance = np.fft.irfft(np.mean(np.abs(spectrum) ** 2, axis=0))[:n] / n
    total = covariance[0] + halves.mean(axis=1).var(ddof=1)
    correlation = np.append(1, 1 - (covariance[0] * n / (n - 1) - covariance[1:]) / total)
    pairs = correlation[: n // 2 * 2].reshape(-1, 2).sum(axis=1)[: max(n - 3, 0) // 2 + 1]
    last = int(np.argmax(np.append(pairs[:-1] <= 0, True)))
    tail = correlation[2 * last] if pairs[last] >= 0 else max(correlation[2 * last], 0)
    time = 2 * np.minimum.accumulate(pairs[:last]).sum() - 1 + tail
    return float(halves.size / max(time, 1 / np.log10(halves.size)))


def ess_and_rhat(series: np.ndarray) -> Mixing:
    """The bulk ESS and the rank-normalised R-hat of one quantity, of shape (chains, draws).

    A chain that never moved adds nothing to the ESS.
    """
    halves = _halves(np.asarray(series, np.float64))
    scores, folded = _scores(halves), _scores(np.abs(halves - np.median(halves)))
    moved = np.tile(np.ptp(series, axis=1) > 0, 2)
    ess = _plain_ess(scores[moved]) if moved.any() else 0.0
    return Mixing(ess, float(max(_plain_rhat(scores), _plain_rhat(folded))))


def _standardized(draws: np.ndarray) -> np.ndarray:
    centred = draws - draws.mean(axis=(0, 1), dtype=np.float64).astype(draws.dtype)
    return centred / np.maximum(np.sqrt(np.mean(centred**2, axis=(0, 1))), 1e-30)


def _along_principal_axes(draws: np.ndarray) -> np.ndarray | None:
    flat = draws.reshape(-1, draws.shape[2])
    if not _DRAWS_A_WEIGHT * flat.shape[1] <= min(len(flat), _DRAWS_A_WEIGHT * _MOST_WEIGHTS):
        return None
    some = flat[:: 1 + len(flat) // _MOST_DRAWS_FOR_AXES].astype(np.float64)
    axes = np.linalg.eigh(some.T @ some)[1].astype(draws.dtype)
    return _standardized((flat @ axes).reshape(draws.shape))


def _suspects(draws: np.ndarray) -> Iterator[np.ndarray]:
    """The coordinates in which the chains differ most, in their means or in their spreads."""
    halves = _halves(draws)
    orders = (np.argsort(_plain_rhat(x))[-_SUSPECTS:] for x in (halves, np.abs(halves)))
    yield from (draws[..., k] for k in np.union1d(*orders))


def _slowest(draws: np.ndarray) -> Iterator[np.ndarray]:
    """Each half of the chains, along the direction in which those of the other half differ most.

    A direction that is chosen and judged on the same chains would look slow by chance.
    """
    parts = np.array_split(draws, 2)
    for chosen_on, judged_on in (parts, parts[::-1]):
        means = _halves(chosen_on).mean(axis=1)
        yield judged_on @ np.linalg.svd(means - means.mean(axis=0), full_matrices=False)[2][0]


def mixing(draws: np.ndarray) -> Mixing:
    """Of (chains, draws, N), over the weights, their principal axes, and the slowest direction.

    Both figures are NaN with fewer than four draws.
    """
    if len(draws) == 0 or draws.shape[1] < 4:
        return Mixing(np.nan, np.nan)
    weights = _standardized(draws)
    whitened = _along_principal_axes(weights)
    bases = [weights] if whitened is None else [weights, whitened]
    found = [ess_and_rhat(series) for basis in bases for series in _suspects(basis)]
    if len(draws) >= 4:
        for series in _slowest(bases[-1]):
            ess, rhat = ess_and_rhat(series)
            found.append(Mixing(ess * len(draws) / len(series), rhat))
    return Mixing(min(x.ess for x in found), max(x.rhat for x in found))


def greatest_rhat(chains: int, draws: int, limit: float) -> float:
    """A limit on R-hat, raised by what chance adds to the greatest of many, in few short chains.

    Fitted: `python -m benchmarks.constants rhat`.
    """
    return float(limit * np.sqrt(1 + 32 / (draws * np.sqrt(2 * chains - 1))))
