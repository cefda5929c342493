"""What is read off a model's log weights: whether it is convex, and whether it is a likelihood."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.factor import Factor, allows, only_walls
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.model import Model
from jaxsl.models.outline import has_density, limits, usual_square
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled

# Concavity is probed at these points, in units of the usual size, and up to this share of a value.
_PROBES, _ROUNDING = np.sinh(np.linspace(-9, 9, 2001)) / 20, 1e-10


@compiled
def _log_weight(part: Any, x: Any) -> Array:
    return cast(part, jnp.float64).log_weight(x)


def log_weights(part: Any, x: np.ndarray) -> np.ndarray:
    """Those of a prior or a factor, in float64."""
    with jax.enable_x64(True):
        return np.asarray(_log_weight(part, np.asarray(x, float)))


def is_likelihood(factor: Factor) -> bool:
    """Whether ψ(s) and ψ(−s) are the probabilities of the two labels, at any s ≠ 0."""
    s = np.r_[_PROBES[_PROBES > 1e-3], -_PROBES[_PROBES > 1e-3]]
    lower, upper = map(float, factor.support)
    weights = np.exp(log_weights(factor, np.clip(s, lower, upper)))
    return np.allclose(np.where(allows(factor, s), weights, 0).reshape(2, -1).sum(axis=0), 1)


def _is_concave(part: Any, lower: float, upper: float, size: float) -> bool:
    x = size * _PROBES + np.clip(0, lower, upper)
    values = log_weights(part, np.clip(x, lower, upper))
    inside = (lower < x) & (x < upper) & np.isfinite(values)
    x, values = x[inside], values[inside]
    share = np.diff(x)[:-1] / (x[2:] - x[:-2])
    chords = values[:-2] + share * (values[2:] - values[:-2])
    return len(x) > 2 and bool(np.all(chords - values[1:-1] <= _ROUNDING * (1 + np.abs(chords))))


def is_log_concave(factor: Factor) -> bool:
    """Whether log ψ is concave."""
    if factor.piecewise_constant:
        return only_walls(factor)
    lower, upper = map(float, factor.support)
    return _is_concave(factor, lower, upper, 1.0)


def is_convex(model: Model, instance: Instance) -> bool:
    """Whether it is log-concave, or on the sphere uniform over a convex set. It has one mode then,
    and replica symmetry holds."""
    prior, factor = model.prior, model.factor
    if not has_density(prior):
        return False
    (lower, upper), ends = map(float, factor.support), limits(prior)
    if prior.on_sphere:
        offsets = offsets_of(instance)
        cap = upper == np.inf and (lower + offsets[np.isfinite(offsets)] >= 0).all()
        cone = all(end == 0 or np.isinf(end) for end in ends)
        return bool(prior.uniform_on_support and cone and only_walls(factor) and cap)
    return is_log_concave(factor) and _is_concave(prior, *ends, usual_square(prior) ** 0.5)
