"""The samples' vote on new patterns."""

import dataclasses

import numpy as np

from jaxsl.models.instance import Instance, row_blocks


@dataclasses.dataclass(frozen=True)
class Vote:
    """Predictions, one a pattern.

    Attributes:
        labels: ±1, by the majority of the samples. A tie gives +1.
        classes: the same, as the training file wrote its labels.
        probability: the share of samples that say +1. Near ½, the data leave the label open.
        error: the standard error of that share, from the finite number of chains.
        accuracy: the share of `labels` that are right, if the patterns came with labels; else NaN.
    """

    labels: np.ndarray
    classes: np.ndarray
    probability: np.ndarray
    error: np.ndarray
    accuracy: float


def vote(
    weights: np.ndarray, trained_on: Instance, patterns: np.ndarray, truth: np.ndarray | None
) -> Vote:
    """The vote of these samples on patterns that are prepared like the training data."""
    if len(weights) == 0:
        raise ValueError("No chain of this run is ok, so there is no sample to vote.")
    signs = [
        np.sign(patterns[rows] @ weights.T.astype(float)).mean(axis=1)
        for rows in row_blocks(patterns)
    ]
    probability = (1 + np.concatenate(signs)) / 2
    # One more vote for each side keeps a unanimous vote from claiming to be exact.
    smoothed = (len(weights) * probability + 1) / (len(weights) + 2)
    labels = np.where(probability >= 0.5, 1, -1)
    names = trained_on.layout and trained_on.layout.classes
    return Vote(
        labels=labels,
        classes=np.array(names)[(labels + 1) // 2] if names else labels,
        probability=probability,
        error=np.sqrt(smoothed * (1 - smoothed) / len(weights)),
        accuracy=np.nan if truth is None else float(np.mean(labels == truth)),
    )
