"""`evidence`, which estimates log Z of one instance with a standard error.

It takes the cheapest method that applies. Linear regression has a closed form. For a Gaussian prior
between hard walls, Z is a normal probability. Every other model takes sequential Monte Carlo (SMC),
along the annealing paths in `jaxsl/smc`. Where a mode could be missed, paths from other starts
cross-check the first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import numpy as np
import scipy
from jaxtyping import PRNGKeyArray

from jaxsl.backend.compiling import refuse_tracing
from jaxsl.backend.hardware import device_memory, float64, working_on
from jaxsl.backend.padding import padded_rows
from jaxsl.catalog import FOR_ATOMS
from jaxsl.devices import Devices, place
from jaxsl.inference.ep import estimates
from jaxsl.inference.fixed_point import amp
from jaxsl.inference.multinomial import Multinomial
from jaxsl.inference.outputs import has_few_units
from jaxsl.inference.peak import Regression, has_closed_form
from jaxsl.inference.sites import EpProblem
from jaxsl.keys import SMC_CROSS_CHECKS, SMC_REPEAT, ZERO_MASS, as_key, chain_keys
from jaxsl.mcmc.blocks import block_target
from jaxsl.mcmc.independent import Posterior
from jaxsl.mcmc.multinomial import multinomial_posterior, multinomial_target
from jaxsl.mcmc.single import single_target
from jaxsl.mcmc.slab import slab_target
from jaxsl.mcmc.whitening import COARSE, Setup, at_the_prior, set_up
from jaxsl.models.instance import FARTHEST, Instance, offsets_of
from jaxsl.models.likelihood import allows, hull, is_hard, log_height, only_walls
from jaxsl.models.mass import log_mass_of_zero, log_prior_mass, log_weight_at_zero
from jaxsl.models.model import Model, checked_problem, is_convex, without_targets
from jaxsl.models.parameters import count
from jaxsl.models.tilt import GivenTilt
from jaxsl.models.traits import usual_square
from jaxsl.normal.probability import LEAST_POINTS, log_probability
from jaxsl.normal.problem import MOST_DIMENSIONS
from jaxsl.patterns.separation import only_zero, separable
from jaxsl.run.planning import evidence_plan
from jaxsl.run.report.expectation import hidden_mass
from jaxsl.sl.validity import TINY_N
from jaxsl.smc import from_ep, from_prior
from jaxsl.smc.population import (
    Count,
    Doubt,
    ExtinctError,
    Route,
    Tally,
    exceeds,
    reconciled,
    unless_slight,
)
from jaxsl.stage import Arrays, Driver, Options, Source, source_of

# A normal probability takes so many points for each unit of effort, up to this effort.
_POINTS, _MOST_EFFORT = 16384, 16
# Walls count as linearly dependent if a singular value is below this fraction of the largest.
_DEPENDENT = 1e-6
# With dependent walls, a normal probability is trusted only if at most this much of the mass lies
# outside them.
_MOST_BEYOND = 0.1

# The error of log Z is at least this fraction of it, since the energies are in float32.
_ROUNDING = 2e-7
# EP's tolerance is tighter than for sampling, since its own estimate is reported.
_EP_TOLERANCE = 0.005
# With fewer particles, a population cannot tell its own variance.
_LEAST_PARTICLES = 64

# At the effort 1, SMC aims for an error of this fraction of 0.1 + 0.001·|log Z|.
_AIM = 0.7
# The number of particles in a population is this work over N(M + N), within these limits.
_WORK, _SIZES = 3e7, (128, 1024)
# A term whose log is this far below another's does not matter, however badly it is measured.
_NEGLIGIBLE = 15.0
# The two cross-checks of a prior with atoms start under exp(−A‖w‖²/2), with these values of A⟨w²⟩.
# Those of a prior with a density start from Gaussians that are so many times as wide as the prior.
_SQUEEZES, _WIDTHS = (300.0, 30.0), (1.0, 0.7)
# A small problem whose particles stay correlated is run again, with so many moves a step.
_MORE_MOVES = 8
# An annealing path leads one population, with so many moves a step.
AnnealingPath = Callable[[Driver, int], Tally]

# The mass of w = 0 is measured at the effort 1 for so many chains. Its error then stays below the
# chains' own sampling error.
_CHAINS_AN_EFFORT = 256

_OF_VOLUME = "converged: a normal probability, one wall at a time"
_NO_SOLUTIONS = "there are no solutions, as a weighted sum of the constraints proves, so Z is 0"
_NONE_FOUND = "did not converge: a population found no solutions. There may be none"
_HARD_PHASE = (
    "did not converge: by the replica theory, most of the mass lies in a narrow state around the "
    "teacher, which the particles seem to have missed. log Z is then only a lower bound"
)
_UNMIXED = "the moves did not mix"
_DOUBTS = {
    Doubt.SCATTERED: f"{_UNMIXED}: independent populations disagree far beyond their errors",
    Doubt.CORRELATED: f"{_UNMIXED}: the particles keep their ancestors' weights for too long",
    Doubt.REJECTED: f"{_UNMIXED}: few of them were accepted",
    Doubt.UNCHECKED: (
        "the cross-check, SMC from another start, did not finish, so a missed mode cannot be "
        "ruled out"
    ),
    Doubt.DISPUTED: (
        "SMC from other starts disagrees, so the measure has several modes. log Z is the highest "
        "of the counts, and may still fall short"
    ),
    Doubt.THIN: (
        "the measure is nearly as thin as float32 rounding. Centre and standardize the columns"
    ),
}


class Volume(NamedTuple):
    """The log of a normal probability and its error. It leaves out the rows that are all zero."""

    log_z: float
    error: float


def _merged(rows: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the rows that differ only in sign, and return the rows with their two limits."""
    images = np.einsum("mr,r->m", rows, np.random.default_rng(0).standard_normal(rows.shape[1]))
    _, first, group = np.unique(np.abs(images), return_index=True, return_inverse=True)
    ends = np.sort(np.where(images == images[first][group], limits, -limits), axis=0)
    lower, upper = np.full(len(first), -np.inf), np.full(len(first), np.inf)
    np.maximum.at(lower, group, ends[0])
    np.minimum.at(upper, group, ends[1])
    return rows[first], lower, upper


def _most_beyond(rows: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> float:
    """Return the greatest mass of a standard normal that lies beyond any one wall."""
    return float(
        scipy.special.ndtr(np.max(np.maximum(lower, -upper) / np.linalg.norm(rows, axis=1)))
    )


def _volume(
    key: PRNGKeyArray, table: EpProblem, instance: Instance, effort: float
) -> Volume | None:
    """Return log Z of a Gaussian prior between hard walls, as a normal probability.

    It is None if the model is of another kind, or if the probability cannot be trusted.
    """
    factor, scale = jax.device_get(table.model.factor), table.model.prior.gaussian_scale
    if scale is None or not only_walls(factor) or table.model.tilt is not None:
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


@dataclasses.dataclass(frozen=True)
class Evidence:
    """An estimate of log Z for one instance.

    Attributes:
        log_z: log Z of the whole instance, not per weight. It is −∞ if the instance is proved to
            have no solution, and NaN if none was found.
        error: the standard error of `log_z`.
        converged: whether `log_z` and its error can be trusted.
        reason: why they can or cannot, in words.
        estimate: log Z from message passing alone, which can be far off, or NaN if that failed.
        log_evidence: log Z under the normalized prior, with the same error. Use this to compare
            models.
    """

    log_z: float
    error: float
    converged: bool
    reason: str
    estimate: float
    log_evidence: float = math.nan


def population_size(instance: Instance) -> int:
    """Return the default number of particles in a population."""
    m, n = padded_rows(instance.m, instance.n), instance.n
    return int(np.clip(2 ** np.floor(np.log2(_WORK / (n * (m + n)))), *_SIZES))


@dataclasses.dataclass(frozen=True)
class Smc:
    """SMC on one problem, in populations of `size` particles. A method may raise ExtinctError."""

    key: PRNGKeyArray
    source: Source
    effort: float
    size: int

    def aim(self, log_z: float) -> float:
        """Return the standard error that is good enough for this log Z."""
        return _AIM * (0.1 + 0.001 * abs(log_z)) / math.sqrt(self.effort)

    def _count(
        self, path: AnnealingPath, enough: Callable[[Count], bool], first_chain: int = 0
    ) -> Count:
        """Run populations along one path until their estimate is `enough`.

        The particles take the keys of the chains from `first_chain` on.
        """

        def lead(first: int, moves: int, index: int) -> Tally:
            chains = first + index * self.size + np.arange(self.size, dtype=np.uint32)
            return path(
                Driver(chain_keys(self.key, chains), placement=self.source.placement), moves
            )

        found = Route(functools.partial(lead, first_chain, 1), self.size).count(enough, self.effort)
        if found.doubt != Doubt.CORRELATED or population_size(self.source.instance) < _SIZES[1]:
            return found
        again = functools.partial(lead, first_chain + SMC_REPEAT, _MORE_MOVES)
        return Route(again, self.size).count(enough, self.effort)

    def _checked_by(
        self, checks: Callable[[int], AnnealingPath], first: Count, lighter: bool
    ) -> Count:
        """Return the `first` estimate, reconciled with those of paths from other starts.

        A second check is made if the first check disputes it. `lighter` says that the first
        estimate has all modes that matter, and that there are lighter ones in which a check may
        well end.
        """

        def enough(found: Count) -> bool:
            """Allow a check to be rougher than the answer, unless it has found more mass."""
            leads = first.doubt or exceeds(found, first)
            return found.error <= self.aim(found.log_z) * (1 if leads else 3)

        counts, found = [first], first._replace(doubt=first.doubt or Doubt.UNCHECKED)
        for index, first_chain in enumerate(SMC_CROSS_CHECKS):
            try:
                counts.append(self._count(checks(index), enough, first_chain))
            except ExtinctError:  # Its start is too far away for its path to end.
                continue
            found = reconciled(counts)
            if found.doubt != Doubt.DISPUTED:
                break
            if lighter and all(exceeds(first, check) for check in counts[1:]):
                return first
        return unless_slight(found, counts, self.aim(first.log_z))

    def with_density(self, kernel: str, setup: Setup) -> Count:
        """Return log Z for a prior with a density, without the rows that are all zero.

        The path starts from EP's Gaussian. If the measure may have several modes, paths from the
        prior check it.
        """
        path = functools.partial(from_ep.run, kernel, setup.target)
        found = self._count(path, lambda found: found.error <= self.aim(found.log_z))
        if not float(setup.target.coarseness) < COARSE:
            return found._replace(doubt=found.doubt or Doubt.THIN)
        if not is_hard(self.source.model.factor):  # Rounding shifts each stability a little.
            rounding = float(setup.target.coarseness) * math.sqrt(self.source.instance.m) / 2
            found = found._replace(error=math.hypot(found.error, rounding))
        if is_convex(self.source.model, self.source.instance):
            return found

        def from_the_prior(index: int) -> AnnealingPath:
            return functools.partial(from_ep.run, kernel, at_the_prior(setup, _WIDTHS[index]))

        modes = jax.device_get(setup.modes)
        lighter = (
            modes is not None
            and modes.complete
            and (modes.lighter or modes.log_shares[1] > -np.inf)
        )
        return self._checked_by(from_the_prior, found, bool(lighter))

    def of_classes(self, found: Multinomial) -> Count:
        """Return log Z of a softmax, by a path from its variational Gaussian."""
        target = multinomial_target(self.source.model, found)
        path = functools.partial(from_ep.run, "whitened", target)
        return self._count(path, lambda found: found.error <= self.aim(found.log_z))

    def with_atoms(self, kernel: str = "single") -> Count:
        """Return the whole of log Z for atoms or for a network, by a path from the prior."""
        source, model, instance = self.source, self.source.model, self.source.instance
        zero = log_mass_of_zero(model, instance)
        if zero > -math.inf and only_zero(model, instance):
            return Count(zero, 0.0, None, 0)
        constant = log_weight_at_zero(model.factor, instance, source.absent)
        given = source.rounded_model, source.patterns
        target: from_prior.Tempered
        if kernel == "single":
            target = single_target(*given, zero > -math.inf)
        else:
            target = slab_target(source) if kernel == "slab" else block_target(*given)
        path = functools.partial(from_prior.run, target, zero - constant - _NEGLIGIBLE)

        def whole(rest: Count) -> Count:
            """Add the mass of w = 0 and the all-zero rows, which the particles leave out."""
            log_rest = rest.log_z + constant
            log_z = float(np.logaddexp(zero, log_rest))
            matters = log_rest + 5 * rest.error > zero - _NEGLIGIBLE / 2
            # Where w = 0 has most of the mass, the error is the rest's at the top of its range.
            fraction = math.exp(min(log_rest + 2 * rest.error - log_z, 0))
            doubt = rest.doubt if matters else None
            return rest._replace(log_z=log_z, error=fraction * rest.error, doubt=doubt)

        def enough(rest: Count) -> bool:
            return whole(rest).error <= self.aim(whole(rest).log_z)

        try:
            found = self._count(functools.partial(path, 0.0), enough)
        except ExtinctError as extinct:
            if not extinct.most + constant < zero - _NEGLIGIBLE / 3:
                raise
            return Count(zero, math.exp(extinct.most + constant - zero), None, 1)
        small_fits = allows(model.factor, -offsets_of(instance)).all() and zero == -math.inf
        if small_fits and not (model.prior.fixed_square or model.network):
            squeezes = [squeeze / usual_square(model.prior) for squeeze in _SQUEEZES]
            found = self._checked_by(lambda k: functools.partial(path, squeezes[k]), found, False)
        return whole(found)


def with_zero(key: PRNGKeyArray, source: Source, arrays: Arrays) -> Arrays:
    """Give the point w = 0 its fraction of the samples, after moves that have kept off it.

    Each chain is put at 0 with the probability that the measure gives that point, which SMC finds.
    """
    log_mass, chains = log_mass_of_zero(source.model, source.instance), len(arrays["ok"])
    if log_mass == -math.inf:
        return arrays
    count_key, choice_key = jax.random.split(jax.random.fold_in(key, ZERO_MASS))
    effort = max(1.0, chains / _CHAINS_AN_EFFORT)
    try:
        found = Smc(count_key, source, effort, population_size(source.instance)).with_atoms()
        fraction, known = math.exp(log_mass - found.log_z), not found.doubt
        known |= log_mass < found.log_z - 5 * found.error - 10  # A poor one only falls short.
    except ExtinctError:
        fraction, known = 1.0, False
    seed = np.asarray(jax.random.key_data(choice_key))
    chosen = np.random.default_rng(seed).random(chains) < fraction
    errors = source.model.factor.is_error(-offsets_of(source.instance)).sum()
    values = {"weights": 0, "draws": 0, "ok": True, "errors": errors, "converged": True}
    changed = {name: arrays[name].copy() for name in values if name in arrays}
    for name, array in changed.items():
        array[chosen] = values[name]
    return arrays | changed | {"converged": changed["converged"] & known}


def _population_reason(found: Count, size: int, rough: bool) -> str:
    """Return whether SMC converged, in words. `rough` says that its error is above the aim."""
    if found.populations == 0:
        return "converged: w = 0 is the only solution"
    if found.doubt:
        return f"did not converge: {_DOUBTS[found.doubt]}"
    reason = f"converged: {found.populations} populations of {size}"
    return f"{reason}. A higher effort would lower the error" if rough else reason


def _counted(smc: Smc, found: Count, estimate: float) -> Evidence:
    """Return the evidence that SMC has found."""
    reason = _population_reason(found, smc.size, found.error > smc.aim(found.log_z))
    error = math.hypot(found.error, _ROUNDING * found.log_z)
    return Evidence(found.log_z, error, not found.doubt, reason, estimate)


def _has_no_solution(source: Source) -> bool:
    """Return whether the hard constraints are proved to have no solution."""
    return is_hard(source.model.factor) and separable(source.model, source.instance) is False


def _extinct(proved: bool, estimate: float) -> Evidence:
    """Return the evidence where no solution was found, and perhaps `proved` not to exist."""
    if proved:
        return Evidence(-math.inf, 0.0, False, _NO_SOLUTIONS, estimate)
    return Evidence(math.nan, math.nan, False, _NONE_FOUND, estimate)


def _with_atoms(smc: Smc, kernel: str, independent: bool) -> Evidence:
    """Return the evidence for atoms or for a network, with the estimate of AMP or VAMP."""
    model, instance = smc.source.model, smc.source.instance
    method: Literal["amp", "vamp"] = "amp" if independent else "vamp"
    estimate = math.nan
    if model.network is None or (independent and not has_few_units(model)):
        fixed_point = amp(without_targets(model), instance, tilt=model.tilt, method=method)
        estimate = instance.n * float(fixed_point.free_entropy)
    beside_zero = log_mass_of_zero(model, instance) > -math.inf
    if not (estimate > -math.inf or beside_zero) and _has_no_solution(smc.source):
        return _extinct(True, estimate)
    try:
        return _counted(smc, smc.with_atoms(kernel), estimate)
    except ExtinctError:
        return _extinct(not beside_zero and _has_no_solution(smc.source), estimate)


def _with_density(smc: Smc, kernel: str) -> Evidence:
    """Return the evidence under a prior with a density, with the estimate of EP."""
    setup, estimate = set_up(smc.source, _EP_TOLERANCE), math.nan
    settled, constant = bool(setup.approximation.converged), float(setup.problem.constant)
    if settled:
        with float64():
            estimate = float(estimates(setup.problem, setup.approximation).log_z)
    volume = _volume(smc.key, setup.problem, smc.source.instance, smc.effort)
    if volume and volume.error <= smc.aim(volume.log_z):
        return Evidence(volume.log_z + constant, volume.error, True, _OF_VOLUME, estimate)
    if not settled and _has_no_solution(smc.source):
        return _extinct(True, estimate)
    try:
        found = smc.with_density(kernel, setup)
    except ExtinctError:
        return _extinct(_has_no_solution(smc.source), estimate)
    return _counted(smc, found._replace(log_z=found.log_z + constant), estimate)


def _unless_hidden(found: Evidence, model: Model, instance: Instance) -> Evidence:
    """Withdraw the convergence of a count that lacks the state which the theory says dominates.

    Message passing misses that state, so a count that includes it lies far above its `estimate`.
    """
    if not found.converged or instance.n < TINY_N:
        return found
    hidden = hidden_mass(model, instance)
    if not hidden > 0 or found.log_z > found.estimate + hidden / 2:
        return found
    return dataclasses.replace(found, converged=False, reason=_HARD_PHASE)


def evidence(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    effort: float = 1.0,
    *,
    tilt: GivenTilt | None = None,
    geometry: str | None = None,
    batch: int | None = None,
    devices: Devices = None,
    pattern_shards: int | None = None,
) -> Evidence:
    """Estimate log Z = log ∫ prior(w) Π ψ(s) dw and its error, for any prior with exact moves.

    On the sphere, Z is a fraction of the whole sphere. For `Binary`, and for `Discrete` without
    probabilities, it counts solutions. For `Gaussian` and `Margin`, it is the probability of a
    polytope. With a channel, it is the probability of the targets. To compare models whose factors
    are likelihoods, read `log_evidence`.

    Args:
        effort: the error that it aims for is below (0.1 + 0.001·|log Z|)/√effort.
        tilt: (y, t), to put exp(y·w − t‖w‖²/2) under the integral. `log_evidence` then normalizes
            only the prior, and not the tilt.
        geometry: the kind of moves, as for `sample`.
        batch: the number of particles in a population, at least 64. By default it is from 128 to
            1,024.
        devices: the devices to use, as for `sample`.
        pattern_shards: the blocks of rows to cut the patterns into, as for `sample`.
    """
    model = checked_problem(model, instance, tilt, classes=True)
    refuse_tracing(
        (key, model, instance),
        "jaxsl.evidence adapts its steps to its samples, so it cannot run under jit, vmap or "
        "grad. The free entropy of jaxsl.amp can.",
    )
    options = Options(effort, geometry=geometry)
    placement = place(instance, devices, pattern_shards)
    if geometry is None and has_closed_form(model, instance):
        log_z = Posterior.of(model, Regression.of(instance)).peak.log_z
        error = _ROUNDING * (1 + abs(log_z))
        return Evidence(log_z, error, True, "converged: it has a closed form", log_z, log_z)
    size = population_size(instance) if batch is None else count("batch", batch, _LEAST_PARTICLES)
    with working_on(placement.home), device_memory():
        source = source_of(model, instance, placement)
        plan = evidence_plan(source, size, options)
        smc, (kernel,) = Smc(as_key(key), source, options.effort, plan.batch), plan.stages
        if kernel == "softmax":
            approximation = multinomial_posterior(model, instance).peak
            found = _counted(smc, smc.of_classes(approximation), approximation.log_z)
        elif log_weight_at_zero(model.factor, instance, source.absent) == -math.inf:
            found = _extinct(True, math.nan)
        elif kernel in (*FOR_ATOMS, "blocks"):
            found = _with_atoms(smc, kernel, plan.independent)
        else:
            found = _with_density(smc, kernel)
    found = _unless_hidden(found, model, instance) if plan.independent else found
    log_evidence = found.log_z - log_prior_mass(model.prior, instance.n)
    return dataclasses.replace(found, log_evidence=log_evidence)
