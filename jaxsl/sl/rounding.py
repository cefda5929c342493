"""The last flips of a binary sample.

AMP takes each stability to be Gaussian, which fails when only a few weights are still undecided
and one of them has a large entry. A chain may then end one flip away from a solution.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.models.factor import allows
from jaxsl.models.model import Model
from jaxsl.models.soft_walls import soft_energy
from jaxsl.patterns.linear_map import Patterns


def mend(
    model: Model, patterns: Patterns, weights: Float[Array, "chains n"], flips: int
) -> tuple[Float[Array, "chains n"], Bool[Array, " chains"]]:
    """Mend the chains that break at most `flips` constraints, with at most that many flips.

    Each flip is the one that leaves the least energy, the prior's included. A chain that is not
    mended is returned as it was, and so is every chain if the weights are not ±1. Also returns
    which were mended.
    """
    factor, (minus, plus) = model.factor, model.prior.spin_log_weights(weights.dtype)

    def broken(s: Array) -> Array:
        return jnp.sum(~allows(factor, s) & patterns.present)

    def flip(start: Array, w: Array) -> Array:
        s = patterns.stabilities(w)
        after = s[:, None] - 2 * patterns.signs[:, None] * patterns.matrix * w[None]
        terms = jax.vmap(lambda s: soft_energy(factor, s, jnp.float32(0)), 1, 1)(after)
        energies = jnp.sum(terms, axis=0, where=patterns.present[:, None])
        energies += (plus - minus) * w
        best = jnp.argmin(jnp.where(w == start, energies, jnp.inf))
        return jnp.where(broken(s) > 0, w.at[best].multiply(-1), w)

    counts = jax.vmap(lambda w: broken(patterns.stabilities(w)))(weights)
    hopeful = (counts > 0) & (counts <= flips) & ~jnp.isnan(plus)
    chains = jnp.argsort(~hopeful, stable=True)

    def one(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        """Its flips are a loop of fixed length, which an accelerator runs without the host."""
        chain, start = chains[index], weights[chains[index]]
        end = jax.lax.fori_loop(0, flips, lambda _, w: flip(start, w), start)
        mended = broken(patterns.stabilities(end)) == 0
        return found[0].at[chain].set(jnp.where(mended, end, start)), found[1].at[chain].set(mended)

    return jax.lax.fori_loop(0, jnp.sum(hopeful), one, (weights, jnp.zeros_like(hopeful)))
