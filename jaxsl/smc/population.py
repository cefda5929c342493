"""The weights of a population of particles, its resampling, and the variance of its log Z.

This is sequential Monte Carlo (Del Moral, Doucet and Jasra, J. R. Stat. Soc. B 68, 411). The
variance follows each particle's descendants over some steps, so it sees weights that stay
correlated because the moves mix slowly.

One log Z from many populations, on routes that start from different measures.

Populations that share a start miss the same modes, and then agree. So each route is judged by
itself, and the routes are then set against each other.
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

# A step is as long as leaves its weights this variance, over their mean squared.
STEP_VARIANCE = 0.4
_LAG = 12
# A path may have this many steps, and one more for each pattern and each weight.
_SPARE_STEPS = 200

State = TypeVar("State")


class ExtinctError(Exception):
    """No particle has any weight, or the path would not end. log Z is at `most` about this."""

    def __init__(self, most: float = np.inf) -> None:
        self.most = most


class Tally(NamedTuple):
    """What one population found.

    Attributes:
        ideal: the variance of log Z that perfect moves would have left.
        acceptance: that of its moves, over what they were tuned to.
    """

    log_z: float
    variance: float
    ideal: float
    acceptance: float = 1.0


class Population(eqx.Module):
    """The particles themselves are the caller's.

    Attributes:
        increments: what each step has added to log Z.
        ancestors: of each particle, from 0 up to `_LAG` − 1 steps ago.
        credits: the excess weight that the descendants of each of those have had since.
        lagged: the variance of log Z from the steps that are older than that.
    """

    increments: Float[Array, " most"]
    steps: Int[Array, ""]
    extinct: Bool[Array, ""]
    ancestors: Int[Array, "lag size"]
    credits: Float[Array, "lag size"]
    lagged: Float[Array, ""]
    ideal: Float[Array, ""]

    def reweighed(self, keys: PRNGKeyArray, log_weights: Array) -> tuple["Population", Array]:
        """With these weights taken into log Z, and the parent of each new particle."""
        size, log_weights = (
            len(log_weights),
            jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights),
        )
        weights, peak = jnp.exp(log_weights - log_weights.max()), log_weights.max()
        totals, places = jnp.cumsum(weights), jnp.arange(size, dtype=jnp.int32)
        offset = jax.random.uniform(jax.random.fold_in(keys[0], ~jnp.uint32(self.steps)), (), "f4")
        levels = totals[-1] * (places.astype(jnp.float32) + offset) / size
        last = jnp.max(jnp.where(weights > 0, places, 0))  # which rounding could carry a level past
        parents = jnp.minimum(jnp.searchsorted(totals, levels, side="right"), last)

        excess, ancestors = (
            weights / totals[-1] - 1 / size,
            jnp.vstack([places, self.ancestors[:-1]]),
        )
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
        """On the host, once the path has ended. It may raise ExtinctError."""
        if self.extinct:
            raise ExtinctError
        variance = float(self.lagged) + float(np.sum(np.asarray(self.credits)[-2] ** 2))
        log_z = float(np.sum(np.asarray(self.increments), dtype=float))
        return Tally(log_z, max(variance, float(self.ideal)), float(self.ideal))


def lingered(move: Callable[[Array, State], State], state: State, moves: int) -> State:
    """After all but the last of a step's moves. One alone compiles no loop."""
    return state if moves == 1 else jax.lax.fori_loop(jnp.uint32(1), jnp.uint32(moves), move, state)


def new_population(size: int, patterns: Patterns) -> Population:
    """One that has made no step."""
    increments, zero = jnp.zeros(_SPARE_STEPS + sum(patterns.shape), jnp.float32), jnp.float32(0)
    ancestors = jnp.tile(jnp.arange(size, dtype=jnp.int32), (_LAG, 1))
    credits = jnp.zeros(ancestors.shape, jnp.float32)
    return Population(increments, jnp.int32(0), jnp.bool_(False), ancestors, credits, zero, zero)


def longest_step(costs: Float[Array, " size"], most: Array) -> Float[Array, ""]:
    """The step, up to `most`, at which the weights exp(−step·costs) have the `STEP_VARIANCE`.

    The particles have to move before they are weighed, or log Z would be biased by this choice.
    """
    finite = jnp.isfinite(costs)
    costs -= jnp.min(costs, where=finite, initial=jnp.inf)

    def short(log_step: Array) -> Array:
        weights = jnp.exp(-jnp.exp(log_step) * costs)
        return ~(weights.var(where=finite) > STEP_VARIANCE * weights.mean(where=finite) ** 2)

    top = jnp.log(most)
    return jnp.where(short(top), most, jnp.exp(bisect(short, top - 25, top, 16)))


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
