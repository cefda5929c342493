"""The weights of a population of particles, its resampling, and the variance of its log Z.

This is sequential Monte Carlo (Del Moral, Doucet and Jasra, J. R. Stat. Soc. B 68, 411). The
variance follows each particle's descendants over some steps, so it sees weights that stay
correlated because the moves mix slowly.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.numerics.bisection import bisect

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
