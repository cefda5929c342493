"""`evidence`: log Z of one instance, with its error."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.inference.ep_estimates import empty_rows, estimates
from jaxsl.inference.independence import spectrum
from jaxsl.inference.marginals import amp
from jaxsl.io.memory import device_memory, require_memory
from jaxsl.models.checks import check_factor, check_problem
from jaxsl.models.convexity import is_convex
from jaxsl.models.factor import allows, is_hard
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.mass import log_prior_mass
from jaxsl.models.model import Model
from jaxsl.models.outline import usual_square
from jaxsl.numerics.compiling import is_traced
from jaxsl.numerics.padding import padded_rows
from jaxsl.runs.report.separation import only_zero, separable
from jaxsl.sampling.advice import geometries
from jaxsl.sampling.keys import as_key
from jaxsl.sampling.mcmc.single.move import make_terrain
from jaxsl.sampling.mcmc.whitened.sampler import COARSE, WhitenedHmc
from jaxsl.sampling.mcmc.whitened.warm_up import Setup, at_the_prior, set_up
from jaxsl.sampling.options import Options
from jaxsl.sampling.sampler import Source
from jaxsl.sampling.smc import by_walls, complement, from_ep, from_prior
from jaxsl.sampling.smc.population import ExtinctError
from jaxsl.sampling.smc.routes import Count, Route, disagree, reconciled
from jaxsl.sampling.units import source_of
from jaxsl.sampling.zero import log_mass_of_zero

# Populations are run until the error is within this share of 0.1 + 0.001·|log Z|, at effort 1.
_AIM = 0.7
# A population has this work over N(M + N) members, within these limits.
_WORK, _SIZES = 3e7, (128, 1024)
# A term that is this far below another, in the log, is not missed however badly it is measured.
_NEGLIGIBLE = 15.0
# log Z is not stated more finely than this share of it, since the energies are in float32.
_ROUNDING = 2e-7
# The second route of a prior with atoms starts under exp(−A‖w‖²/2), with A⟨w²⟩ at this.
_SQUEEZE = 300.0
NO_SOLUTIONS = "there are no solutions, as a weighted sum of the constraints proves, so Z is 0"
_NONE_FOUND = "a population found no solutions. There may be none"
_THIN = "the measure is nearly as thin as float32 rounding. Centre and standardize the columns"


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


def _aim(log_z: float, effort: float) -> float:
    return _AIM * (0.1 + 0.001 * abs(log_z)) / math.sqrt(effort)


def _size(instance: Instance) -> int:
    m, n = padded_rows(instance.m, instance.n), instance.n
    return int(np.clip(2 ** np.floor(np.log2(_WORK / (n * (m + n)))), *_SIZES))


def _route(lead: Any, key: PRNGKeyArray, instance: Instance) -> Route:
    return Route(lead, key, _size(instance), 200 + instance.m + instance.n)


def _worded(found: Count, estimate: float, size: int, effort: float) -> Evidence:
    reason = f"converged: {found.populations} populations of {size}"
    if found.populations == 0:
        reason = "converged: w = 0 is the only solution"
    if found.unchecked:
        reason += ". The second route did not end, so nothing has checked for a missed mode"
    if found.error > _aim(found.log_z, effort):
        reason += ". A higher effort would lower the error"
    reason = f"did not converge: {found.doubt}" if found.doubt else reason
    error = math.hypot(found.error, _ROUNDING * found.log_z)
    return Evidence(found.log_z, error, not found.doubt, reason, estimate)


def _has_none(source: Source) -> bool:
    return is_hard(source.model.factor) and separable(source.model, source.instance) is False


def _checked_by(second: Route, first: Count, effort: float) -> Count:
    """A count, once a route from another start has been set against it."""

    def enough(found: Count) -> bool:
        """As a check it may be rougher than the answer, unless it has found more."""
        leads = first.doubt or (disagree(first, found) and found.log_z > first.log_z)
        return found.error <= _aim(found.log_z, effort) * (1 if leads else 3)

    try:
        return reconciled(first, second.count(enough, effort))
    except ExtinctError:  # its start is too far away for its path to end
        return first._replace(unchecked=True)


def count_with_atoms(key: PRNGKeyArray, source: Source, effort: float) -> Count:
    """The whole of log Z, for a prior with atoms. It may raise ExtinctError."""
    model, instance = source.model, source.instance
    zero, constant = log_mass_of_zero(model, instance), empty_rows(model, instance, source.absent)
    if zero > -math.inf and only_zero(model, instance):
        return Count(zero, 0.0, None, 0)
    terrain = make_terrain(source.rounded_model, source.patterns, zero > -math.inf)
    lead = functools.partial(from_prior.run, terrain, least=zero - constant - _NEGLIGIBLE)

    def whole(rest: Count) -> Count:
        log_rest = rest.log_z + constant
        log_z = float(np.logaddexp(zero, log_rest))
        matters = log_rest + 5 * rest.error > zero - _NEGLIGIBLE / 2
        # Where w = 0 has most of the mass, the error is that of the rest at the top of its range.
        share = math.exp(min(log_rest + 2 * rest.error - log_z, 0))
        doubt = rest.doubt if matters else None
        return rest._replace(log_z=log_z, error=share * rest.error, doubt=doubt)

    def enough(rest: Count) -> bool:
        return whole(rest).error <= _aim(whole(rest).log_z, effort)

    try:
        found = _route(lead, key, instance).count(enough, effort)
    except ExtinctError as extinct:
        if not extinct.most + constant < zero - _NEGLIGIBLE / 3:
            raise
        return Count(zero, math.exp(extinct.most + constant - zero), None, 1)
    small_fits = allows(model.factor, -offsets_of(instance)).all() and zero == -math.inf
    if small_fits and not model.prior.fixed_square:
        squeezed = functools.partial(lead, squeeze=_SQUEEZE / usual_square(model.prior))
        found = _checked_by(
            _route(squeezed, jax.random.fold_in(key, 2**31), instance), found, effort
        )
    return whole(found)


def _with_atoms(key: PRNGKeyArray, source: Source, effort: float) -> Evidence:
    model, instance = source.model, source.instance
    method: Any = "amp" if spectrum(source.patterns).independent else "vamp"
    estimate = instance.n * float(amp(model, instance, method=method).free_entropy)
    beside_zero = log_mass_of_zero(model, instance) > -math.inf
    if not (estimate > -math.inf or beside_zero) and _has_none(source):
        return _extinct(True, estimate)
    try:
        return _worded(count_with_atoms(key, source, effort), estimate, _size(instance), effort)
    except ExtinctError:
        return _extinct(not beside_zero and _has_none(source), estimate)


def _extinct(proved: bool, estimate: float) -> Evidence:
    if proved:
        return Evidence(-math.inf, 0.0, False, NO_SOLUTIONS, estimate)
    return Evidence(math.nan, math.nan, False, f"did not converge: {_NONE_FOUND}", estimate)


def _by_populations(key: PRNGKeyArray, source: Source, setup: Setup, effort: float) -> Count:
    """From EP's Gaussian, and from the prior too if the measure may have several modes."""
    route = _route(functools.partial(from_ep.run, source, setup), key, source.instance)
    found = route.count(lambda found: found.error <= _aim(found.log_z, effort), effort)
    if not float(setup.chart.coarseness) < COARSE:
        return found._replace(doubt=found.doubt or _THIN)
    if is_convex(source.model, source.instance):
        return found
    lead = functools.partial(from_ep.run, source, at_the_prior(source, setup))
    return _checked_by(_route(lead, jax.random.fold_in(key, 2**31), source.instance), found, effort)


def _with_density(key: PRNGKeyArray, source: Source, effort: float) -> Evidence:
    model, setup, estimate = source.model, set_up(source, tolerance=0.005), math.nan
    constant = empty_rows(model, source.instance, source.absent)
    if setup.approximation.converged:
        estimate = estimates(model, setup.table, setup.approximation).log_z + constant
    seed = np.asarray(jax.random.key_data(key))
    volume = complement.measure(model, setup.table, seed, effort)
    how = "beyond the walls" if volume else "one wall at a time"
    volume = volume or by_walls.measure(model, setup, seed, effort)
    if volume and volume.error <= _aim(volume.log_z, effort):
        reason = f"converged: {volume.draws} draws, {how}"
        return Evidence(volume.log_z + constant, volume.error, True, reason, estimate)
    if not setup.approximation.converged and _has_none(source):
        return _extinct(True, estimate)
    try:
        found = _by_populations(key, source, setup, effort)
    except ExtinctError:
        return _extinct(_has_none(source), estimate)
    found = found._replace(log_z=found.log_z + constant)
    return _worded(found, estimate, _size(source.instance), effort)


def evidence(key: PRNGKeyArray, model: Model, instance: Instance, effort: float = 1.0) -> Evidence:
    """log Z = log ∫ prior(w) Π ψ(s), with a standard error, for any prior that has exact moves.

    On the sphere, Z is a share of the whole sphere. For `Binary`, and `Discrete` without
    probabilities, it counts solutions. For `Gaussian` and `Margin`, it is the probability of a
    polytope. To compare models with a likelihood for their factor, read `log_evidence`.

    Args:
        effort: the error that it aims for is below (0.1 + 0.001·|log Z|)/√effort.
    """
    check_problem(model, instance)
    if is_traced(key, model, instance):
        raise TypeError(
            "jaxsl.evidence adapts its steps to its samples, so it cannot run under jit, vmap or "
            "grad. The free entropy of jaxsl.amp can."
        )
    check_factor(model.factor)
    key, effort, n = as_key(key), Options(effort).effort, instance.n
    if not geometries(model, instance):
        WhitenedHmc.check(model, instance)  # which says why there are no exact moves
    rows = padded_rows(instance.m, n)
    size = WhitenedHmc(0, 0).memory(rows, n, 0) + 60 * _size(instance) * (rows + n)
    require_memory(size, "This evidence")
    with device_memory():
        source = source_of(model, instance)
        if empty_rows(model, instance, source.absent) == -math.inf:
            found = _extinct(True, math.nan)
        elif "single" in geometries(model, instance):
            found = _with_atoms(key, source, effort)
        else:
            found = _with_density(key, source, effort)
    return dataclasses.replace(found, log_evidence=found.log_z - log_prior_mass(model.prior, n))
