"""One log Z from many populations, on routes that start from different measures.

Populations that share a start miss the same modes, and then agree. So each route is judged by
itself, and the routes are then set against each other.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jaxsl.sampling.smc.population import Tally

_MOST_RUNS, _MOST_STUCK_RUNS = 32, 4
# Moves count as stuck if they leave this many times the variance that perfect ones would.
_SLOW = 8.0
# Two routes disagree beyond this many errors.
_DISAGREE = 3.0
# An estimate of Z has no bias, so by Markov's inequality it is this many nats too high only once in
# 150 times, however badly its moves have mixed.
_MARKOV = 5.0
# A count that has been cross-checked keeps at least this share of the check's error.
_HIDDEN = 0.3


class Doubt(enum.Enum):
    """A sign that the moves did not mix or could not, or that a mode may have been missed."""

    SCATTERED, CORRELATED, REJECTED, THIN, UNCHECKED, DISPUTED = range(6)


class Count(NamedTuple):
    """log Z, its error, any reason to doubt it, and the number of populations behind it."""

    log_z: float
    error: float
    doubt: Doubt | None
    populations: int


def _combined(runs: list[Tally], size: int) -> Count:
    logs, count = np.array([run.log_z for run in runs]), len(runs)
    variance, ideal = np.mean([(run.variance, run.ideal) for run in runs], axis=0)
    variance += size**-2  # a share of the measure that no particle met
    scatter, doubt = logs.var(ddof=1), None
    chance = scipy.special.chdtrc(count - 1, (count - 1) * scatter / variance)
    if chance < 1e-4 and scatter > 4 * variance:
        doubt = Doubt.SCATTERED
    elif variance > max(_SLOW * ideal, 0.01) or variance > 5:
        doubt = Doubt.CORRELATED
    elif np.mean([run.acceptance for run in runs]) < 0.35:
        doubt = Doubt.REJECTED
    error = math.sqrt((max(variance, scatter) if chance < 0.02 else variance) / count)
    # The mean of Z has no bias, so its log falls short by half its variance.
    log_z = scipy.special.logsumexp(logs) - math.log(count) + min(error**2 / 2, error)
    return Count(float(log_z), error, doubt, count)


@dataclasses.dataclass(frozen=True)
class Route:
    """Populations of one size on one path. `lead` takes the one of this number along it."""

    lead: Callable[[int], Tally]
    size: int

    def count(self, enough: Callable[[Count], bool], effort: float) -> Count:
        """Run two or more populations, until their count is `enough`. It may raise ExtinctError."""
        runs: list[Tally] = []
        while True:
            runs.append(self.lead(len(runs)))
            if len(runs) > 1:
                found = _combined(runs, self.size)
                most = (_MOST_STUCK_RUNS if found.doubt else _MOST_RUNS) * effort
                if enough(found) or len(runs) >= most:
                    return found


def exceeds(first: Count, second: Count) -> bool:
    """Return whether the first count has found mass that the second lacks.

    A wide error of the first does not excuse a wide gap, since a count can only fall far short.
    """
    gap = first.log_z - second.log_z
    unbiased_gap = gap - min(first.error**2 / 2, first.error)
    beyond_errors = gap > _DISAGREE * math.hypot(first.error, second.error)
    return beyond_errors or unbiased_gap > _MARKOV + _DISAGREE * second.error


def _pooled(first: Count, second: Count) -> Count:
    """Return the mean of two counts that agree. One that is in doubt is left out."""
    if first.doubt or second.doubt:
        return first if second.doubt else second
    share = first.error**2 / (first.error**2 + second.error**2)
    # A mode that is too light for the second route to show could still hide from the first.
    error = max(second.error * max(share**0.5, _HIDDEN), abs(second.log_z - first.log_z) / 2)
    log_z = first.log_z + share * (second.log_z - first.log_z)
    return Count(log_z, error, None, first.populations + second.populations)


def reconciled(counts: Sequence[Count]) -> Count:
    """Return one count from those of routes with different starts.

    A route that misses a mode falls short, so the highest count is the best. It is disputed unless
    another agrees with it. One that falls short may have found other modes, whose mass would add.
    """
    leading = [x for x in counts if not any(exceeds(other, x) for other in counts)]
    found = functools.reduce(_pooled, leading)
    if len(leading) > 1:
        return found
    rest = max(x.log_z for x in counts if x is not found)
    error = math.hypot(found.error, math.log1p(math.exp(min(rest - found.log_z, 0))) / 2)
    return found._replace(error=error, doubt=Doubt.DISPUTED)
