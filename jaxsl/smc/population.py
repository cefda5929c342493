"""The bookkeeping of sequential Monte Carlo: resampling, log Z, and its error.

A population of particles follows an annealing path from a measure whose normalization is known (Del
Moral, Doucet and Jasra, J. R. Stat. Soc. B 68, 411). At each step t the particles get importance
weights Wₜ and are resampled, and

    log Z = Σₜ log mean(Wₜ).

The variance of log Z is estimated by following each particle's descendants over several steps. So
it notices weights that stay correlated because the moves mix slowly.

A `Route` averages independent populations on one path. Populations that share a start miss the same
modes, and then agree with each other. So each path is judged by itself, and `reconciled` then
compares paths that start from different measures.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.numerics.roots import bisect
from jaxsl.patterns.linear_map import Patterns

State = TypeVar("State")

# Each step is chosen so that its weights have this variance, relative to their squared mean.
STEP_VARIANCE = 0.4
# The estimate of the variance follows a particle's descendants over this many steps.
_LAG = 12
# A path may have this many steps, and one more for each pattern and each weight.
_SPARE_STEPS = 200

# At effort 1, a path runs at most so many populations, or the second number if they are in doubt.
_MOST_RUNS, _MOST_STUCK_RUNS = 32, 4
# Moves count as stuck if they leave this many times the variance that perfect ones would.
_SLOW = 8.0
# Two paths disagree if their estimates differ by more than this many standard errors.
_DISAGREE = 3.0
# An estimate of Z is unbiased. So by Markov's inequality it is this many nats too high at most once
# in 150 times, however badly its moves have mixed.
_MARKOV = 5.0
# An estimate that has been cross-checked keeps at least this fraction of the check's error.
_HIDDEN = 0.3
# A check that falls short by more than this many nats disputes an estimate, however rough its aim.
_SLIGHT = 2.0


class ExtinctError(Exception):
    """No particle has any weight left, or the path has too many steps.

    Attributes:
        most: an approximate upper bound on log Z.
    """

    def __init__(self, most: float = np.inf) -> None:
        self.most = most


class Tally(NamedTuple):
    """The estimate from one population.

    Attributes:
        variance: the estimated variance of log Z.
        ideal: the variance that moves with perfect mixing would have left.
        acceptance: the acceptance rate of the moves, over the rate that they were tuned to.
    """

    log_z: float
    variance: float
    ideal: float
    acceptance: float = 1.0


class Population(eqx.Module):
    """The weights and the genealogy of a population. The caller keeps the particles themselves.

    Attributes:
        increments: what each step has added to log Z.
        extinct: whether all weights have vanished, or the path has run out of steps.
        ancestors: each particle's ancestors, from 0 up to `_LAG` − 1 steps ago.
        credits: for each particle of those generations, the sum of its descendants' normalized
            weights in excess of 1/size.
        lagged: the variance of log Z from the steps that are older than that.
        ideal: the variance of log Z that moves with perfect mixing would leave.
    """

    increments: Float[Array, " most"]
    steps: Int[Array, ""]
    extinct: Bool[Array, ""]
    ancestors: Int[Array, "lag size"]
    credits: Float[Array, "lag size"]
    lagged: Float[Array, ""]
    ideal: Float[Array, ""]

    def reweighed(self, keys: PRNGKeyArray, log_weights: Array) -> tuple["Population", Array]:
        """Add a step with these weights to log Z, and resample systematically.

        Return the new population, and the index of each new particle's parent. A NaN counts as a
        weight of 0.
        """
        size = len(log_weights)
        log_weights = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
        peak = log_weights.max()
        weights = jnp.exp(log_weights - peak)
        totals, places = jnp.cumsum(weights), jnp.arange(size, dtype=jnp.int32)
        offset = jax.random.uniform(jax.random.fold_in(keys[0], ~jnp.uint32(self.steps)), (), "f4")
        levels = totals[-1] * (places.astype(jnp.float32) + offset) / size
        # Rounding could carry a level past the last particle that has any weight.
        last = jnp.max(jnp.where(weights > 0, places, 0))
        parents = jnp.minimum(jnp.searchsorted(totals, levels, side="right"), last)

        excess = weights / totals[-1] - 1 / size
        ancestors = jnp.vstack([places, self.ancestors[:-1]])
        credits = jnp.vstack([jnp.zeros_like(excess), self.credits[:-1]])
        credits = jax.vmap(lambda credit, who: credit.at[who].add(excess))(credits, ancestors)
        population = Population(
            self.increments.at[self.steps].set(peak + jnp.log(totals[-1] / size)),
            self.steps + 1,
            self.extinct | ~jnp.isfinite(peak) | (self.steps >= len(self.increments)),
            ancestors[:, parents],
            credits,
            self.lagged + jnp.sum(credits[-1] ** 2 - credits[-2] ** 2),
            self.ideal + jnp.sum(excess**2),
        )
        return population, parents

    def tally(self) -> Tally:
        """Return the estimate so far, on the host. Raise ExtinctError if the population died."""
        if self.extinct:
            raise ExtinctError
        variance = float(self.lagged) + float(np.sum(np.asarray(self.credits)[-2] ** 2))
        log_z = float(np.sum(np.asarray(self.increments), dtype=float))
        return Tally(log_z, max(variance, float(self.ideal)), float(self.ideal))


def lingered(move: Callable[[Array, State], State], state: State, moves: int) -> State:
    """Make all but the last of a step's moves. If there is only one, no loop is compiled."""
    return state if moves == 1 else jax.lax.fori_loop(jnp.uint32(1), jnp.uint32(moves), move, state)


def new_population(size: int, patterns: Patterns) -> Population:
    """Return a population of this size that has made no step."""
    increments, zero = jnp.zeros(_SPARE_STEPS + sum(patterns.shape), jnp.float32), jnp.float32(0)
    ancestors = jnp.tile(jnp.arange(size, dtype=jnp.int32), (_LAG, 1))
    credits = jnp.zeros(ancestors.shape, jnp.float32)
    return Population(increments, jnp.int32(0), jnp.bool_(False), ancestors, credits, zero, zero)


def longest_step(costs: Float[Array, " size"], most: Array) -> Float[Array, ""]:
    """Return the step, up to `most`, whose weights exp(−step·costs) have the `STEP_VARIANCE`.

    The particles have to move between this choice and their weighing, or log Z would be biased.
    """
    finite = jnp.isfinite(costs)
    costs -= jnp.min(costs, where=finite, initial=jnp.inf)

    def short(log_step: Array) -> Array:
        weights = jnp.exp(-jnp.exp(log_step) * costs)
        return ~(weights.var(where=finite) > STEP_VARIANCE * weights.mean(where=finite) ** 2)

    top = jnp.log(most)
    return jnp.where(short(top), most, jnp.exp(bisect(short, top - 25, top, 16)))


class Doubt(enum.Enum):
    """A diagnostic that speaks against an estimate of log Z.

    Attributes:
        SCATTERED: the populations differ by far more than their estimated variances allow.
        CORRELATED: the variance is large, since the particles stay correlated.
        REJECTED: the moves were accepted far less often than they were tuned to be.
        THIN: the measure is too thin for float32.
        UNCHECKED: no path from another start finished, so a missed mode cannot be ruled out.
        DISPUTED: paths from different starts disagree.
    """

    SCATTERED, CORRELATED, REJECTED, THIN, UNCHECKED, DISPUTED = range(6)


class Count(NamedTuple):
    """An estimate of log Z, with its standard error, any doubt, and its number of populations."""

    log_z: float
    error: float
    doubt: Doubt | None
    populations: int


def _combined(runs: list[Tally], size: int) -> Count:
    """Return the estimate from independent populations of this size, on one path.

    The error comes from their own variances, unless a χ² test shows that they scatter more.
    """
    logs, count = np.array([run.log_z for run in runs]), len(runs)
    variance, ideal = np.mean([(run.variance, run.ideal) for run in runs], axis=0)
    variance += size**-2  # This allows for a fraction of the measure that no particle met.
    scatter, doubt = logs.var(ddof=1), None
    p_value = scipy.special.chdtrc(count - 1, (count - 1) * scatter / variance)
    if p_value < 1e-4 and scatter > 4 * variance:
        doubt = Doubt.SCATTERED
    elif variance > max(_SLOW * ideal, 0.01) or variance > 5:
        doubt = Doubt.CORRELATED
    elif np.mean([run.acceptance for run in runs]) < 0.35:
        doubt = Doubt.REJECTED
    error = math.sqrt((max(variance, scatter) if p_value < 0.02 else variance) / count)
    # The mean of Z is unbiased, so its log falls short by half its variance.
    log_z = scipy.special.logsumexp(logs) - math.log(count) + min(error**2 / 2, error)
    return Count(float(log_z), error, doubt, count)


@dataclasses.dataclass(frozen=True)
class Route:
    """An annealing path, with the size of its populations.

    Attributes:
        lead: runs the population with the given index along the path.
    """

    lead: Callable[[int], Tally]
    size: int

    def count(self, enough: Callable[[Count], bool], effort: float) -> Count:
        """Run populations until their estimate is good `enough`, or the effort runs out.

        At least two are run. This may raise ExtinctError.
        """
        runs: list[Tally] = []
        while True:
            runs.append(self.lead(len(runs)))
            if len(runs) > 1:
                found = _combined(runs, self.size)
                most = (_MOST_STUCK_RUNS if found.doubt else _MOST_RUNS) * effort
                if enough(found) or len(runs) >= most:
                    return found


def exceeds(first: Count, second: Count) -> bool:
    """Return whether the first estimate has found mass that the second lacks.

    A large error of the first does not excuse a wide gap, since an estimate can be far too low but
    not far too high.
    """
    gap = first.log_z - second.log_z
    unbiased_gap = gap - min(first.error**2 / 2, first.error)
    beyond_errors = gap > _DISAGREE * math.hypot(first.error, second.error)
    return beyond_errors or unbiased_gap > _MARKOV + _DISAGREE * second.error


def _pooled(first: Count, second: Count) -> Count:
    """Return the precision-weighted mean of two estimates that agree, leaving out one in doubt."""
    if first.doubt or second.doubt:
        return first if second.doubt else second
    fraction = first.error**2 / (first.error**2 + second.error**2)
    # A mode that is too light for the second path to show could still hide from the first.
    error = max(second.error * max(fraction**0.5, _HIDDEN), abs(second.log_z - first.log_z) / 2)
    log_z = first.log_z + fraction * (second.log_z - first.log_z)
    return Count(log_z, error, None, first.populations + second.populations)


def reconciled(counts: Sequence[Count]) -> Count:
    """Return one estimate from those of paths with different starts.

    A path that misses a mode falls short, so the highest estimate is the best. It is disputed
    unless another agrees with it. Its error then grows, since a lower estimate may have found other
    modes, whose mass would add to its own.
    """
    leading = [x for x in counts if not any(exceeds(other, x) for other in counts)]
    found = functools.reduce(_pooled, leading)
    if len(leading) > 1:
        return found
    rest = max(x.log_z for x in counts if x is not found)
    error = math.hypot(found.error, math.log1p(math.exp(min(rest - found.log_z, 0))) / 2)
    return found._replace(error=error, doubt=Doubt.DISPUTED)


def unless_slight(found: Count, counts: Sequence[Count], aim: float) -> Count:
    """Withdraw a dispute in which the best check falls short of the first count by under `aim`.

    A check that lags as it passes from one mode to another ends a little low. It has confirmed
    the first count to the precision that was asked for, so the gap only adds to the error.
    """
    first, *checks = counts
    if found.doubt != Doubt.DISPUTED or first.doubt:
        return found
    gap = first.log_z - max(check.log_z for check in checks)
    if not 0 < gap < min(aim, _SLIGHT):
        return found
    return found._replace(error=math.hypot(found.error, gap / 2), doubt=None)
