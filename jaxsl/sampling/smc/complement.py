"""A Gaussian polytope that holds nearly all the mass, measured by the mass outside it.

A draw is taken beyond one wall, chosen by its own mass, and counts one over the number of walls
that it is beyond (Owen, Maximov and Chertkov, arXiv 1710.06965). The walls need not be independent.
"""

import math

import numpy as np
import scipy

from jaxsl.sampling.smc.polytope import Polytope, Volume

_BATCHES, _MOST_BATCHES, _DRAWS = 16, 4096, 1024
# It is tried while the walls' masses add up to this, and used if that much lies outside.
_MOST_SUM, _MOST_OUTSIDE = 20.0, 0.1
# No wall that is further than this many deviations has any mass in float64.
_FARTHEST = 39.0


def measure(polytope: Polytope, seed: np.ndarray, effort: float) -> Volume | None:
    """None if much of the mass is outside."""
    rows, lower, upper, top, rounding = polytope
    lengths = np.linalg.norm(rows, axis=1)
    distances = np.r_[-lower, upper] / np.tile(lengths, 2)
    near = np.flatnonzero(distances < _FARTHEST)
    distances, masses = distances[near], scipy.special.ndtr(-distances[near])
    if masses.sum() == 0:
        return Volume(top, 0.0, 0)
    if masses.sum() > _MOST_SUM or masses.max() > _MOST_OUTSIDE:
        return None
    normals = (rows / lengths[:, None])[near % len(rows)]
    normals *= np.where(near < len(rows), -1, 1)[:, None]  # outwards
    rng = np.random.default_rng(seed)

    def shares() -> np.ndarray:
        wall = rng.choice(len(near), _DRAWS, p=masses / masses.sum())
        tail = scipy.special.log_ndtr(-distances[wall]) - rng.exponential(size=_DRAWS)
        u = rng.standard_normal((_DRAWS, rows.shape[1]))
        u -= (scipy.special.ndtri_exp(tail) + np.vecdot(u, normals[wall]))[:, None] * normals[wall]
        return 1 / np.maximum(np.sum(u @ normals.T > distances, axis=1), 1)

    found = np.hstack([shares() for _ in range(min(math.ceil(_BATCHES * effort), _MOST_BATCHES))])
    outside = masses.sum() * found.mean()
    if outside > _MOST_OUTSIDE:
        return None
    # An overlap of two walls that no draw met may still have about one draw's share.
    error = masses.sum() * math.hypot(found.std() / found.size**0.5, (len(near) > 1) / found.size)
    rounding *= outside * (1 + distances.min() ** 2) + abs(top)
    return Volume(
        top + math.log1p(-outside), math.hypot(error / (1 - outside), rounding), found.size
    )
