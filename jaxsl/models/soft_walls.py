"""A factor's energy with soft walls, which a chain can cross and be pulled back over.

For `LogBarrier(β)` it is β(1 − s^τ)/τ, continued as β(1 − s)/τ for s ≤ 0. These potentials come
from later versions of Demyanenko et al., arXiv 2502.16292, and tend to −β log s as τ → 0.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import Factor, edge_powers, intervals, is_hard, nearest_allowed

# A factor that vanishes more abruptly than this power of the distance to its edge borrows the
# rest, which fades as √τ. Without it nothing would pull a chain away from the edge.
_BORROWED_POWER = 2.0
# The wall at τ = 0. No chain crosses it outwards, but one that is outside still feels its slope.
_HIGHEST_WALL = 1e4


def soft_energy(factor: Factor, s: Array, tau: Array) -> Array:
    """The energy at τ in [0, 1], elementwise. At τ = 0 it is −log ψ on the support."""
    if not is_hard(factor):
        return (tau - 1) * factor.log_weight(s)
    depths = [jnp.minimum(s - lower, upper - s) for lower, upper in intervals(factor)]
    depth = functools.reduce(jnp.maximum, depths)
    own = jnp.maximum(edge_powers(factor, jnp.float32(1e-4))[0], 0)
    borrowed = jnp.maximum(_BORROWED_POWER - own, 0) * jnp.sqrt(tau)
    rate = tau / (own + borrowed + 1e-20)
    log_weight = factor.log_weight(nearest_allowed(factor, s)) + borrowed * jnp.log(
        jnp.maximum(depth, 1e-30)
    )
    wall = jnp.where(tau > 0, jnp.minimum(1 / rate, _HIGHEST_WALL), _HIGHEST_WALL)
    inside = jnp.where(tau > 0, (1 - jnp.exp(rate * log_weight)) / rate, -log_weight)
    return jnp.where(depth >= 0, jnp.minimum(inside, wall), wall * (1 - depth))
