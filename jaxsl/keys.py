"""A run's key, and each chain's."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer, PRNGKeyArray

from jaxsl.backend.compiling import compiled


def as_key(key: Any) -> PRNGKeyArray:
    """Check a JAX random key, new style or old, and return it in the new style."""
    if eqx.is_array(key):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key
        if key.dtype == jnp.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(key)
    raise TypeError(f"The first argument must be one key, such as jax.random.key(0), not {key!r}.")


@compiled
def chain_keys(key: PRNGKeyArray, indices: Integer[Array | np.ndarray, " chains"]) -> PRNGKeyArray:
    """Each chain's key, from the run's key and the chain's index alone."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
