"""One log Z from many populations, on routes that start from different measures.

Populations that share a start miss the same modes, and then agree. So each route is judged by
itself, and the routes are then set against each other.
"""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from jaxsl.sampling.smc.population import Tally

_MOST_RUNS, _MOST_STUCK_RUNS = 32, 4
# Moves count as stuck if they leave this many times the variance that perfect ones would.
_SLOW = 8.0
# Two routes disagree beyond this many errors.
_DISAGREE = 3.0


class Doubt(enum.Enum):
    """A sign that the moves did not mix, or could not."""

    SCATTERED, CORRELATED, REJECTED, THIN = range(4)


class Count(NamedTuple):
    """log Z, its error, any sign that the moves did not mix, and the populations behind it.

    It is `unchecked` if a second route was wanted, and did not reach its end.
    """

    log_z: float
    error: float
    doubt: Doubt | None
    populations: int
    unchecked: bool = False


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


def disagree(first: Count, second: Count) -> bool:
    """Whether they differ beyond their errors."""
    return abs(first.log_z - second.log_z) > _DISAGREE * math.hypot(first.error, second.error)


def reconciled(first: Count, second: Count) -> Count:
    """From two routes. One that misses a mode falls short, so of two that disagree the higher is
    the better. The lower may have found only other modes, whose mass would add to it."""
    both = first.populations + second.populations
    if disagree(first, second):
        low, high = sorted((first, second), key=lambda count: count.log_z)
        other = math.log1p(math.exp(low.log_z - high.log_z))
        return Count(high.log_z, math.hypot(high.error, other / 2), high.doubt, both)
    if first.doubt or second.doubt:
        return first if second.doubt else second
    share = first.error**2 / (first.error**2 + second.error**2)
    # A mode that is too light for the second route to show could still hide from the first.
    error = max(second.error * share**0.5, abs(second.log_z - first.log_z) / 2)
    return Count(first.log_z + share * (second.log_z - first.log_z), error, None, both)
