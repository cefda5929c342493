"""log Z of a Gaussian prior between hard walls, as a normal probability."""

import math
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jaxtyping import PRNGKeyArray

from jaxsl.inference.table import Table
from jaxsl.models.factor import hull, log_height, only_walls
from jaxsl.models.instance import FARTHEST, Instance
from jaxsl.normal.probability import LEAST_POINTS, log_probability
from jaxsl.normal.problem import MOST_DIMENSIONS
from jaxsl.numerics.float64 import float64

_POINTS, _MOST_EFFORT = 16384, 16
# Directions are dependent within this share of the largest singular value.
_DEPENDENT = 1e-6
# If they are, at most this much of the mass may lie outside.
_MOST_BEYOND = 0.1


class Volume(NamedTuple):
    """log Z leaves out the rows that are all zero."""

    log_z: float
    error: float


def _merged(rows: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows that differ only in sign become one, with a lower and an upper limit."""
    images = np.einsum("mr,r->m", rows, np.random.default_rng(0).standard_normal(rows.shape[1]))
    _, first, group = np.unique(np.abs(images), return_index=True, return_inverse=True)
    ends = np.sort(np.where(images == images[first][group], limits, -limits), axis=0)
    lower, upper = np.full(len(first), -np.inf), np.full(len(first), np.inf)
    np.maximum.at(lower, group, ends[0])
    np.minimum.at(upper, group, ends[1])
    return rows[first], lower, upper


def _most_beyond(rows: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> float:
    """The greatest mass beyond one wall."""
    return float(
        scipy.special.ndtr(np.max(np.maximum(lower, -upper) / np.linalg.norm(rows, axis=1)))
    )


def volume_of(key: PRNGKeyArray, table: Table, instance: Instance, effort: float) -> Volume | None:
    """None if the model is of another kind, or if the probability cannot be trusted."""
    factor, scale = jax.device_get(table.model.factor), table.model.prior.gaussian_scale
    if scale is None or not only_walls(factor):
        return None
    counted, height = np.asarray(table.counted), log_height(factor, table.present)
    limits = np.array(
        [(np.asarray(x, float) + np.asarray(table.offsets))[counted] for x in hull(factor)]
    )
    limits = np.where(np.abs(limits) < FARTHEST / 2, limits, np.copysign(np.inf, limits))
    if not (walled := np.isfinite(limits).any(axis=0)).any():
        return Volume(height, 0.0)
    rows = float(scale) * np.asarray(table.rows)[counted][walled]
    rows, lower, upper = _merged(rows, limits[:, walled])
    if len(rows) > MOST_DIMENSIONS:
        return None
    dependent = len(rows) > rows.shape[1] or np.linalg.matrix_rank(rows, rtol=_DEPENDENT) < len(
        rows
    )
    if dependent and _most_beyond(rows, lower, upper) > _MOST_BEYOND:
        return None
    rows = np.asarray(np.linalg.qr(rows.T, mode="r")).T if len(rows) < rows.shape[1] else rows
    points = max(round(_POINTS * min(effort, _MOST_EFFORT)), LEAST_POINTS)
    with float64():
        found = log_probability(key, lower, upper, cov=np.eye(rows.shape[1]), a=rows, points=points)
    value, error = float(found.value), float(found.error)
    least = math.log1p(-_MOST_BEYOND) if dependent else -math.inf
    if not (found.converged and value > least):
        return None
    # The patterns came rounded. Near P = 1, that moves 1 − P in proportion to its log.
    size = 1 - value if value < -1 else -value * (1 - 2 * math.log(max(-value, 1e-300)))
    rounding = np.finfo(np.result_type(instance.patterns.dtype, np.float32)).eps
    return Volume(value + height, math.hypot(error, float(rounding) * (size + abs(height))))
