"""What can be told from finished samples."""

from typing import Any

import numpy as np

from jaxsl.models.factor import allows
from jaxsl.models.instance import Instance, offsets_of, row_blocks
from jaxsl.models.model import Model


def judge(model: Model, weights: Any, stabilities: Any, counted: Any = True) -> tuple[Any, Any]:
    """Each chain's `ok` and its number of errors, from its weights alone, in NumPy or JAX.

    NaN is on no support, so a chain that holds one is not `ok`. Only the `counted` rows matter.
    """
    ok = model.prior.contains(weights) & allows(model.factor, stabilities).all(-1, where=counted)
    return ok, model.factor.is_error(stabilities).sum(-1, where=counted)


def exact_stabilities(instance: Instance, weights: np.ndarray) -> np.ndarray:
    """The stabilities in float64, of the patterns as given, a block of rows at a time."""
    patterns, weights = np.asarray(instance.patterns), np.asarray(weights, np.float64)
    stabilities = np.empty((len(weights), instance.m))
    with np.errstate(invalid="ignore"):
        for rows in row_blocks(patterns):
            stabilities[:, rows] = weights @ np.asarray(patterns[rows], np.float64).T
    stabilities /= np.asarray(instance.labels, np.float64) * np.sqrt(instance.n)
    if instance.offsets is not None:
        stabilities -= offsets_of(instance)
    return stabilities


def mean_overlap(weights: np.ndarray) -> tuple[float, float]:
    """The mean of w·w′/N over pairs of different rows, and its jackknife standard error."""
    count, n = weights.shape
    if count < 2:
        return np.nan, np.nan
    weights = np.asarray(weights, np.float64)
    with_others = (weights @ weights.sum(axis=0) - np.sum(weights**2, axis=1)) / n
    total = with_others.sum()
    overlap = float(total / (count * (count - 1)))
    if count < 3:
        return overlap, np.nan
    left_out = (total - 2 * with_others) / ((count - 1) * (count - 2))
    return overlap, float(np.sqrt((count - 1) * left_out.var()))
