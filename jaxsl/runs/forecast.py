"""The samples' prediction of the targets of new patterns."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import scipy

from jaxsl.models.channel import Channel
from jaxsl.models.declared import defines
from jaxsl.models.instance import row_blocks
from jaxsl.models.parameters import tail_share
from jaxsl.models.probed import outcomes_of, simulated

# A channel with no closed form is drawn from about so many times for each pattern.
_DRAWS = 8192
# Fields or draws that are held at a time.
_ENTRIES = 2**20
# Of the bracket around a quantile.
_HALVINGS = 24


@dataclasses.dataclass(frozen=True)
class Forecast:
    """The posterior predictive law of each pattern's target, with the channel's noise in it.

    Attributes:
        mean: its mean.
        sd: its standard deviation.
        low: the lower end of its central interval.
        high: the upper end.
        error: the standard error of `mean`, from the finite number of chains.
        classes: the values that a target can take, if they are few; else None. For ordered classes
            that are words, the fields above count them from 0.
        probabilities: (patterns, classes), of each of those.
        residual: the root mean square of the targets less `mean`, if they were given; else NaN.
    """

    mean: np.ndarray
    sd: np.ndarray
    low: np.ndarray
    high: np.ndarray
    error: np.ndarray
    classes: np.ndarray | None
    probabilities: np.ndarray | None
    residual: float


def _quantile(channel: Channel, z: np.ndarray, mean: np.ndarray, share: float) -> np.ndarray:
    """The least y at which the mixture over the samples has this share of its mass."""

    def reached(y: np.ndarray) -> np.ndarray:
        return channel.cdf(z, y[:, None]).mean(axis=1) >= share

    means, variances = channel.moments(z)
    reach = np.ptp(means, axis=1) + np.nan_to_num(np.sqrt(variances.max(axis=1)), posinf=1) + 1e-300
    while (narrow := np.isfinite(reach) & (reached(mean - reach) | ~reached(mean + reach))).any():
        reach = np.where(narrow, 4 * reach, reach)
    low, high = mean - reach, mean + reach
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = np.where(reached(middle), (low, middle), (middle, high))
    whole = channel.outcomes is not None and channel.outcomes.kind in ("counts", "classes")
    return np.floor(high) if whole else high


def _columns(channel: Channel, z: np.ndarray, classes: np.ndarray, tail: float) -> list[np.ndarray]:
    """For fields of shape (patterns, samples): the first fields of a `Forecast`, and then the
    probability of each class."""
    if defines(type(channel), "cdf"):
        means, variances = channel.moments(z)
        ends = [_quantile(channel, z, means.mean(axis=1), x) for x in (tail, 1 - tail)]
        below = [channel.cdf(z, y).mean(axis=1) for y in classes]
    else:
        drawn = simulated(channel, z, -(-_DRAWS // z.shape[1]))
        means, variances = drawn.mean(axis=2), drawn.var(axis=2)
        ends = list(np.quantile(drawn, [tail, 1 - tail], axis=(1, 2), method="inverted_cdf"))
        below = [np.mean(drawn <= y, axis=(1, 2)) for y in classes]
    spread, count = means.var(axis=1), z.shape[1]
    error = np.sqrt(spread / (count - 1)) if count > 1 else spread + np.nan
    shares = np.diff([0 * spread, *below], axis=0)
    return [means.mean(axis=1), np.sqrt(spread + variances.mean(axis=1)), *ends, error, *shares]


def _residual(mean: np.ndarray, truth: np.ndarray | None) -> float:
    if truth is None or np.isnan(truth).all():
        return math.nan
    met = np.clip(mean, *truth.T) if truth.ndim == 2 else truth
    return float(np.sqrt(np.nanmean((met - mean) ** 2)))


def linear_forecast(
    weights: np.ndarray,
    noise: float,
    degrees: float | None,
    patterns: np.ndarray,
    truth: np.ndarray | None,
    added: Any,
    level: float,
) -> Forecast:
    """Return the forecast of a Gaussian posterior, from the mean and the covariance of its draws.

    With `degrees`, the noise was estimated with so many degrees of freedom.
    """
    tail, (count, n) = tail_share(level), weights.shape
    centre = weights.mean(axis=0, dtype=float)
    root = (weights - centre) / math.sqrt(n * max(count - 1, 1))
    root = np.asarray(np.linalg.qr(root, "r")) if n < count < len(patterns) else root
    spread = np.concatenate([np.sum((patterns[k] @ root.T) ** 2, 1) for k in row_blocks(patterns)])
    mean, size = patterns @ centre / math.sqrt(n) + added, np.sqrt(spread + noise**2)
    reach, sd = -scipy.special.ndtri(tail) * size, size
    if degrees is not None:
        reach = -scipy.special.stdtrit(degrees, tail) * size
        sd = size * (math.sqrt(degrees / (degrees - 2)) if degrees > 2 else math.inf)
    ends, error = (mean - reach, mean + reach), np.sqrt(spread / count)
    return Forecast(mean, sd, *ends, error, None, None, _residual(mean, truth))


def with_class_names(found: Forecast, order: tuple[str, ...]) -> Forecast:
    """Return a forecast of the classes 0, 1, … under their names, or as their numbers."""
    if found.classes is None or len(found.classes) != len(order):
        return found
    first = int(order[0]) if order[0].lstrip("-").isdecimal() else 0
    if order != tuple(map(str, range(first, first + len(order)))):
        return dataclasses.replace(found, classes=np.array(order))
    moved = {name: getattr(found, name) + first for name in ("mean", "low", "high", "classes")}
    return dataclasses.replace(found, **moved)


def forecast(
    channel: Channel,
    weights: np.ndarray,
    patterns: np.ndarray,
    truth: np.ndarray | None = None,
    added: Any = 0.0,
    level: float = 0.95,
) -> Forecast:
    """That of these samples, for patterns that are prepared like the training data.

    `added` is a number for each field, or one for all. A target that is not known is NaN.
    """
    tail = tail_share(level)
    if len(weights) == 0:
        raise ValueError("No chain of this run is ok, so there is no sample to predict with.")
    channel, added = jax.device_get(channel), np.broadcast_to(added, len(patterns))
    classes = np.array(() if channel.target_shape else outcomes_of(channel).values)
    scaled = weights.T.astype(float) / math.sqrt(weights.shape[1])
    step = max(1, _ENTRIES // (len(weights) if defines(type(channel), "cdf") else _DRAWS))
    blocks = [
        _columns(
            channel, patterns[k : k + step] @ scaled + added[k : k + step, None], classes, tail
        )
        for k in range(0, len(patterns), step)
    ]
    mean, sd, low, high, error, *shares = np.concatenate(blocks, axis=1)
    residual = _residual(mean, truth)
    if not classes.size:
        return Forecast(mean, sd, low, high, error, None, None, residual)
    return Forecast(mean, sd, low, high, error, classes, np.transpose(shares), residual)


def predictive_moments(
    channel: Channel, weights: np.ndarray, patterns: np.ndarray, origin: float
) -> tuple[np.ndarray, np.ndarray]:
    """The `mean` and the `sd` of a forecast, without the cost of its intervals."""
    if not defines(type(channel), "moments"):
        found = forecast(channel, weights, patterns, added=origin)
        return found.mean, found.sd
    scaled, parts = weights.T.astype(float) / math.sqrt(weights.shape[1]), []
    for rows in np.array_split(patterns, 1 + len(patterns) * len(weights) // _ENTRIES):
        means, variances = jax.device_get(channel).moments(rows @ scaled + origin)
        parts.append([means.mean(axis=1), np.sqrt(means.var(axis=1) + variances.mean(axis=1))])
    mean, sd = np.concatenate(parts, axis=1)
    return mean, sd
