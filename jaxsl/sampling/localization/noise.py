"""The chains' Brownian increments."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

# At α = 1, `jax.random.normal` would take a tenth of a run. Each half of a random word picks one
# of these quantiles instead. Their variance is 1 − 2e-5, and a sample sums dozens of increments.
_BITS = 16
_QUANTILES = special.ndtri((np.arange(2**_BITS) + 0.5) / 2**_BITS).astype(np.float32)


def step_noise(keys: PRNGKeyArray, step: Array, n: int) -> Float[Array, "chains n"]:
    """Standard normal numbers for one step."""

    def draw(key: PRNGKeyArray) -> Array:
        words = jax.random.bits(jax.random.fold_in(key, step), ((n + 1) // 2,), jnp.uint32)
        halves = jnp.concatenate([words >> _BITS, words & (2**_BITS - 1)])[:n]
        return jnp.asarray(_QUANTILES).at[halves].get(mode="promise_in_bounds")

    return jax.vmap(draw)(keys)
