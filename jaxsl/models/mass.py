"""Two masses that are known without sampling: that of the whole prior, and that of w = 0.

The first turns log Z into an evidence. The second matters where w = 0 is an atom and lies on a jump
of the factor. Under `Margin(0)`, for example, it meets every constraint while none of its
neighbours does, so no chain would find it or leave it. The moves therefore keep off it, and its
exact mass is added afterwards.
"""

import math

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import float64_on_host
from jaxsl.backend.padding import pad_rows, padded_rows
from jaxsl.models.component import log_weights
from jaxsl.models.instance import FARTHEST, Instance, offsets_of
from jaxsl.models.likelihood import Factor, allows, edges, total_log_weight
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, computed_once
from jaxsl.models.prior import Prior, atoms_of, has_atoms
from jaxsl.models.traits import prior_traits
from jaxsl.models.wrappers import at_row, over_rows

# ‖w‖² is resolved in this many bins, from an integral over so many values of one weight.
_BINS, _POINTS = 2**18, 2**20
# The grid for a heavy tail is even within this distance of 0, and geometric beyond.
_FINEST = 1e-9


# A factor is compared at these distances from a point, to see whether it jumps there.
_BESIDE = np.array([-1e-9, 1e-9])


def _log_shell(w: np.ndarray, log_masses: np.ndarray, n: int) -> float:
    """Return the log of the mass that n independent weights have in the bin at ‖w‖² = n."""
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
    """Return midpoints that are dense near a possible cusp at 0, and their cells' log lengths."""
    first, last = (math.copysign(abs(end) ** 0.5, end) for end in (lower, upper))
    ends = np.linspace(first, last, _POINTS + 1)
    ends *= np.abs(ends)
    return (ends[1:] + ends[:-1]) / 2, np.log(np.diff(ends))


@compiled
def _log_untilted(prior: Prior) -> Array:
    return jnp.mean(cast(prior, jnp.float64).log_partition(jnp.zeros(1), jnp.zeros(1)))


def _log_free_mass(prior: Prior) -> float:
    """Return the log of the mass of one weight that is not held to the sphere."""
    with float64_on_host():
        return float(_log_untilted(prior))


def _log_heavy_mass(prior: Prior) -> float:
    """Return the log of one weight's mass, on a grid that is even in log |w|.

    The usual quadrature would cut heavy tails off.
    """
    lower, upper = np.arcsinh(np.clip(prior_traits(prior).limits, -1e40, 1e40) / _FINEST)
    ends = _FINEST * np.sinh(np.linspace(lower, upper, _POINTS + 1))
    logs = log_weights(prior, (ends[1:] + ends[:-1]) / 2)
    return float(scipy.special.logsumexp(logs, b=np.diff(ends)))


def log_prior_mass(prior: Prior, n: int) -> float:
    """Return log Z with no patterns. On the sphere it is the log of the prior's mean weight."""
    if not prior_traits(prior).has_variance:
        return n * _log_heavy_mass(prior)
    if not prior.on_sphere:
        return n * _log_free_mass(prior)
    lower, upper = prior_traits(prior).limits
    if prior.uniform_on_support and all(end == 0 or math.isinf(end) for end in (lower, upper)):
        height = float(log_weights(prior, np.clip([0.0], lower, upper))[0])
        return n * (height - math.log(2) * (0 in (lower, upper)))
    reach = 1.001 * n**0.5
    (w, lengths), plain = _graded(max(lower, -reach), min(upper, reach)), _graded(-reach, reach)
    return _log_shell(w, lengths + log_weights(prior, w), n) - _log_shell(*plain, n)


@computed_once
def share_at_zero(prior: Prior) -> float:
    """Return the probability that a weight is exactly 0, under a prior with atoms."""
    return math.exp(float(_log_mass_at_zero(prior)) - _log_free_mass(prior))


@compiled
def _log_mass_at_zero(prior: Prior) -> Array:
    values, log_masses = atoms_of(cast(prior, jnp.float64), jnp.float64)
    return jnp.max(jnp.where(values == 0, log_masses, -jnp.inf))


def _jumps_at(factor: Factor, edge: float) -> bool:
    if not allows(factor, edge + _BESIDE).all():
        return True
    return bool(np.ptp(log_weights(factor, edge + _BESIDE)) > 1e-4)


@compiled
def _total(factor: Factor, s: Array, rows: Array) -> Array:
    factor = cast(over_rows(factor, len(s)), jnp.float64)
    return total_log_weight(factor, jnp.clip(s, -FARTHEST, FARTHEST), rows)


def log_weight_at_zero(factor: Factor, instance: Instance, rows: np.ndarray) -> float:
    """Return Σ log ψ of these rows at w = 0. A row of zeros gives that to every w."""
    if not rows.any():
        return 0.0
    padded = (pad_rows(x, padded_rows(instance.m)) for x in (-offsets_of(instance), rows))
    with float64_on_host():
        return float(_total(factor, *padded))


def log_mass_of_zero(model: Model, instance: Instance) -> float:
    """Return the log of the term that w = 0 has in Z, if the moves cannot visit it.

    The result is −∞ if w = 0 has no mass, or is a point like any other.
    """
    if not has_atoms(model.prior):
        return -math.inf
    factor, s = model.factor, -offsets_of(instance)
    touching = [int(row) for edge in edges(factor) for row in np.flatnonzero(s == edge)[:1]]
    if not (allows(factor, s).all() and any(_jumps_at(at_row(factor, k), s[k]) for k in touching)):
        return -math.inf
    with float64_on_host():
        own = instance.n * float(_log_mass_at_zero(model.prior))
    return own + log_weight_at_zero(factor, instance, np.ones(instance.m, bool))
