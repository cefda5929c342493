"""Refusals of a user's factor or prior whose `breaks` leave out what the quadrature has to know."""

import functools
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import scipy

from jaxsl.backend.compiling import compiled
from jaxsl.models.by_row import row_data
from jaxsl.models.declared import bounds, has_atoms, listed_atoms, prior_panels
from jaxsl.models.factor import Factor, edges, hull, kinks_of_distance, nearest_allowed
from jaxsl.models.integrals import integrate
from jaxsl.models.parameters import cast, computed_once, log_weights
from jaxsl.models.prior import Prior
from jaxsl.numerics.scanning import grid_around, jumps, peaks

# A jump matters if ψ beside it is within this many nats of its top near the usual stabilities.
_DEPTH, _USUAL_STABILITY = 20.0, 12.0
# So many of a prior's peaks are tried, among those that are within this many nats of the highest.
_MOST_PEAKS, _PEAK_DEPTH = 8, 60.0
# The quadrature's log ζ has to be this close to that of a sum over a fine grid.
_TOLERANCE = 3e-3


def _shown(points: np.ndarray) -> str:
    return ", ".join(dict.fromkeys(f"{round(x, 11) + 0:.9g}" for x in np.sort(points)))


def refuse_unlisted_jumps(factor: Factor) -> None:
    """Raise ValueError if the factor of one row jumps at a point that is not among its breaks.

    Message passing reads the slope of log ψ between the breaks, so it would ignore such a jump.
    """

    def function(s: np.ndarray) -> np.ndarray:
        return log_weights(factor, nearest_allowed(factor, s, np))

    listed = np.array([float(edge) for edge in (*edges(factor), *kinks_of_distance(factor))])
    data = np.concatenate([[0.0], *(np.ravel(x)[:2] for x in row_data(factor))])
    centres = data[np.isfinite(data)]
    lower, upper = map(float, hull(factor))
    usual = np.add.outer(centres, np.linspace(-_USUAL_STABILITY, _USUAL_STABILITY, 241))
    top = np.nanmax(function(np.clip(usual.ravel(), lower, upper)))
    found = jumps(function, grid_around(centres, lower, upper), top - _DEPTH)
    found = found[~np.isclose(found[:, None], listed[None], rtol=1e-6, atol=1e-9).any(axis=1)]
    if found.size:
        row = f" for the row with the data {_shown(data[1:])}" if factor.per_row else ""
        raise ValueError(
            f"{factor!r} jumps at {_shown(found[:8])}{row}. List every jump in its `breaks`, or "
            "the quadrature would miss it."
        )


def _log_partitions_on_a_grid(prior: Prior, ends: np.ndarray, tilts: np.ndarray) -> np.ndarray:
    """Return log ζ(A, B) for each column (A, B) of `tilts`, by the midpoint rule."""
    points = (ends[1:] + ends[:-1]) / 2
    log_masses = np.nan_to_num(log_weights(prior, points), nan=-np.inf) + np.log(np.diff(ends))
    if has_atoms(prior):
        values, own = listed_atoms(cast(prior, jnp.float64), jnp.float64)
        points, log_masses = np.append(points, values), np.append(log_masses, own)
    exponents = (log_masses + points * (field - a * points / 2) for a, field in tilts.T)
    return np.array([scipy.special.logsumexp(x) for x in exponents])


def _listed_points(prior: Prior) -> list[float]:
    return [0.0, *(float(x) for x in prior_panels(prior) if x is not None)]


def _peaks_of(prior: Prior) -> np.ndarray:
    """Return the places of the highest peaks of a prior's density, in increasing order."""
    function, (lower, upper) = functools.partial(log_weights, prior), map(float, bounds(prior))
    tops = peaks(function, grid_around(_listed_points(prior), lower, upper))[:_MOST_PEAKS]
    heights = function(tops)
    return np.sort(tops[heights > heights[0] - _PEAK_DEPTH])


@computed_once
def has_peaks(prior: Prior) -> bool:
    """Return whether a prior's density has more than one peak."""
    return not prior.log_concave and len(_peaks_of(prior)) > 1


def refuse_unlisted_peaks(prior: Prior) -> None:
    """Raise ValueError if a density has several peaks, and the quadrature misses mass at any.

    The quadrature searches for the mass between each pair of breaks, and may stop at the first peak
    that it meets. So it is tried under Gaussian tilts that span each gap between two peaks.
    """
    function, (lower, upper) = functools.partial(log_weights, prior), map(float, bounds(prior))
    listed, tops = _listed_points(prior), _peaks_of(prior)
    if len(tops) < 2:
        return
    ends = grid_around([*listed, *tops], lower, upper)
    gaussians = [
        (first + (last - first) * place, (last - first) * width)
        for first, last in pairwise(tops)
        for place in (0, 0.5, 1)
        for width in (0.1, 0.5, 10)
    ]
    tilts = np.transpose([(deviation**-2, mean / deviation**2) for mean, deviation in gaussians])
    found = np.asarray(compiled(integrate)(cast(prior, jnp.float64), *tilts))
    if not np.abs(found - _log_partitions_on_a_grid(prior, ends, tilts)).max() < _TOLERANCE:
        gaps = [np.linspace(first, last, 257)[1:-1] for first, last in pairwise(tops)]
        troughs = [gap[np.argmin(function(gap))] for gap in gaps]
        advised = [float(f"{x:.6g}") for x in (*np.round(tops, 6), *troughs) if lower < x < upper]
        advice = (
            "Say where it lies, by listing the peaks and the troughs between them: "
            f"breaks = ({_shown(np.array(advised))},). Or define `log_partition`."
        )
        if len(listed) > len(advised):
            advice = "They lie too far apart beside their widths. Define `log_partition`."
        raise ValueError(
            f"{prior!r} has several peaks, and the quadrature misses some of their mass. {advice}"
        )
