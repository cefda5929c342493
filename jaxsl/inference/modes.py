"""Patterns with a known covariance, in its eigenbasis, where their entries are independent."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.inference.patterns import Patterns, product, signed
from jaxsl.models.inferred import is_rotation_invariant
from jaxsl.models.instance import Instance
from jaxsl.models.prior import Prior
from jaxsl.numerics.compiling import compiled, is_traced


class Modes(eqx.Module):
    """In float32.

    Attributes:
        shares: (N,), each eigenvalue over their mean.
        axes: (N, N), with an eigenvector in each column. None if the covariance is diagonal.
    """

    shares: Any
    axes: Any

    def rotated(self, patterns: Patterns) -> Patterns:
        """The patterns in the eigenbasis."""
        if self.axes is None:
            return patterns
        return eqx.tree_at(lambda x: x.matrix, patterns, product(patterns.matrix, self.axes))

    def overlap(self, means: np.ndarray, variances: np.ndarray) -> float:
        """⟨wΣw′⟩/⟨wΣw⟩, from the moments of each mode."""
        shares = np.asarray(self.shares)
        return float(np.sum(shares * means**2) / np.sum(shares * (means**2 + variances)))

    @compiled
    def whitened(self, patterns: Patterns) -> Patterns:
        """With one variance in every mode."""
        matrix = self.rotated(patterns).matrix * jax.lax.rsqrt(self.shares)[None]
        found = signed(matrix, jnp.sign(patterns.signs), patterns.offsets)
        return eqx.tree_at(lambda x: x.given, found, patterns.given)


def modes_of(prior: Prior, instance: Instance) -> Modes | None:
    """None if no covariance is known, or if turning to its eigenbasis would change the prior."""
    covariance = instance.covariance
    if covariance is None or (covariance.ndim == 2 and not is_rotation_invariant(prior)):
        return None
    xp: Any = jnp if is_traced(covariance) else np
    covariance = jax.lax.stop_gradient(covariance) if xp is jnp else np.asarray(covariance)
    values, axes = xp.linalg.eigh(covariance) if covariance.ndim == 2 else (covariance, None)
    # Rounding can leave a small eigenvalue at or below 0.
    values = xp.maximum(values, xp.finfo(values.dtype).eps * values.max())
    return jax.tree.map(lambda x: x.astype(np.float32), Modes(values / values.mean(), axes))
