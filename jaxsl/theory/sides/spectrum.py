"""The eigenvalues of the patterns' covariance, and the rule for a mean over them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsl.models.covariance import checked_covariance, eigenvalues
from jaxsl.models.inferred import is_rotation_invariant
from jaxsl.models.prior import Prior
from jaxsl.numerics.averages import Rule, gauss_rule_in_log
from jaxsl.numerics.compiling import is_traced

# A prior with layers needs a quadrature in each mode. More modes than this are replaced by so many.
_NODES = 12


def why_uncovered(prior: Prior, covariance: Any) -> str | None:
    """Why the theory cannot take this checked covariance, if it cannot."""
    if covariance is None:
        return None
    if covariance.ndim == 2 and not is_rotation_invariant(prior):
        return (
            f"The theory of {prior!r} holds only for a diagonal covariance, since a rotation "
            "changes this prior. Give a vector of variances, or use Spherical or Gaussian."
        )
    if prior.threshold_jump is not None:
        return f"The theory of {prior!r} takes no covariance."
    return None


def spectrum_of(covariance: Any, prior: Prior) -> Rule | None:
    """Each distinct eigenvalue, with its share."""
    if (covariance := checked_covariance(covariance)) is None:
        return None
    if why := why_uncovered(prior, covariance):
        raise ValueError(why)
    values = eigenvalues(covariance)
    counts: Any = np.ones(len(values))
    if not is_traced(values):
        values, counts = np.unique(values, return_counts=True)
    return Rule(jnp.asarray(values, jnp.float64), jnp.asarray(counts / counts.sum()))


def modes_of(spectrum: Rule, prior: Prior, resolution: float) -> Rule:
    """The spectrum itself, unless that would cost too much."""
    size = round(_NODES * resolution)
    if is_rotation_invariant(prior) or len(spectrum.nodes) <= 2 * size:
        return spectrum
    return gauss_rule_in_log(spectrum, size)
