"""The path from a prior with atoms to its model, by moves of single weights.

First the factors are faded in, with walls of height 1. Then the walls are raised.

A measure may have a phase of far smaller norm, which that path would pass by. So a second one
squeezes the weights towards 0 first, and lets them go at its end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.inference.patterns import product
from jaxsl.numerics.compiling import compiled
from jaxsl.sampling.mcmc.single.move import HARD, Terrain, energy, is_valid, jump, sweep
from jaxsl.sampling.smc.population import ExtinctError, Population, longest_step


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
    log_weights = jax.vmap(proposals.log_ratio)(weights).sum(axis=1) + mass
    left_out = terrain.off_zero & jnp.all(weights == 0, axis=1)
    return _members(terrain, weights), jnp.where(left_out, -jnp.inf, log_weights)


def _move(terrain: Terrain, key: PRNGKeyArray, weights: Any, power: Any, height: Any) -> Members:
    def one(keys: PRNGKeyArray, w: Array) -> Array:
        def again(w: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            return sweep(terrain, height, key, w, False, power), None

        return jump(terrain, keys[0], jax.lax.scan(again, w, keys[1:])[0], power, height)

    return _members(terrain, jax.vmap(one)(jax.random.split(key, (len(weights), 4)), weights))


_moved = compiled(_move, hot=True)


def _rebuilt(terrain: Terrain, squeeze: float) -> Terrain:
    return eqx.tree_at(lambda old: old.squeeze, terrain, np.array(squeeze, np.float32))


def run(
    terrain: Terrain, key: PRNGKeyArray, population: Population, least: float, squeeze: float = 0.0
) -> None:
    """Lead a population along the path, unless its log Z is seen to lie below `least`."""
    members, log_weights = jax.device_get(_drawn(terrain, key, population.size))

    def reweigh(log_weights: np.ndarray) -> None:
        nonlocal members
        parents = population.reweigh(log_weights)
        members = Members(*(x[parents] for x in members))

    def move(power: float, height: float, squeeze: float) -> None:
        nonlocal members
        own, numbers = jax.random.fold_in(key, population.steps), np.array([power, height], "f4")
        squeezed = _rebuilt(terrain, squeeze)
        members = jax.device_get(_moved(squeezed, own, members.weights, *numbers))

    def vary(start: float, stop: float, costs: Callable[[], Any], at: Callable[..., Any]) -> None:
        """Take a number that multiplies these costs from start to stop. `at` gives the moves'."""
        now, sign = start, np.sign(stop - start)
        while now != stop:
            step = longest_step(sign * costs(), abs(stop - now))
            move(*at(now))
            now = stop if step == abs(stop - now) else now + sign * step
            reweigh(-sign * step * costs())

    def squares() -> np.ndarray:
        return np.sum(members.weights.astype(float) ** 2, axis=1) / 2

    reweigh(log_weights)
    vary(0, squeeze, squares, lambda now: (0, 1, now))
    vary(0, 1, lambda: members.broken.astype(float) + members.base, lambda now: (now, 1, squeeze))
    height = 1.0
    while members.valid.mean() <= 0.6 and height < HARD:
        if population.log_z < least and not squeeze:  # raising the walls can only lower it
            raise ExtinctError(population.log_z)
        step = longest_step(members.broken.astype(float), height)
        move(1, height, squeeze)
        reweigh(-step * members.broken.astype(float))
        height += step
    move(1, height, squeeze)
    reweigh(np.where(members.valid, 0, -np.inf))
    vary(squeeze, 0, squares, lambda now: (1, HARD, now))
