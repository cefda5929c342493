"""The samples' vote on new patterns.

The samples' prediction of the targets of new patterns.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import float64_on_host
from jaxsl.backend.padding import padded_rows
from jaxsl.models.channel import Channel
from jaxsl.models.declared import defines
from jaxsl.models.factor import Factor, allows, is_hard, nearest_allowed
from jaxsl.models.instance import Instance, row_blocks
from jaxsl.models.parameters import cast, tail_share
from jaxsl.models.probed import outcomes_of, simulated


@dataclasses.dataclass(frozen=True)
class Vote:
    """Predictions, one a pattern.

    Attributes:
        labels: ±1, by the majority of the samples. A tie gives +1.
        classes: the same, as the training file wrote its labels.
        probability: the share of samples that say +1. Near ½, the data leave the label open.
        error: the standard error of that share, from the finite number of chains.
        accuracy: the share of `labels` that are right, if the patterns came with labels; else NaN.
        predictive: the posterior predictive probability of +1. It is the mean of ψ(s) over the
            samples, as a share of that and the mean of ψ(−s). Under a hard factor each label also
            gets half a sample's worth, so that no finite run claims to be certain.
    """

    labels: np.ndarray
    classes: np.ndarray
    probability: np.ndarray
    error: np.ndarray
    accuracy: float
    predictive: np.ndarray


def _log_weights(factor: Factor, s: Any) -> Array:
    """log Σ ψ(±s) over the samples."""
    both = jnp.stack([s, -s])
    logs = factor.log_weight(nearest_allowed(factor, both))
    return jax.nn.logsumexp(jnp.where(allows(factor, both), logs, -jnp.inf), axis=-1)


_summed = compiled(_log_weights)


def _predictive(factor: Factor, s: np.ndarray) -> np.ndarray:
    """For stabilities of shape (patterns, samples). Where ψ rules out both labels, signs decide."""
    # A few sizes serve all. NaN is on no support, so those samples have no weight.
    rows, count = s.shape
    padded = np.full((1 << (rows - 1).bit_length(), padded_rows(count)), np.nan)
    padded[:rows, :count] = s
    with float64_on_host(), np.errstate(invalid="ignore"):
        plus, minus = np.asarray(_summed(cast(factor, jnp.float64), padded))[:, :rows]
        share = scipy.special.expit(plus - minus)
    share = np.where(np.isnan(share), (1 + np.sign(s).mean(axis=1)) / 2, share)
    return (count * share + 0.5) / (count + 1) if is_hard(factor) else share


def vote(
    factor: Factor,
    weights: np.ndarray,
    trained_on: Instance,
    patterns: np.ndarray,
    truth: np.ndarray | None,
    added: Any = 0.0,
) -> Vote:
    """The vote of these samples on patterns that are prepared like the training data.

    `added` is a number for each field, or one for all. A label that is not known is NaN.
    """
    if len(weights) == 0:
        raise ValueError("No chain of this run is ok, so there is no sample to vote.")
    shifts = np.broadcast_to(added, len(patterns))
    scaled, signs, predictive = weights.T.astype(float) / np.sqrt(trained_on.n), [], []
    step = 1 << max(0, 20 - max(weights.shape).bit_length())
    for first in range(0, len(patterns), step):
        s = patterns[first : first + step] @ scaled + shifts[first : first + step, None]
        signs.append(np.sign(s).mean(axis=1))
        predictive.append(_predictive(factor, s))
    probability = (1 + np.concatenate(signs)) / 2
    # One more vote for each side keeps a unanimous vote from claiming to be exact.
    smoothed = (len(weights) * probability + 1) / (len(weights) + 2)
    labels = np.where(probability >= 0.5, 1, -1)
    known = False if truth is None else ~np.isnan(truth)
    names = trained_on.layout and trained_on.layout.classes
    return Vote(
        labels=labels,
        classes=np.array(names)[(labels + 1) // 2] if names else labels,
        probability=probability,
        error=np.sqrt(smoothed * (1 - smoothed) / len(weights)),
        accuracy=float(np.mean((labels == truth)[known])) if np.any(known) else np.nan,
        predictive=np.concatenate(predictive),
    )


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
