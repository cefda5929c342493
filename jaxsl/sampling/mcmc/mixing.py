"""Effective sample size and R-hat of Markov chains (Vehtari et al., arXiv 1903.08008)."""

import numpy as np

_DIRECTIONS = 24


def ess_and_rhat(series: np.ndarray) -> tuple[float, float]:
    """Of one quantity, of shape (chains, draws), with each chain split in two.

    The autocorrelations are summed by Geyer's initial monotone sequence.
    """
    half = series.shape[1] // 2
    halves = np.concatenate([series[:, :half], series[:, -half:]]).astype(np.float64)
    spectrum = np.fft.rfft(halves - halves.mean(axis=1, keepdims=True), 2 * half)
    covariance = np.fft.irfft(np.abs(spectrum) ** 2)[:, :half].mean(axis=0) / half
    within = covariance[0] * half / (half - 1)
    total = covariance[0] + halves.mean(axis=1).var(ddof=1)
    if not within > 0:
        return float(len(series)), np.inf
    correlation = np.append(1, 1 - (within - covariance[1:]) / total)
    pairs = correlation[: half // 2 * 2].reshape(-1, 2).sum(axis=1)
    time = 2 * np.maximum(np.minimum.accumulate(pairs), 0).sum() - 1
    return float(halves.size / max(time, 1 / np.log10(halves.size))), float(np.sqrt(total / within))


def mixing(draws: np.ndarray) -> tuple[float, float]:
    """The median ESS and the largest R-hat, over the mean's direction and fixed random ones.

    `draws` is (chains, draws, N). Both are NaN with fewer than four draws.
    """
    if len(draws) == 0 or draws.shape[1] < 4:
        return np.nan, np.nan
    directions = np.random.default_rng(0).standard_normal((_DIRECTIONS, draws.shape[2]))
    directions = np.vstack([directions, draws.mean(axis=(0, 1))]).astype(draws.dtype)
    found = np.array([ess_and_rhat(draws @ direction) for direction in directions])
    return float(np.median(found[:, 0])), float(found[:, 1].max())


def greatest_rhat(chains: int, draws: int) -> float:
    """The R-hat from `mixing` up to which chains count as mixed.

    Long chains are held to 1.01. These are short, so draws that are merely correlated over a few
    moves already raise it, and with few chains so does chance.

    Fitted: `python -m benchmarks.constants rhat`.
    """
    return float(1.2 * np.sqrt(1 + 16 / (draws * np.sqrt(2 * chains - 1))))
