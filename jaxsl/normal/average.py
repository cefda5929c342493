"""A ratio of two averages over scrambled Sobol points, with the scatter between scramblings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, PRNGKeyArray

from jaxsl.numerics import sobol

REPLICATES = 16
# The error is wider by this, over the number of points that make the scatter.
_HEAVY_TAIL = 4
# The scramblings are taken in groups of at most so many draws of a variable, to bound the memory.
_DRAWS_AT_ONCE = 2**19


class Points(NamedTuple):
    """Some scramblings of one net, side by side.

    Attributes:
        net: (dimensions, size).
        seeds: (dimensions, 2, scramblings).
    """

    net: Array
    seeds: Array

    @property
    def size(self) -> int:
        return self.net.shape[1] * self.seeds.shape[2]

    def shares(self, dimensions: Array, like: Array) -> Array:
        """These coordinates of each point, as `interval.quantile` takes them."""
        first, second = jnp.moveaxis(self.seeds[dimensions], 1, 0)[..., None]
        words = sobol.scramble(self.net[dimensions][:, None], first, second)
        return sobol.as_share(words.reshape(len(dimensions), self.size), like.dtype)


def crowded(shares: Array) -> tuple[Array, Array]:
    """Shares that are moved towards both ends, and the weights that undo it.

    That smooths the integrand there. In few dimensions the error then falls faster, and the points
    find what only a tail holds.
    """
    end = jnp.abs(shares)
    return shares * end * (3 - 2 * end), 6 * end * (1 - end)


# From what has derivatives, and the points, to each point's log numerator and its denominator.
Weigh = Callable[[Any, Points], tuple[Array, Array]]


class Average(NamedTuple):
    """The mean and its standard error are in units of exp(log_scale).

    Attributes:
        effective: how many equal weights the numerators are worth.
    """

    log_scale: Array
    mean: Array
    error: Array
    effective: Array


class _Sums(NamedTuple):
    """Of each scrambling. `second` and `fourth` sum those powers of the points' residuals."""

    log_scale: Array
    above: Array
    squares: Array
    below: Array
    second: Array
    fourth: Array


def _ratio(weigh: Weigh, given: Any, points: Points) -> tuple[Array, _Sums]:
    logs, below = (x.reshape(points.seeds.shape[2], -1) for x in weigh(given, points))
    top = jnp.maximum(stop_gradient(logs).max(), jnp.finfo(logs.dtype).min)
    above = jnp.exp(logs - top)
    ratio = above.sum() / below.sum()
    misses = (above - ratio * below) ** 2
    parts = above, above**2, below, misses, misses**2
    return ratio, stop_gradient(_Sums(top, *(x.sum(axis=1) for x in parts)))


_lean_ratio = jax.custom_jvp(_ratio, nondiff_argnums=(0,))


@_lean_ratio.defjvp
def _lean_ratio_jvp(weigh: Weigh, primals: Any, tangents: Any) -> Any:
    """The gradient is taken at once, so that the backward pass keeps it and not the points."""
    ratio = functools.partial(_ratio, weigh)
    (value, sums), slopes = jax.value_and_grad(ratio, has_aux=True, allow_int=True)(*primals)
    pairs = zip(jax.tree.leaves(slopes), jax.tree.leaves(tangents[0]), strict=True)
    change = sum(jnp.sum(slope * dx) for slope, dx in pairs if dx.dtype != jax.dtypes.float0)
    return (value, sums), (change, jax.tree.map(jnp.zeros_like, sums))


def average(weigh: Weigh, given: Any, key: PRNGKeyArray, net: Array, rows: int) -> Average:
    """Over `REPLICATES` scramblings of the net, for a sweep of so many rows."""
    groups = 1
    while groups < REPLICATES and rows * net.shape[1] * REPLICATES > groups * _DRAWS_AT_ONCE:
        groups *= 2
    seeds = jax.random.bits(key, (groups, len(net), 2, REPLICATES // groups), jnp.uint32)
    ratios, sums = jax.lax.map(lambda x: _lean_ratio(weigh, given, Points(net, x)), seeds)
    top = sums.log_scale.max()
    scales = jnp.exp(sums.log_scale - top)
    above, mean = scales[:, None] * sums.above, jnp.mean(scales * ratios)
    misses = (above - stop_gradient(mean) * sums.below) / sums.below.mean()
    squares, second, fourth = (
        jnp.sum(scales[:, None] ** power * x)
        for x, power in ((sums.squares, 2), (sums.second, 2), (sums.fourth, 4))
    )
    # Where a few points make most of the scatter, there are larger ones that were not met.
    few = fourth / jnp.maximum(second**2, jnp.finfo(second.dtype).tiny)
    error = misses.std(ddof=1) / REPLICATES**0.5 * (1 + _HEAVY_TAIL * few)
    return Average(top, mean, error, above.sum() ** 2 / jnp.maximum(squares, 1))
