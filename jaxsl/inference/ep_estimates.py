"""What EP says of an instance: the marginals of the weights, and log Z."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.inference.ep import Approximation, propagate
from jaxsl.inference.table import Table
from jaxsl.models.convexity import log_weights
from jaxsl.models.factor import allows, only_walls
from jaxsl.models.instance import FARTHEST, Instance, offsets_of
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.models.prior import LOG_SPHERE_AREA
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.padding import padded
from jaxsl.numerics.tails import LOG_SQRT_2PI


class Estimates(NamedTuple):
    """log Z leaves out the rows that are all zero."""

    mean: np.ndarray
    variance: np.ndarray
    log_z: float


def _rows(model: Model, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """EP counts a row each time that it stands, and a second copy of a wall changes nothing."""
    return table.distinct_rows() if only_walls(model.factor) else (table.rows, table.offsets)


def fit(model: Model, table: Table, **options: Any) -> Approximation:
    """EP on a table."""
    return propagate(table.shape, model.factor, *_rows(model, table), table.instance.n, **options)


def empty_rows(model: Model, instance: Instance, absent: np.ndarray) -> float:
    """The log weight of the rows that are all zero, which are the `absent` ones."""
    s = -offsets_of(instance)[absent]
    if not (s.size and allows(model.factor, s).all()):
        return -np.inf if s.size else 0.0
    return float(log_weights(model.factor, s.clip(-FARTHEST, FARTHEST)).sum())


@compiled
def _log_partitions(model: Model, *cavities: Any) -> tuple[Any, Any]:
    return model.factor.log_partition(*cavities[:2]), model.prior.log_partition(*cavities[2:])


def _log_gaussian(precision: np.ndarray, field: np.ndarray) -> np.ndarray:
    return LOG_SQRT_2PI + (field**2 / precision - np.log(precision)) / 2


def estimates(model: Model, table: Table, found: Approximation) -> Estimates:
    """log Z is that of the Gaussian, and for each site what its true factor would add instead."""
    rows, offsets = _rows(model, table)
    n, m, prior, shape = table.instance.n, len(rows), model.prior, table.shape
    axes, (precision, field) = table.to_weights(found.axes.T).T, found.sites
    free = n - len(found.variances)
    mean, variance = table.to_weights(found.mean), axes**2 @ found.variances
    variance += (1 - np.sum(axes**2, axis=1)).clip(0) * found.free_variance if free else 0
    total = np.sum((found.mean @ found.axes) ** 2 / found.variances + np.log(found.variances)) / 2
    total += n * LOG_SQRT_2PI + (free * np.log(found.free_variance) / 2 if free else 0)

    s, spread = rows @ found.mean, (rows @ found.axes) ** 2 @ found.variances
    cavity = spread / np.maximum(1 - precision[:m] * spread, 1e-12)
    centre = s + cavity * (precision[:m] * s - field[:m])
    total -= np.sum(
        _log_gaussian(1 / spread, s / spread) - _log_gaussian(1 / cavity, centre / cavity)
    )
    # A weight's cavity keeps the sphere's multiplier, and loses a stand-in for the prior.
    own = (0.0, 0.0) if shape.isotropic else (precision[m:], field[m:])
    kept = 1 / variance - own[0] - (0 if prior.on_sphere else found.stiffness)
    kept = np.maximum(kept, 1e-12 / variance if prior.on_sphere else 0)
    with jax.enable_x64(True):
        given = *padded(centre - offsets, cavity), kept, mean / variance - own[1]
        factors, weights = map(np.asarray, _log_partitions(cast(model, jnp.float64), *given))
    total += factors[:m].sum() + np.sum(weights - _log_gaussian(1 / variance, mean / variance))
    if prior.on_sphere:  # the density of ‖w‖² at N, over that for the bare sphere
        wobble = np.sum(found.variances * (found.variances + 2 * (found.mean @ found.axes) ** 2))
        wobble += free * found.free_variance**2
        total += n * (found.stiffness / 2 - LOG_SPHERE_AREA) - np.log(wobble / n) / 2
    return Estimates(mean, variance, float(total))
