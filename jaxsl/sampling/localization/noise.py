"""The chains' Brownian increments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.numerics.hashing import scrambled

# At α = 1, `jax.random.normal` would take a tenth of a run. Each half of a random word picks one
# of these quantiles instead. Their variance is 1 − 2e-5, and a sample sums dozens of increments.
_BITS = 16


@functools.cache
def _quantiles() -> np.ndarray:
    return scipy.special.ndtri((np.arange(2**_BITS) + 0.5) / 2**_BITS).astype(np.float32)


def step_noise(keys: PRNGKeyArray, step: Array, n: int) -> Float[Array, "chains n"]:
    """Standard normal numbers for one step."""

    def draw(key: PRNGKeyArray) -> Array:
        # JAX's generator would take five times as long on a CPU. So it draws only 64 bits for each
        # chain and step, which key two rounds of a hash of the words' places.
        first, second = jax.random.bits(jax.random.fold_in(key, step), (2,), jnp.uint32)
        words = scrambled(scrambled(first + jnp.arange((n + 1) // 2, dtype=jnp.uint32)) ^ second)
        words = jax.lax.optimization_barrier(words)  # or a GPU would store several arrays for them
        halves = jnp.concatenate([words >> _BITS, words & (2**_BITS - 1)])[:n]
        return jnp.asarray(_quantiles()).at[halves].get(mode="promise_in_bounds")

    return jax.vmap(draw)(keys)
