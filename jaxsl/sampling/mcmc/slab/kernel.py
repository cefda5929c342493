"""One move: the weights are cut into blocks at random, and each block moves once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxsl.sampling.mcmc.kernel import Chains, Info, Tuning, folded
from jaxsl.sampling.mcmc.slab.block import moved_block
from jaxsl.sampling.mcmc.slab.target import SlabTarget

# A block costs the cube of its size for each chain. Up to the first N all weights form one.
_MOST_WHOLE, _BLOCK = 160, 96
_ACCEPTANCE = 0.85


def block_size(n: int) -> int:
    return n if n <= _MOST_WHOLE else _BLOCK


def init(target: SlabTarget, positions: Float[Array, "chains n"]) -> Chains:
    return Chains(positions, jnp.isfinite(positions).all(axis=1))


def step(
    target: SlabTarget, keys: PRNGKeyArray, chains: Chains, tuning: Tuning, power: ArrayLike = 1
) -> tuple[Chains, Info]:
    """Under this `power` of the factors."""
    n = chains.position.shape[1]
    count, size = -(-n // block_size(n)), block_size(n)
    order = jax.random.permutation(jax.random.fold_in(jax.random.key(0), tuning.move), n)

    def one(weights: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
        return moved_block(target, folded(keys, block[0]), weights, block[1], tuning, power)

    blocks = jnp.arange(count, dtype=jnp.uint32), jnp.resize(order, (count, size))
    positions, passed = jax.lax.scan(one, chains.position, blocks)
    return init(target, positions), Info(passed[0], passed[0], _ACCEPTANCE, diffusive=False)
