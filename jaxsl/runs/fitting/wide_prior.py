"""The default prior of a fit, which is too wide to matter if the rows determine the slopes."""

import numpy as np

from jaxsl.inference.separation import separable
from jaxsl.models.factors import Margin
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.priors import Spherical
from jaxsl.runs.fitting.data import Data
from jaxsl.runs.fitting.design import Design
from jaxsl.runs.result import Result

# The wide prior on a standardized coefficient of numbers, in units of their spread.
_WIDE_FOR_NUMBERS = 100.0
# That for the log-odds or the log of a mean is this many times the root of the rows of the rarer
# label, within these limits. With few rows, a wider one would give the posterior long tails.
_WIDE_OTHERWISE, _WIDE_LIMITS = 0.7, (2.5, 10.0)
# Classes and counts determine the coefficients if each has so many rows, and one of each label.
_ROWS_A_COEFFICIENT = 3
# The wide prior is widened if it moves a slope by so many standard deviations, up to this scale.
_WIDEN_AT, _WIDEST = 0.2, 1e4
# A combination of standardized columns is nearly collinear if its variance lies between these.
_EXACT_REPEAT, _COLLINEAR = 1e-10, 0.01
# The report names a slope that the wide prior moves by so many, or that keeps this fraction of the
# prior's variance.
_NOTED_SHIFT, _NOTED_VARIANCE = 0.4, 0.15


def _rarest(data: Data) -> float:
    """Return the number of rows that have the rarer label. With targets, that of all rows."""
    positives = np.average(data.outcomes.labels > 0, weights=data.counts) * data.size
    return min(positives, data.size - positives) if data.outcomes.targets is None else data.size


def are_determined(design: Design) -> bool:
    """Return whether there are enough rows to determine the coefficients without a prior."""
    size, used = design.data.size, design.used
    if design.additive:
        return size > used
    return bool(size >= _ROWS_A_COEFFICIENT * used and _rarest(design.data) >= used)


def wide_scale(design: Design) -> float:
    """Return the default scale of a standardized coefficient, where the rows determine it."""
    if design.additive:
        return _WIDE_FOR_NUMBERS
    return float(np.clip(_WIDE_OTHERWISE * _rarest(design.data) ** 0.5, *_WIDE_LIMITS))


def _prior_effects(design: Design, result: Result) -> tuple[np.ndarray, np.ndarray]:
    """Return how much a Gaussian prior matters to each slope, to first order.

    The first array is how far it moves the slope, in standard deviations of the posterior. The
    second is the posterior's variance over the prior's. Both are 0 for a column that is left out.
    """
    used = np.isfinite(design.deviation)
    w = result._by_chain.reshape(-1, result.instance.n)[:, : len(used)].astype(float)
    if not len(w):
        return 0.0 * used, 0.0 * used
    w *= used / np.asarray(result.model.prior.gaussian_scale)
    centred, variances = w - w.mean(axis=0), w.var(axis=0)
    shifts = (centred @ w.mean(axis=0)) @ centred / len(w)
    return np.abs(shifts) / np.sqrt(variances + 1e-300), variances


def wider_scale(design: Design, result: Result) -> float | None:
    """Return a wider scale if the wide prior has shrunk the slopes of nearly collinear columns.

    Their slopes must be large to move the field at all. At the new scale, the prior of the field is
    as wide along the weakest combination of columns as it was along a single one.
    """
    if not (_prior_effects(design, result)[0] > _WIDEN_AT).any():
        return None
    columns = result.instance.patterns[:, : design.columns]
    variances = np.linalg.eigvalsh(gram := columns.T @ columns) / gram.diagonal().max()
    least = variances[variances > _EXACT_REPEAT].min()
    return min(wide_scale(design) / least**0.5, _WIDEST) if least < _COLLINEAR else None


def held_by_the_prior(design: Design, result: Result) -> np.ndarray:
    """Return the indices of the slopes that the rows alone do not determine."""
    shifts, variances = _prior_effects(design, result)
    return np.flatnonzero((shifts > _NOTED_SHIFT) | (variances > _NOTED_VARIANCE))


def is_separable(instance: Instance) -> bool:
    """Return whether some plane is proved to have each of two classes on its own side."""
    bare = Instance(instance.patterns, instance.labels)
    return instance.targets is None and bool(separable(Model(Spherical(), Margin(0.0)), bare))
