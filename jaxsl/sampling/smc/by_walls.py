"""The Gaussian volume of a polytope whose walls have independent directions, one wall at a time.

Each coordinate is drawn between its own walls, given the earlier ones (Genz, J. Comput. Graph.
Stat. 1, 141), while EP's sites stand in for the walls to come (Lindsten, Helske and Vihola, arXiv
1901.02374). That leaves nearly equal weights, but too few draws in the tails. So some draws see
only the sites' slopes, and a control variate takes out the noise that those would add (Owen and
Zhou, J. Am. Stat. Assoc. 95, 135).
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from jaxsl.sampling.smc.polytope import Polytope, Volume

# At effort 1 there are so many batches of so many draws. The last `_WIDE` of each see only slopes.
_BATCHES, _MOST_BATCHES, _DRAWS, _WIDE = 4, 1024, 4096, 1024
# The weights are trusted if they are worth so many equal ones a batch.
_LEAST_EFFECTIVE = 50
# A direction is dependent if the earlier ones leave less than this share of its length.
_DEPENDENT = 1e-6
_BLOCK = 32


class Box(NamedTuple):
    """lower ≤ rows·u ≤ upper for a standard normal u, with a lower triangle for its rows."""

    rows: Float[np.ndarray, "m m"]
    lower: Float[np.ndarray, " m"]
    upper: Float[np.ndarray, " m"]


class Guide(NamedTuple):
    """Coordinate k is drawn from a normal about centre[k] + slopes[k]·u, cut off at its walls."""

    slopes: Float[np.ndarray, "m m"]
    centre: Float[np.ndarray, " m"]
    width: Float[np.ndarray, " m"]


def _triangle(tall: np.ndarray) -> np.ndarray:
    """The R of its QR decomposition, with no negative entry on the diagonal."""
    upper = np.asarray(np.linalg.qr(tall, mode="r"))
    return np.sign(np.diag(upper))[:, None] * upper


def _box(polytope: Polytope, sites: np.ndarray) -> tuple[Box, np.ndarray, np.ndarray] | None:
    """With τ and ν of each row. Rows that differ only in sign become one."""
    rows = polytope.rows
    images = np.einsum("mr,r->m", rows, np.random.default_rng(0).standard_normal(rows.shape[1]))
    _, first, group = np.unique(np.abs(images), return_index=True, return_inverse=True)
    if not 0 < len(first) <= rows.shape[1]:
        return None
    signs = np.sign(images * images[first][group])
    ends = np.sort(signs * np.stack([polytope.lower, polytope.upper]), axis=0)
    lower, upper = np.full(len(first), -np.inf), np.full(len(first), np.inf)
    np.maximum.at(lower, group, ends[0])
    np.minimum.at(upper, group, ends[1])
    precision = np.bincount(group, sites[0])
    field = np.bincount(group, signs * sites[1])
    # The walls that bind hardest go first.
    order = np.argsort(-precision * sites[2, first])
    rows = rows[first[order]]
    triangle = _triangle(rows.T).T
    if np.any(np.diag(triangle) < _DEPENDENT * np.linalg.norm(rows, axis=1)) or any(lower >= upper):
        return None
    return Box(triangle, lower[order], upper[order]), precision[order], field[order]


def _guides(box: Box, precision: np.ndarray, field: np.ndarray) -> tuple[Guide, Guide]:
    """By the sites of the later walls, and by their slopes at the mean alone."""
    rows, own = box.rows, np.diag(box.rows)
    stacked = np.vstack([np.sqrt(precision)[:, None] * rows, np.eye(len(own))])
    root = _triangle(stacked[:, ::-1])[::-1, ::-1]  # a lower triangle
    pulled = scipy.linalg.solve_triangular(root, field @ rows, lower=True, trans="T")
    mean = scipy.linalg.solve_triangular(root, pulled, lower=True)
    variance = 1 / np.maximum(np.diag(root) ** 2 - precision * own**2, 1)
    slopes = np.tril((precision * own)[:, None] * rows - np.diag(root)[:, None] * root, -1)
    centre = np.diag(root) * pulled - own * field
    wide = Guide(0 * rows, mean - own * (field - precision * (rows @ mean)), np.ones(len(own)))
    return Guide(variance[:, None] * slopes, variance * centre, np.sqrt(variance)), wide


def _batch(box: Box, guides: tuple[Guide, Guide], rng: np.random.Generator) -> np.ndarray:
    """The log density of each draw under the two guides, over that under the prior."""
    (near, wide), m = guides, len(box.lower)
    u, logs = np.zeros((m, _DRAWS)), np.zeros((2, _DRAWS))
    mine = (np.arange(_DRAWS) >= _DRAWS - _WIDE).astype(int), np.arange(_DRAWS)
    linear = np.stack([box.rows, near.slopes], axis=1)
    for k in range(m):
        if k % _BLOCK == 0:
            start, earlier = k, np.tensordot(linear[k : k + _BLOCK, :, :k], u[:k], 1)
        partial, shift = earlier[k - start] + linear[k, :, start:k] @ u[start:k]
        centre = np.stack([near.centre[k] + shift, np.full(_DRAWS, wide.centre[k])])
        width = np.array([[near.width[k]], [wide.width[k]]])
        low, high = (((x[k] - partial) / box.rows[k, k] - centre) / width for x in box[1:])
        # Mirrored into the lower tail, where Φ keeps its digits.
        side = np.where(low > -high, -1, 1)
        below = scipy.special.log_ndtr(np.minimum(high, -low))
        share = -np.expm1(scipy.special.log_ndtr(np.minimum(low, -high)) - below)
        z = scipy.special.ndtri_exp(below[mine] + np.log1p(-share[mine] * rng.random(_DRAWS)))
        u[k] = centre[mine] + width[mine[0], 0] * side[mine] * z
        logs += (u[k] ** 2 - ((u[k] - centre) / width) ** 2) / 2 - np.log(width * share) - below
    return logs


def measure(
    polytope: Polytope, sites: np.ndarray, seed: np.ndarray, effort: float
) -> Volume | None:
    """None if the walls are not independent, or the weights are too uneven.

    `sites` are EP's τ, ν and variance of each row. Any leave it exact, so EP need not have settled,
    as it does not far in the tail.
    """
    if not (found := _box(polytope, sites)):
        return None
    box, guides, rng = found[0], _guides(*found), np.random.default_rng(seed)
    batches = min(math.ceil(_BATCHES * effort), _MOST_BATCHES)
    near, wide = np.hstack([_batch(box, guides, rng) for _ in range(batches)])
    mixed = np.logaddexp(near + math.log1p(-_WIDE / _DRAWS), wide + math.log(_WIDE / _DRAWS))
    weights, control = np.exp(mixed.min() - mixed), np.expm1(near - mixed)
    if not weights.sum() ** 2 > _LEAST_EFFECTIVE * batches * (weights @ weights):
        return None
    # Where the two guides are alike, the control is only rounding.
    centred = control - control.mean()
    weights -= control * (centred @ weights) / (centred @ centred + 1e-12)
    log_z = math.log(weights.mean()) - mixed.min() + polytope.log_height
    error = weights.std() / weights.mean() / math.sqrt(weights.size)
    rounding = polytope.rounding * (1 + abs(log_z))
    return Volume(float(log_z), math.hypot(error, rounding), weights.size)
