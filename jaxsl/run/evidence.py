"""log Z of a Gaussian prior between hard walls, as a normal probability.

`evidence`: log Z of one instance, with its error.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jaxtyping import PRNGKeyArray

from jaxsl.backend.compiling import is_traced
from jaxsl.backend.hardware import float64, working_on
from jaxsl.backend.memory import device_memory
from jaxsl.catalog import FOR_ATOMS
from jaxsl.inference.ep import estimates
from jaxsl.inference.fixed_point import amp
from jaxsl.inference.peak import Regression, has_closed_form
from jaxsl.inference.sites import EpProblem
from jaxsl.keys import as_key
from jaxsl.mcmc.independent import Posterior
from jaxsl.mcmc.whitening import set_up
from jaxsl.models.checks import checked_problem
from jaxsl.models.factor import hull, is_hard, log_height, only_walls
from jaxsl.models.instance import FARTHEST, Instance
from jaxsl.models.mass import log_prior_mass
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.models.zero import log_mass_of_zero, log_weight_at_zero
from jaxsl.normal.probability import LEAST_POINTS, log_probability
from jaxsl.normal.problem import MOST_DIMENSIONS
from jaxsl.patterns.separation import separable
from jaxsl.run.devices import Devices, place, source_of
from jaxsl.run.planning import plan_evidence
from jaxsl.run.report import exact_moves as words
from jaxsl.run.smc import Smc, population_size
from jaxsl.smc.population import Count, ExtinctError
from jaxsl.stage import Options, Source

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


def volume_of(
    key: PRNGKeyArray, table: EpProblem, instance: Instance, effort: float
) -> Volume | None:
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


# log Z is not stated more finely than this share of it, since the energies are in float32.
_ROUNDING = 2e-7
# Tighter than for sampling, since EP's own estimate is reported.
_EP_TOLERANCE = 0.005
# With fewer particles, a population cannot tell its own variance.
_LEAST_PARTICLES = 64


@dataclasses.dataclass(frozen=True)
class Evidence:
    """log Z of one instance.

    Attributes:
        log_z: of the whole instance, not per weight. −∞ if it is proved to have no solution, and
            NaN if none was found.
        error: its standard error.
        converged: whether the two can be trusted.
        reason: why, in words.
        estimate: log Z from message passing alone, which can be far off. NaN if that failed.
        log_evidence: log Z under the normalized prior, with the same error. This compares models.
    """

    log_z: float
    error: float
    converged: bool
    reason: str
    estimate: float
    log_evidence: float = math.nan


def _counted(smc: Smc, found: Count, estimate: float) -> Evidence:
    reason = words.of_populations(found, smc.size, found.error > smc.aim(found.log_z))
    error = math.hypot(found.error, _ROUNDING * found.log_z)
    return Evidence(found.log_z, error, not found.doubt, reason, estimate)


def _has_none(source: Source) -> bool:
    return is_hard(source.model.factor) and separable(source.model, source.instance) is False


def _extinct(proved: bool, estimate: float) -> Evidence:
    if proved:
        return Evidence(-math.inf, 0.0, False, words.NO_SOLUTIONS, estimate)
    return Evidence(math.nan, math.nan, False, words.NONE_FOUND, estimate)


def _with_atoms(smc: Smc, kernel: str, independent: bool) -> Evidence:
    model, instance = smc.source.model, smc.source.instance
    fixed_point = amp(model, instance, method="amp" if independent else "vamp")
    estimate = instance.n * float(fixed_point.free_entropy)
    beside_zero = log_mass_of_zero(model, instance) > -math.inf
    if not (estimate > -math.inf or beside_zero) and _has_none(smc.source):
        return _extinct(True, estimate)
    try:
        return _counted(smc, smc.with_atoms(kernel), estimate)
    except ExtinctError:
        return _extinct(not beside_zero and _has_none(smc.source), estimate)


def _with_density(smc: Smc, kernel: str) -> Evidence:
    setup, estimate = set_up(smc.source, _EP_TOLERANCE), math.nan
    settled, constant = bool(setup.approximation.converged), float(setup.table.constant)
    if settled:
        with float64():
            estimate = float(estimates(setup.table, setup.approximation).log_z)
    volume = volume_of(smc.key, setup.table, smc.source.instance, smc.effort)
    if volume and volume.error <= smc.aim(volume.log_z):
        return Evidence(volume.log_z + constant, volume.error, True, words.OF_VOLUME, estimate)
    if not settled and _has_none(smc.source):
        return _extinct(True, estimate)
    try:
        found = smc.with_density(kernel, setup)
    except ExtinctError:
        return _extinct(_has_none(smc.source), estimate)
    return _counted(smc, found._replace(log_z=found.log_z + constant), estimate)


def evidence(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    effort: float = 1.0,
    *,
    geometry: str | None = None,
    batch: int | None = None,
    devices: Devices = None,
    pattern_shards: int | None = None,
) -> Evidence:
    """log Z = log ∫ prior(w) Π ψ(s), with a standard error, for any prior that has exact moves.

    On the sphere, Z is a share of the whole sphere. For `Binary`, and `Discrete` without
    probabilities, it counts solutions. For `Gaussian` and `Margin`, it is the probability of a
    polytope. With a channel, it is that of the targets.
    To compare models with a likelihood for their factor, read `log_evidence`.

    Args:
        effort: the error that it aims for is below (0.1 + 0.001·|log Z|)/√effort.
        geometry: that of the moves, as for `sample`, and so are `devices` and `pattern_shards`.
        batch: the particles of a population, at least 64. By default from 128 to 1,024.
    """
    model = checked_problem(model, instance)
    if is_traced(key, model, instance):
        raise TypeError(
            "jaxsl.evidence adapts its steps to its samples, so it cannot run under jit, vmap or "
            "grad. The free entropy of jaxsl.amp can."
        )
    options, placement = (
        Options(effort, geometry=geometry),
        place(instance, devices, pattern_shards),
    )
    if geometry is None and has_closed_form(model, instance):
        log_z = Posterior.of(model, Regression.of(instance)).peak.log_z
        error = _ROUNDING * (1 + abs(log_z))
        return Evidence(log_z, error, True, "converged: it has a closed form", log_z, log_z)
    size = population_size(instance) if batch is None else count("batch", batch, _LEAST_PARTICLES)
    with working_on(placement.home), device_memory():
        source = source_of(model, instance, placement.put, placement.fetch)
        plan = plan_evidence(source, placement, size, options)
        smc = Smc(as_key(key), source, placement, options.effort, plan.batch)
        if log_weight_at_zero(model.factor, instance, source.absent) == -math.inf:
            found = _extinct(True, math.nan)
        elif plan.stages[0] in FOR_ATOMS:
            found = _with_atoms(smc, plan.stages[0], plan.independent)
        else:
            found = _with_density(smc, *plan.stages)
    log_evidence = found.log_z - log_prior_mass(model.prior, instance.n)
    return dataclasses.replace(found, log_evidence=log_evidence)
