"""The covariance Σ of random patterns, which is held as a vector if it is diagonal."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from jaxsl.backend.compiling import is_traced
from jaxsl.models.parameters import Parameter, array_module, stored

Covariance = ArrayLike | Sequence[float] | None
# The asymmetry that is allowed, and the least eigenvalue, relative to the largest entry or value.
_ASYMMETRY, _LEAST = 1e-5, 1e-12


def checked_covariance(covariance: Covariance) -> Parameter:
    """Return a covariance as a vector of variances, unless it is a matrix that is not diagonal.

    None stays None.
    """
    if covariance is None:
        return None
    try:
        found = stored(covariance)
    except (TypeError, ValueError):
        raise ValueError(f"covariance must hold numbers, not {covariance!r:.60}.") from None
    if found.ndim not in (1, 2) or not found.size or found.shape[0] != found.shape[-1]:
        raise ValueError(
            f"covariance must be a square matrix or a vector of variances, not {found.shape}."
        )
    if is_traced(found):
        return found
    if not np.isfinite(found).all():
        raise ValueError("covariance has a NaN or an infinite entry.")
    if found.ndim == 2 and np.count_nonzero(found) == np.count_nonzero(np.diag(found)):
        found = np.diag(found).copy()
    if np.abs(found - found.T).max() > _ASYMMETRY * np.abs(found).max():
        raise ValueError("covariance is not symmetric.")
    values = eigenvalues(found)
    if not values.min() > _LEAST * values.max():
        raise ValueError(
            f"covariance must be positive definite, but its eigenvalues go from {values.min():.3g} "
            f"to {values.max():.3g}."
        )
    return found


def eigenvalues(covariance: Parameter) -> Parameter:
    """Return the eigenvalues of a checked covariance."""
    if covariance.ndim == 1:
        return covariance
    return array_module(covariance).linalg.eigvalsh(covariance)


def has_stiff_modes(covariance: Parameter) -> bool:
    """Return whether an eigenvalue is over three times the mean. A traced one may be."""
    if is_traced(covariance):
        return True
    values = eigenvalues(np.asarray(covariance))
    return bool(values.max() > 3 * values.mean())


def for_size(covariance: Parameter, n: int) -> Parameter:
    """Return a checked covariance with a variance, or a row, for each of n coordinates.

    The variances of a shorter vector fill consecutive blocks, whose sizes differ by at most 1.
    """
    if covariance is None:
        return None
    size = len(covariance)
    if size > n or (covariance.ndim == 2 and size != n):
        kind = "rows" if covariance.ndim == 2 else "variances"
        raise ValueError(f"covariance has {size} {kind}, which does not fit N = {n}.")
    return covariance if size == n else covariance[np.arange(n) * size // n]


def through(covariance: Parameter, weights: np.ndarray) -> np.ndarray:
    """Return Σw for each row w of `weights`. A covariance of None is the identity."""
    if covariance is None:
        return weights
    covariance = np.asarray(covariance)
    return weights @ covariance if covariance.ndim == 2 else weights * covariance


def effective_size(covariance: Parameter, n: int) -> float:
    """Return the participation ratio (Σλ)²/Σλ² of the eigenvalues: the effective dimension."""
    if covariance is None:
        return n
    entries = np.asarray(covariance, float)
    trace = np.trace(entries) if entries.ndim == 2 else entries.sum()
    return float(trace**2 / np.sum(entries**2))
