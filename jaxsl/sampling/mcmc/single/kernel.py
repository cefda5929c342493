"""One move: a sweep over the weights and back, and a few jumps of many weights at once.

Solutions may lie apart, so some sweeps soften the walls. A sweep and its reverse are reversible
under the softened measure, which is the true one on the solutions. So a move that is undone unless
it ends at a solution leaves the true measure exactly invariant.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.sampling.mcmc.kernel import Chains, Info, Tuning
from jaxsl.sampling.mcmc.single.target import HARD, SingleTarget, between, is_valid, jump, swept

# The range of the energy of a broken constraint in a soft sweep. Half of the sweeps are soft.
_SOFT = 0.3, 6.0
# A chain without a solution is annealed over this range of that energy, once in so many moves.
_SEARCHING, CYCLE = (0.5, 30.0), 16
_JUMPS = 6


def init(target: SingleTarget, positions: Float[Array, "chains n"]) -> Chains:
    return Chains(positions, target.allows(positions))


def step(
    target: SingleTarget, keys: PRNGKeyArray, chains: Chains, tuning: Tuning
) -> tuple[Chains, Info]:
    """A move counts as accepted if it changed a weight. It has no step size to tune."""
    phase = (tuning.move % CYCLE).astype(jnp.float32) / (CYCLE - 1)

    def jump_to_a_solution(w: Array, key: PRNGKeyArray) -> tuple[Array, None]:
        new = jump(target, key, w, 1, jnp.float32(HARD))
        return jnp.where(is_valid(target, new), new, w), None

    def one(key: PRNGKeyArray, w: Array, valid: Array) -> Array:
        keys = jax.random.split(key, 3 + _JUMPS)
        share = 2 * jax.random.uniform(keys[0], (), jnp.float32)
        height = jnp.where(share < 1, between(jnp.array(_SOFT, jnp.float32), share), HARD)
        height = jnp.where(valid, height, between(jnp.array(_SEARCHING, jnp.float32), phase))
        new = swept(target, height, keys[2], swept(target, height, keys[1], w, False), True)
        new = jnp.where(valid & ~is_valid(target, new), w, new)
        return jax.lax.scan(jump_to_a_solution, new, keys[3:])[0]

    positions = jax.vmap(one)(keys, *chains)
    changed = jnp.any(positions != chains.position, axis=1)
    return init(target, positions), Info(changed, changed, aim=0.0)
