"""The last flips of a binary sample.

AMP takes each stability to be Gaussian, which fails when only a few weights are still undecided
and one of them has a large entry. A chain may then end one flip away from a solution.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.models.factor import allows
from jaxsl.models.model import Model
from jaxsl.numerics.fixed_point import iterate
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.soft_walls import soft_energy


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

    def one(start: Array) -> tuple[Array, Array]:
        def flip(state: tuple[Array, Array]) -> tuple[Array, Array]:
            w, s = state
            after = s[:, None] - 2 * patterns.signs[:, None] * patterns.matrix * w[None]
            energies = jnp.sum(
                soft_energy(factor, after, jnp.float32(0)), axis=0, where=patterns.present[:, None]
            )
            energies += (plus - minus) * w
            w = w.at[jnp.argmin(jnp.where(w == start, energies, jnp.inf))].multiply(-1)
            return w, patterns.stabilities(w)

        s = patterns.stabilities(start)
        allowed = jnp.where((broken(s) <= flips) & ~jnp.isnan(plus), flips, 0)
        end = iterate(flip, lambda state, _: broken(state[1]) == 0, (start, s), allowed)
        return jnp.where(end.finished, end.state[0], start), end.finished & (end.iterations > 0)

    return jax.lax.map(one, weights)
