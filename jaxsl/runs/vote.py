"""The samples' vote on new patterns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from jaxsl.models.factor import Factor, allows, is_hard, nearest_allowed
from jaxsl.models.instance import Instance
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.float64 import float64_on_host
from jaxsl.numerics.padding import padded_rows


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
