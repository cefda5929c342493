"""The total mass of a prior over N weights, which turns log Z into an evidence."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import float64_on_host
from jaxsl.models.inferred import has_variance, limits
from jaxsl.models.parameters import cast, log_weights
from jaxsl.models.prior import Prior

# ‖w‖² is resolved in this many bins, from an integral over so many values of one weight.
_BINS, _POINTS = 2**18, 2**20
_FINEST = 1e-9


def _log_shell(w: np.ndarray, log_masses: np.ndarray, n: int) -> float:
    """The log of the mass that n independent weights have at ‖w‖² = n, in one bin."""
    squares = w**2

    def surplus(tilt: float) -> float:
        return scipy.special.softmax(log_masses - tilt * squares) @ squares - 1

    # A tilt is constant on the sphere. This one makes the sphere typical, and so keeps the digits.
    tilt = scipy.optimize.brentq(surplus, -1e4, 1e4, xtol=1e-3) if surplus(1e4) < 0 else 0.0
    total = scipy.special.logsumexp(log_masses - tilt * squares)
    masses, (share, below) = (
        np.exp(log_masses - tilt * squares - total),
        np.modf(squares / n * _BINS),
    )
    # Each mass is shared between two bins, so that its mean stays.
    bins, shared = np.r_[below, below + 1].astype(int), np.r_[masses * (1 - share), masses * share]
    law, result = np.bincount(bins, shared, _BINS + 1)[: _BINS + 1], np.ones(1)
    for bit in f"{n:b}":
        result = scipy.signal.fftconvolve(result, result)[: _BINS + 1]
        result = scipy.signal.fftconvolve(result, law)[: _BINS + 1] if bit == "1" else result
    return math.log(result[_BINS]) + n * (total + tilt)


def _graded(lower: float, upper: float) -> tuple[np.ndarray, np.ndarray]:
    """Midpoints that are dense near 0, where a prior may have a cusp, and their log lengths."""
    first, last = (math.copysign(abs(end) ** 0.5, end) for end in (lower, upper))
    ends = np.linspace(first, last, _POINTS + 1)
    ends *= np.abs(ends)
    return (ends[1:] + ends[:-1]) / 2, np.log(np.diff(ends))


@compiled
def _log_partition(prior: Prior, precision: np.ndarray, field: np.ndarray) -> jax.Array:
    return cast(prior, jnp.float64).log_partition(jnp.asarray(precision), jnp.asarray(field))


def _log_heavy_mass(prior: Prior) -> float:
    """Of one weight, on a grid that is even in log |w|, since the quadrature cuts such tails."""
    lower, upper = np.arcsinh(np.clip(limits(prior), -1e40, 1e40) / _FINEST)
    ends = _FINEST * np.sinh(np.linspace(lower, upper, _POINTS + 1))
    logs = log_weights(prior, (ends[1:] + ends[:-1]) / 2)
    return float(scipy.special.logsumexp(logs, b=np.diff(ends)))


def log_prior_mass(prior: Prior, n: int) -> float:
    """log Z with no patterns. On the sphere, it is the log of the mean of the prior's weight."""
    if not has_variance(prior):
        return n * _log_heavy_mass(prior)
    if not prior.on_sphere:
        with float64_on_host():
            zero = np.zeros(1)
            return n * float(np.mean(np.asarray(_log_partition(prior, zero, zero))))
    lower, upper = limits(prior)
    if prior.uniform_on_support and all(end == 0 or math.isinf(end) for end in (lower, upper)):
        height = float(log_weights(prior, np.clip([0.0], lower, upper))[0])
        return n * (height - math.log(2) * (0 in (lower, upper)))
    reach = 1.001 * n**0.5
    (w, lengths), plain = _graded(max(lower, -reach), min(upper, reach)), _graded(-reach, reach)
    return _log_shell(w, lengths + log_weights(prior, w), n) - _log_shell(*plain, n)
