"""One sweep over the weights of one chain, under any energy of the stabilities."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxsl.inference.patterns import Patterns, product

# w·columns, its energy, and the weights that may still be set to 0.
_Sums = tuple[Array, Array, Array]


def signed_columns(patterns: Patterns) -> Float[Array, "n m"]:
    """Of the patterns times their labels. Not divided by √N, sums of whole numbers stay exact."""
    return (jnp.sign(patterns.signs)[:, None] * patterns.matrix).T


def sweep(
    energy: Callable[[Array], Array],
    columns: Float[Array, "n m"],
    old: Float[Array, " n"],
    new: Float[Array, " n"],
    thresholds: Float[Array, " n"],
    off_zero: ArrayLike = False,
    backwards: bool = False,
) -> Float[Array, " n"]:
    """Give each weight in turn its new value, if the energy rises by less than its threshold.

    `energy` takes w·columns. With `off_zero`, the last weight that is not 0 stays so.
    """

    def update(state: _Sums, site: tuple[Array, ...]) -> tuple[_Sums, Array]:
        (sums, now, spare), (column, change, switch, threshold) = state, site
        then = energy(sums + change * column)
        taken = (then - now < threshold) & (spare + switch >= 0)
        sums += jnp.where(taken, change, 0) * column
        return (sums, jnp.where(taken, then, now), spare + jnp.where(taken, switch, 0)), taken

    sums, (was_on, is_on) = product(old, columns), jnp.int32(jnp.stack([old, new]) != 0)
    first = sums, energy(sums), jnp.sum(was_on, dtype=jnp.int32) - jnp.int32(off_zero)
    sites = columns, new - old, is_on - was_on, thresholds
    return jnp.where(jax.lax.scan(update, first, sites, reverse=backwards)[1], new, old)
