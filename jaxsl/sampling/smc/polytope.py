"""A Gaussian prior between walls, on the host and in float64, for the two importance samplers."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxsl.inference.table import Table
from jaxsl.models.factor import log_height, only_walls
from jaxsl.models.instance import FARTHEST, Instance

# The least error, relative to log Z, unless the patterns came more coarsely rounded.
_ROUNDING = 1e-10


class Volume(NamedTuple):
    """log Z leaves out the rows that are all zero."""

    log_z: float
    error: float
    draws: int


class Polytope(NamedTuple):
    """lower ≤ rows·u ≤ upper for a standard normal u. Each wall stands once.

    Attributes:
        log_height: the log weight that the factors give to a point inside.
        rounding: the least relative error that is stated.
    """

    rows: Float[np.ndarray, "m r"]
    lower: Float[np.ndarray, " m"]
    upper: Float[np.ndarray, " m"]
    log_height: float
    rounding: float


def polytope_of(table: Table, instance: Instance) -> Polytope | None:
    """None if the model is of another kind."""
    factor, scale = jax.device_get(table.model.factor), table.model.prior.gaussian_scale
    if scale is None or not only_walls(factor):
        return None
    counted, kind = np.asarray(table.counted), np.result_type(instance.patterns.dtype, np.float32)
    ends = [(np.asarray(end, float) + np.asarray(table.offsets))[counted] for end in factor.support]
    lower, upper = (np.where(np.abs(x) < FARTHEST / 2, x, np.copysign(np.inf, x)) for x in ends)
    height = log_height(factor, table.present)
    rounding = max(_ROUNDING, float(np.finfo(kind).eps))
    return Polytope(float(scale) * np.asarray(table.rows)[counted], lower, upper, height, rounding)
