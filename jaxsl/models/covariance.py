"""The covariance Σ of random patterns."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxsl.backend.compiling import is_traced

Covariance = ArrayLike | Sequence[float] | None
# Of the largest entry or eigenvalue: the asymmetry that is allowed, and the least eigenvalue.
_ASYMMETRY, _LEAST = 1e-5, 1e-12


def checked_covariance(covariance: Any) -> Any:
    """As a vector of variances, unless it is a matrix that is not diagonal. None stays None."""
    if covariance is None:
        return None
    if is_traced(covariance):
        found: Any = jnp.asarray(covariance)
    else:
        try:
            found = np.array(covariance, np.float64)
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


def eigenvalues(covariance: Any) -> Any:
    """Of a checked covariance."""
    if covariance.ndim == 1:
        return covariance
    return (jnp if isinstance(covariance, jax.Array) else np).linalg.eigvalsh(covariance)


def has_stiff_modes(covariance: Any) -> bool:
    """Return whether an eigenvalue is over three times their mean. A traced one may be."""
    if is_traced(covariance):
        return True
    values = eigenvalues(np.asarray(covariance))
    return bool(values.max() > 3 * values.mean())


def for_size(covariance: Any, n: int) -> Any:
    """A checked covariance, with a variance or a row for each of n coordinates.

    The variances of a shorter vector take turns in blocks, whose sizes differ by at most 1.
    """
    if covariance is None:
        return None
    size = len(covariance)
    if size > n or (covariance.ndim == 2 and size != n):
        kind = "rows" if covariance.ndim == 2 else "variances"
        raise ValueError(f"covariance has {size} {kind}, which does not fit N = {n}.")
    return covariance if size == n else covariance[np.arange(n) * size // n]


def through(covariance: Any, weights: np.ndarray) -> np.ndarray:
    """Σw, for each row w. None is the identity."""
    if covariance is None:
        return weights
    return (
        weights @ np.asarray(covariance)
        if covariance.ndim == 2
        else weights * np.asarray(covariance)
    )


def effective_size(covariance: Any, n: int) -> float:
    """(Σλ)²/Σλ², the number of equal modes that it is worth."""
    if covariance is None:
        return n
    entries = np.asarray(covariance, float)
    return float(
        (np.trace(entries) if entries.ndim == 2 else entries.sum()) ** 2 / np.sum(entries**2)
    )
