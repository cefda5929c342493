"""`evidence`: log Z of one instance, with its error."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import PRNGKeyArray

from jaxsl.io.memory import device_memory, require_memory
from jaxsl.models.checks import check_factor
from jaxsl.models.factor import is_hard
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.numerics.compiling import is_traced
from jaxsl.numerics.padding import padded_rows
from jaxsl.runs.report.separation import separable
from jaxsl.sampling.advice import geometries
from jaxsl.sampling.counting import by_walls, from_ep, from_prior
from jaxsl.sampling.counting.population import ExtinctError, Population
from jaxsl.sampling.keys import as_key
from jaxsl.sampling.mcmc.single.move import make_terrain
from jaxsl.sampling.mcmc.whitened.sampler import COARSE, WhitenedHmc
from jaxsl.sampling.mcmc.whitened.warm_up import Setup, set_up
from jaxsl.sampling.message_passing.ep_estimates import empty_rows, estimates
from jaxsl.sampling.message_passing.independence import spectrum
from jaxsl.sampling.message_passing.marginals import amp
from jaxsl.sampling.options import Options, check_problem
from jaxsl.sampling.sampler import Source
from jaxsl.sampling.units import source_of

# Populations are run until the error is within this share of 0.1 + 0.001·|log Z|, at effort 1.
_AIM, _MOST_RUNS = 0.7, 32
# A population has this work over N(M + N) members, within these limits.
_WORK, _SIZES = 3e7, (128, 1024)
# Moves count as stuck if they leave this many times the variance that perfect ones would.
_SLOW = 8.0
NO_SOLUTIONS = "there are no solutions, as a weighted sum of the constraints proves, so Z is 0"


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
    """

    log_z: float
    error: float
    converged: bool
    reason: str
    estimate: float


def _combined(runs: list[Population]) -> tuple[float, float, str | None]:
    """log Z, its error, and any sign that the moves did not mix."""
    logs, count = np.array([run.log_z for run in runs]), len(runs)
    variance, ideal = (np.mean([run.variance(*lag) for run in runs]) for lag in ((), (1,)))
    scatter, doubt = logs.var(ddof=1), None
    chance = scipy.special.chdtrc(count - 1, (count - 1) * scatter / (variance + 1e-12))
    accepted = np.mean([x for run in runs for x in run.acceptances] or [1.0])
    if chance < 1e-4 and scatter > 4 * variance:
        doubt = "independent populations disagree far beyond their errors"
    elif variance > max(_SLOW * ideal, 0.01) or variance > 5:
        doubt = "the members keep their ancestors' weights for too long"
    elif accepted < 0.3:
        doubt = f"only {accepted:.0%} of them were accepted"
    error = math.sqrt((max(variance, scatter) if chance < 0.02 else variance) / count)
    # The mean of Z has no bias, so its log falls short by half its variance.
    return scipy.special.logsumexp(logs) - math.log(count) + min(error**2 / 2, error), error, doubt


def _aim(log_z: float, effort: float) -> float:
    return _AIM * (0.1 + 0.001 * abs(log_z)) / math.sqrt(effort)


def _path(
    source: Source, setup: Setup | None
) -> tuple[Callable[..., None], float, bool, str | None]:
    """What runs a population; the estimate; whether it hints at no solutions; and any doubt."""
    model, instance = source.model, source.instance
    if setup is None:
        method: Any = "amp" if spectrum(source.patterns).independent else "vamp"
        estimate = instance.n * float(amp(model, instance, method=method).free_entropy)
        run = functools.partial(from_prior.run, make_terrain(source.rounded_model, source.patterns))
        return run, estimate, not estimate > -math.inf, None
    found, estimate = setup.approximation, math.nan
    if found.converged:
        estimate = estimates(model, setup.table, found).log_z
        estimate += empty_rows(model, instance, source.absent)
    thin = "the measure is nearly as thin as float32 rounding. Centre and standardize the columns"
    doubt = None if float(setup.chart.coarseness) < COARSE else thin
    return functools.partial(from_ep.run, source, setup), estimate, not found.converged, doubt


def evidence(key: PRNGKeyArray, model: Model, instance: Instance, effort: float = 1.0) -> Evidence:
    """log Z = log ∫ prior(w) Π ψ(s), with a standard error, for any prior that has exact moves.

    On the sphere, Z is a share of the whole sphere. For `Binary`, and `Discrete` without
    probabilities, it counts solutions. For `Gaussian` and `Margin`, it is the probability of a
    polytope. With a likelihood for its factor, it is the evidence that compares models.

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
    key, effort, (m, n) = as_key(key), Options(effort).effort, (instance.m, instance.n)
    if not geometries(model, instance):
        WhitenedHmc.check(model, instance)  # which says why there are no exact moves
    size = int(np.clip(2 ** np.floor(np.log2(_WORK / (n * (m + n)))), *_SIZES))
    rows = padded_rows(m, n)
    require_memory(WhitenedHmc(0, 0).memory(rows, n, 0) + 60 * size * (rows + n), "This evidence")
    with device_memory():
        source = source_of(model, instance)
        if (constant := empty_rows(model, instance, source.absent)) == -math.inf:
            return Evidence(-math.inf, 0.0, False, NO_SOLUTIONS, math.nan)
        atoms = "single" in geometries(model, instance)
        setup = None if atoms else set_up(source, tolerance=0.005)
        run, estimate, suspect, doubt = _path(source, setup)
        seed = np.asarray(jax.random.key_data(key))
        volume = setup and by_walls.measure(model, setup, seed, effort)
        if volume and volume.error <= _aim(volume.log_z, effort):
            reason = f"converged: {volume.draws} draws, one wall at a time"
            return Evidence(volume.log_z + constant, volume.error, True, reason, estimate)
        if suspect and is_hard(model.factor) and separable(model, instance) is False:
            return Evidence(-math.inf, 0.0, False, NO_SOLUTIONS, estimate)
        runs = []
        for index in itertools.count():
            own = jax.random.fold_in(key, index)
            runs.append(Population(size, np.asarray(jax.random.key_data(own)), 200 + m + n))
            try:
                run(own, runs[-1])
            except ExtinctError:
                if is_hard(model.factor) and separable(model, instance) is False:
                    return Evidence(-math.inf, 0.0, False, NO_SOLUTIONS, estimate)
                reason = "did not converge: a population found no solutions. There may be none"
                return Evidence(math.nan, math.nan, False, reason, estimate)
            if len(runs) > 1:
                log_z, error, stuck = _combined(runs)
                aim = _aim(log_z, effort)
                if error <= aim or len(runs) >= (4 if stuck else _MOST_RUNS) * effort:
                    break
    if stuck:
        doubt = f"the moves did not mix: {stuck}"
    reason = f"converged: {len(runs)} populations of {size}"
    reason += "" if error <= aim else ". A higher effort would lower the error"
    reason = f"did not converge: {doubt}" if doubt else reason
    return Evidence(float(log_z + constant), error, not doubt, reason, estimate)
