"""Where a rising function bends most, such as the mean of a weight as its field grows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Each scan has this many points for each bend, and each but the first narrows a bracket 8-fold.
_POINTS, _SCANS = 33, 6


def _changes(x: Array, y: Array) -> Array:
    """Of the slope, at each inner point."""
    return jnp.nan_to_num(jnp.abs(jnp.diff(jnp.diff(y) / jnp.diff(x))), posinf=0)


def sharpest_bends(
    f: Callable[[Array], Array], unit: Array, lower: Array, upper: Array, count: int
) -> tuple[Float[Array, " count"], Float[Array, " count"]]:
    """The places, in increasing order, and the slope of f at each. Both are constants.

    The first scan is even within `unit` of 0, and geometric beyond. f is traced once, since it may
    be long to compile. If it has fewer bends, the others are wherever rounding puts them.
    """
    rows, shares = jnp.arange(count), jnp.linspace(0, 1, _POINTS, dtype=unit.dtype)

    def separate(x: Array, y: Array) -> Array:
        changes, found = _changes(x, y), []
        for _ in range(count):
            found.append(jnp.argmax(changes))
            changes = jnp.where(jnp.abs(jnp.arange(changes.size) - found[-1]) > 2, changes, -1)
        return jnp.stack(found) + 1

    def scan(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x = state[0]
        flat, y = x.ravel(), f(x.ravel())
        own = jnp.argmax(_changes(x, y.reshape(x.shape)), axis=1) + 1
        best = jnp.where(index == 0, separate(flat, y), rows * _POINTS + own)
        slopes = (y[best + 1] - y[best - 1]) / (flat[best + 1] - flat[best - 1])
        reach = flat[best + 1] - flat[best - 1]
        # Finer than a share of the bend's own width, the changes would be lost in rounding.
        reach = jnp.maximum(reach, jnp.minimum(jax.lax.rsqrt(jnp.abs(slopes)), 8 * reach))
        return flat[best, None] + reach[:, None] * (2 * shares[None] - 1), slopes

    ends = jnp.arcsinh(lower / unit), jnp.arcsinh(upper / unit)
    first = unit * jnp.sinh(jnp.linspace(*ends, count * _POINTS)).reshape(count, _POINTS)
    x, slopes = jax.lax.fori_loop(0, _SCANS, scan, (first, first[:, 0]))
    order = jnp.argsort(x[:, _POINTS // 2])
    return jax.lax.stop_gradient((x[order, _POINTS // 2], slopes[order]))
