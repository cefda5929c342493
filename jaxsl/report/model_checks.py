"""Whether a regression's model suits its table. Each warning ends with a flag that mends it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy

from jaxsl.io.reading.problems import Problem
from jaxsl.models.channel import Channel
from jaxsl.models.declared import defines

# A column repeats others if they leave less than this share of its variance.
_REPEATED = 1e-6
# A misfit is named if chance would give it less often than this, and the variance is off by more.
_BY_CHANCE, _VARIANCE_RATIO = 1e-4, 1.3


def _repeats_among(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which columns repeat those before them, and the triangle of their QR factors."""
    triangle = np.asarray(np.linalg.qr(columns, "r"))
    return np.diag(triangle) ** 2 <= _REPEATED * np.sum(triangle**2, axis=0), triangle


def repeated_columns(patterns: np.ndarray, sources: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Name the prepared columns that are sums of multiples of earlier ones.

    `sources` has the name of each coefficient, and that of the table's column which it comes from.
    """
    m, n = len(patterns), len(sources)
    if not 1 < n < m - 1:
        return
    some = patterns[:: max(1, m // (4 * n + 200)), :n]  # what repeats in all rows does in these
    if not _repeats_among(some)[0].any():
        return
    used = np.flatnonzero(patterns[:, :n].any(axis=0))
    repeats, triangle = _repeats_among(patterns[:, used])
    sentences, (names, columns) = [], np.array(sources, object)[used].T
    for k in np.flatnonzero(repeats):
        others = np.flatnonzero(~repeats[:k])
        shares = np.linalg.lstsq(triangle[:, others], triangle[:, k])[0]
        shares *= np.linalg.norm(triangle[:, others], axis=0) / np.linalg.norm(triangle[:, k])
        sentences.append(
            f"{names[k]} repeats {', '.join(names[others[np.abs(shares) > 0.01]][:6])}"
        )
    if sentences:
        flags = " ".join(Problem("", "drop", x).typed for x in dict.fromkeys(columns[repeats]))
        yield (
            f"Some columns follow from others: {'; '.join(sentences[:10])}. The rows cannot tell "
            f"their effects apart, so each can look like no effect. Leave them out, with {flags}"
        )


def _is_off(ratio: float, degrees: float) -> bool:
    """Return whether a variance, over the one expected, is too far from 1 to be chance."""
    below = scipy.special.chdtr(degrees, ratio * degrees)
    return bool(min(below, 1 - below) < _BY_CHANCE and max(ratio, 1 / ratio) > _VARIANCE_RATIO)


def _median(values: np.ndarray, counts: Any) -> float:
    return float(np.quantile(values, 0.5, weights=counts, method="inverted_cdf"))


def _of_noise(channel: Channel, misses: np.ndarray, counts: Any, degrees: float) -> Iterator[str]:
    """Check a noise that was given against the residuals. Under heavy tails, by their median."""
    noise = float(channel.noise)  # type: ignore[attr-defined]
    size = np.average(misses**2, weights=counts) ** 0.5
    if channel.gaussian_noise is None:
        grid = noise * np.geomspace(0.1, 100, 1000)
        usual = np.interp(0.75, channel.cdf(np.zeros(()), grid), grid)
        size, degrees = noise * _median(np.abs(misses), counts) / usual, degrees / 3
    if size > 0 and _is_off((size / noise) ** 2, degrees):
        yield (
            f"The residuals ask for a noise of {size:.4g}, and not {noise:.4g}, so the intervals "
            f"are too {'narrow' if size > noise else 'wide'}. Leave the noise to the evidence "
            f'(choose="noise"), or give --noise {size:.4g}'
        )


def misfits(
    channel: Channel, y: np.ndarray, z: np.ndarray, counts: Any, used: int, chosen: Sequence[str]
) -> Iterator[str]:
    """Name what the residuals show to be wrong, at the fields z of `used` coefficients."""
    rows = len(y) if counts is None else counts.sum()
    if y.ndim > 1 or rows < 2 * used or not defines(type(channel), "moments"):
        return
    (mean, variance), degrees = channel.moments(z), rows - used
    misses = (y - mean) * (rows / degrees) ** 0.5
    if channel.outcomes is not None and channel.outcomes.kind == "counts":
        ratio = np.average(misses**2 / np.maximum(variance, 1e-300), weights=counts)
        # Rare counts make that ratio itself noisy, as if there were fewer rows.
        degrees /= 1 + _median(1 / np.maximum(variance, 1e-300), counts) / 2
        if "dispersion" not in chosen and ratio > 1 and _is_off(ratio, degrees):
            yield (
                f"The counts vary {ratio:.3g} times as much as the model allows, so the intervals "
                "are too narrow. Fit their dispersion, with NegativeBinomial(1) and "
                'choose="dispersion", or with --family negative-binomial'
            )
    elif channel.additive and "noise" not in chosen and hasattr(channel, "noise"):
        yield from _of_noise(channel, misses, counts, degrees)
    elif channel.gaussian_noise is not None:
        worst = np.abs(misses).max() / float(channel.gaussian_noise)
        if rows * scipy.special.erfc(worst / 2**0.5) < _BY_CHANCE:
            yield (
                f"Row {np.abs(misses).argmax() + 1} of those that were used misses by {worst:.3g} "
                "times the noise, which normal noise would not. If it is an outlier, use "
                'StudentT(1, 4) with choose="noise", or --family student-t --df 4'
            )
