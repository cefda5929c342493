"""What the exact moves need to know of a prior, as plain numbers. None of it can be traced."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.parameters import cast
from jaxsl.models.prior import Prior, defines, integrate
from jaxsl.models.support import bounds, has_atoms, hull_of, is_described, mean_square
from jaxsl.numerics.compiling import compiled

# Where a user's log ζ is compared with the integral of their log weight, and how well they agree.
_PRECISIONS, _FIELDS, _MISMATCH = (1.0, 1.0, 1.0, 30.0, 30.0), (0.0, 1.5, -1.5, 20.0, -5.0), 1e-2

_mean_square, _hull = compiled(mean_square), compiled(hull_of)


def usual_square(prior: Prior) -> float:
    """⟨w²⟩ under the prior alone."""
    if prior.on_sphere or prior.fixed_square:
        return 1.0
    return float(_mean_square(cast(prior, jnp.float32), jnp.float32))


@compiled
def _mismatch(prior: Prior) -> Array:
    tilts = jnp.array(_PRECISIONS), jnp.array(_FIELDS)
    return jnp.ptp(integrate(prior, *tilts) - prior.log_partition(*tilts))


def has_density(prior: Prior) -> bool:
    """Whether `log_weight` is the whole measure of a weight."""
    if prior.discrete or has_atoms(prior) or not defines(type(prior), "log_weight"):
        return False
    if prior.on_sphere or is_described(prior):
        return True
    with jax.enable_x64(True):
        return bool(_mismatch(cast(prior, jnp.float64)) < _MISMATCH)


def limits(prior: Prior) -> tuple[float, float]:
    """The ends of a density's support: as they are declared, or as log ζ shows them."""
    lower, upper = map(float, bounds(prior))
    if is_described(prior) or math.isfinite(min(-lower, upper)):
        return lower, upper
    with jax.enable_x64(True):
        low, high, _ = (round(float(x), 6) for x in _hull(cast(prior, jnp.float64)))
    return (low, high) if low < high else (lower, upper)


@compiled
def _moments(prior: Prior, precision: Any, field: Any) -> tuple[Array, Array]:
    return prior.moments(precision, field)


def exact_moments(prior: Prior, precision: np.ndarray, field: np.ndarray) -> np.ndarray:
    """The mean and the variance at each (A, B), in float64."""
    with jax.enable_x64(True):
        return np.array(_moments(*cast((prior, precision, field), jnp.float64)))


class Outline(NamedTuple):
    """A prior with a density.

    Attributes:
        square: ⟨w²⟩ under the prior alone.
        stiffness: λ, if it is exp(−λw²/2) off the sphere. Else 0.
    """

    prior: Prior
    lower: float
    upper: float
    square: float
    stiffness: float

    @property
    def bounded(self) -> bool:
        return math.isfinite(min(-self.lower, self.upper))

    @property
    def isotropic(self) -> bool:
        """Whether a Gaussian that is alike in all directions can stand in for it."""
        return (self.prior.on_sphere or self.stiffness > 0) and not self.bounded


def outline(prior: Prior) -> Outline:
    """That of a prior that `has_density`."""
    found = Outline(prior, *limits(prior), usual_square(prior), 0.0)
    if prior.on_sphere or found.bounded:
        return found
    fields = np.array([-30.0, -3, -1, 0, 0.3, 2, 10]) / found.square**0.5
    mean, variance = exact_moments(prior, np.full(len(fields), 1 / found.square), fields)
    gaussian = np.allclose(mean, fields * variance[0], rtol=1e-7, atol=1e-9 * found.square**0.5)
    return found._replace(stiffness=gaussian * float(1 / variance[0] - 1 / found.square))
