"""One log Z from many populations, on routes that start from different measures.

Populations that share a start miss the same modes, and then agree. So each route is judged by
itself, and the routes are then set against each other.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jaxtyping import PRNGKeyArray

from jaxsl.sampling.smc.population import Population

_MOST_RUNS, _MOST_STUCK_RUNS = 32, 4
# Moves count as stuck if they leave this many times the variance that perfect ones would.
_SLOW = 8.0
# Two routes disagree beyond this many errors.
_DISAGREE = 3.0


class Count(NamedTuple):
    """log Z, its error, any sign that the moves did not mix, and the populations behind it.

    It is `unchecked` if a second route was wanted, and did not reach its end.
    """

    log_z: float
    error: float
    doubt: str | None
    populations: int
    unchecked: bool = False


def _combined(runs: list[Population]) -> Count:
    logs, count = np.array([run.log_z for run in runs]), len(runs)
    variance, ideal = (np.mean([run.variance(*lag) for run in runs]) for lag in ((), (1,)))
    variance += runs[0].size ** -2  # a share of the measure that no member met
    scatter, doubt = logs.var(ddof=1), None
    chance = scipy.special.chdtrc(count - 1, (count - 1) * scatter / variance)
    accepted = np.mean([x for run in runs for x in run.acceptances] or [1.0])
    if chance < 1e-4 and scatter > 4 * variance:
        doubt = "independent populations disagree far beyond their errors"
    elif variance > max(_SLOW * ideal, 0.01) or variance > 5:
        doubt = "the members keep their ancestors' weights for too long"
    elif accepted < 0.3:
        doubt = f"only {accepted:.0%} of them were accepted"
    error = math.sqrt((max(variance, scatter) if chance < 0.02 else variance) / count)
    # The mean of Z has no bias, so its log falls short by half its variance.
    log_z = scipy.special.logsumexp(logs) - math.log(count) + min(error**2 / 2, error)
    return Count(float(log_z), error, doubt and f"the moves did not mix: {doubt}", count)


@dataclasses.dataclass(frozen=True)
class Route:
    """The populations that `lead` takes along one path, each with a key of its own."""

    lead: Callable[[PRNGKeyArray, Population], None]
    key: PRNGKeyArray
    size: int
    most_steps: int

    def count(self, enough: Callable[[Count], bool], effort: float) -> Count:
        """Run two or more populations, until their count is `enough`. It may raise ExtinctError."""
        runs: list[Population] = []
        while True:
            own = jax.random.fold_in(self.key, len(runs))
            runs.append(
                Population(self.size, np.asarray(jax.random.key_data(own)), self.most_steps)
            )
            self.lead(own, runs[-1])
            if len(runs) > 1:
                found = _combined(runs)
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
