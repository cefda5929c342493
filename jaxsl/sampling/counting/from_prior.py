"""The path from a prior with atoms to its model, by moves of single weights.

First the factors are faded in, with walls of height 1. Then the walls are raised.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.numerics.compiling import compiled
from jaxsl.sampling.counting.population import Population, longest_step
from jaxsl.sampling.mcmc.single.move import HARD, Terrain, energy, is_valid, sweep
from jaxsl.sampling.patterns import product


class Members(NamedTuple):
    """A population. The energy of each is base + height·broken."""

    weights: Float[Array, "members n"]
    base: Float[Array, " members"]
    broken: Float[Array, " members"]
    valid: Bool[Array, " members"]


def _members(terrain: Terrain, weights: Array) -> Members:
    def one(w: Array) -> tuple[Array, ...]:
        sums = product(w, terrain.columns)
        base, raised = (energy(terrain, jnp.float32(height), sums) for height in (0, 1024))
        return base, (raised - base) / 1024, is_valid(terrain, w)

    return Members(weights, *jax.vmap(one)(weights))


@compiled
def _drawn(terrain: Terrain, key: PRNGKeyArray, size: int) -> tuple[Members, Array]:
    proposals, n, zero = terrain.proposals, len(terrain.columns), jnp.zeros(1, jnp.float32)
    weights = jax.vmap(lambda key: proposals.fresh(key, n))(jax.random.split(key, size))
    mass = n * proposals.prior.log_partition(zero, zero)[0]
    return _members(terrain, weights), jax.vmap(proposals.log_ratio)(weights).sum(axis=1) + mass


def _move(terrain: Terrain, key: PRNGKeyArray, weights: Any, power: Any, height: Any) -> Members:
    def one(keys: PRNGKeyArray, w: Array) -> Array:
        def again(w: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            return sweep(terrain, height, key, w, False, power), None

        return jax.lax.scan(again, w, keys)[0]

    return _members(terrain, jax.vmap(one)(jax.random.split(key, (len(weights), 3)), weights))


_moved = compiled(_move, hot=True)


def run(terrain: Terrain, key: PRNGKeyArray, population: Population) -> None:
    """Lead a population along the path."""
    members, log_weights = jax.device_get(_drawn(terrain, key, population.size))
    power, height = 0.0, 1.0

    def costs() -> np.ndarray:
        return members.broken.astype(float) + (members.base if power < 1 else 0)

    while True:
        parents = population.reweigh(log_weights)
        members = Members(*(x[parents] for x in members))
        last = power == 1 and (members.valid.mean() > 0.6 or height >= HARD)
        step = longest_step(costs(), 1 - power if power < 1 else height)
        own, numbers = jax.random.fold_in(key, population.steps), np.array([power, height], "f4")
        members = jax.device_get(_moved(terrain, own, members.weights, *numbers))
        if last:
            break
        log_weights = -step * costs()
        if power < 1:
            power = 1.0 if step == 1 - power else power + step
        else:
            height += step
    population.reweigh(np.where(members.valid, 0, -np.inf))
