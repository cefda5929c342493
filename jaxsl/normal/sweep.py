"""Drawing a box's variables in turn, for many points at once (Genz's method).

The derivative is a second pass, which is linear and whose coefficients are found for all rows at
once. That takes half the time of differentiating the first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.inference.patterns import product
from jaxsl.normal.box import Box
from jaxsl.numerics.interval import far, quantile, quantile_slopes

_BLOCK = 16
Limits = tuple[Array, Array]


class Guide(NamedTuple):
    """A variable is normal about centre + gain·shift, and is cut at the share of its limits.

    Each has a row for each row of the box but the last, and a column for each point.

    Attributes:
        slopes: the shift is these times the earlier variables. They have a column for each.
        entries: or it is the sum of these times the earlier draws.
    """

    share: Array
    centre: Array
    width: Array
    gain: Array
    slopes: Array | None = None
    entries: Array | None = None


class Path(NamedTuple):
    """For each row but the last, and each point.

    Attributes:
        low: the lower limit of the row's variable, from the rows so far.
        drawn: the variable, at the last of its rows, and 0 at the others.
    """

    low: Array
    high: Array
    shift: Array
    drawn: Array


class _Rows(NamedTuple):
    """`linear` has each row over its own entry, and then any slopes of its variable."""

    linear: Array
    variable: Array
    closes: Array
    lower: Array
    upper: Array


def with_room(low: Array, high: Array) -> Limits:
    """The limits, or ±1 where they leave no room. Such a point must get no weight."""
    return jnp.where(low < high, low, -1), jnp.where(low < high, high, 1)


def _in_turn(
    rows: _Rows, step: Callable[..., Path], free: Limits, entries: Array | None, given: Any
) -> Path:
    """`step` takes a row's part of `given`, the limits so far, its sum and its shift.

    What the earlier variables add to a block of rows is one matrix product.
    """
    (m, _, r), zero = rows.linear.shape, jnp.zeros_like(free[0])
    blocks = -(-m // _BLOCK)

    def within(carry: Any, each: Any) -> tuple[Any, Any]:
        (earlier, running, drawn), (place, before, couplings, closes, entry, given) = carry, each
        sums = before + product(couplings, drawn)
        path = step(given, earlier, sums[0], sums[1] if len(sums) > 1 else running)
        u = jnp.where(closes, path.drawn, 0)
        earlier = jnp.where(closes, free[0], path.low), jnp.where(closes, free[1], path.high)
        running = running if entry is None else running + entry * u
        return (earlier, running, jax.lax.dynamic_update_index_in_dim(drawn, u, place, 0)), path[:3]

    def block(carry: Any, each: Any) -> tuple[Any, Path]:
        (earlier, running, u), (linear, variable, *others) = carry, each
        before = product(linear, u) if blocks > 1 else jnp.zeros(len(linear), u.dtype)
        each = jnp.arange(len(linear)), before, linear[:, :, variable], *others
        start = earlier, running, jnp.zeros((len(linear), len(zero)), u.dtype)
        (earlier, running, drawn), found = jax.lax.scan(within, start, each)
        return (earlier, running, u.at[variable].add(drawn)), Path(*(*found, drawn))

    def in_blocks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -m % blocks)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(blocks, -1, *x.shape[1:])

    each = jax.tree.map(in_blocks, (*rows[:3], entries, given))
    found = jax.lax.scan(block, (free, zero, jnp.zeros((r, len(zero)), zero.dtype)), each)[1]
    return Path(*(x.reshape(-1, len(zero))[:m] for x in found))


def _standardized(guide: Guide, low: Array, high: Array, shift: Array) -> tuple[Array, ...]:
    """The centre, and the limits in widths from it."""
    centre, scale = guide.centre + guide.gain * shift, 1 / guide.width
    return centre, *((x - centre) * scale for x in with_room(low, high))


def _free(like: Array) -> Limits:
    return jnp.full_like(like, -2 * far(like)), jnp.full_like(like, 2 * far(like))


def _variables(rows: _Rows, drawn: Array) -> Array:
    return jax.ops.segment_sum(drawn, rows.variable, rows.linear.shape[2], indices_are_sorted=True)


@jax.custom_jvp
def _path(rows: _Rows, guide: Guide) -> Path:
    def step(given: Any, earlier: Limits, total: Array, shift: Array) -> Path:
        lower, upper, own = given
        low, high = jnp.maximum(earlier[0], lower - total), jnp.minimum(earlier[1], upper - total)
        centre, a, b = _standardized(own, low, high, shift)
        return Path(low, high, shift, centre + own.width * quantile(a, b, own.share))

    given = rows.lower, rows.upper, Guide(*guide[:4])
    return _in_turn(rows, step, _free(guide.share[0]), guide.entries, given)


@_path.defjvp
def _path_jvp(primals: tuple[_Rows, Guide], tangents: tuple[_Rows, Guide]) -> tuple[Path, Path]:
    (rows, guide), (d_rows, d_guide), path = primals, tangents, _path(*primals)
    centre, a, b = _standardized(guide, *path[:3])
    z = jnp.where(rows.closes[:, None], (path.drawn - centre) / guide.width, jnp.clip(0, a, b))
    by_low, by_high = quantile_slopes(a, b, guide.share, z)
    by_centre = 1 - by_low - by_high
    # Whether a limit is that of an earlier row with the same variable.
    continued = ~jnp.roll(rows.closes, 1).at[0].set(True)[:, None]
    kept = [continued & (x == jnp.roll(x, 1, axis=0)) for x in (path.low, path.high)]

    # The changes that come straight from the arguments, and not through earlier draws.
    sums = product(d_rows.linear, _variables(rows, path.drawn))
    shifted = sums[:, 1] if sums.shape[1] > 1 else jnp.zeros_like(z)
    if d_guide.entries is not None:
        shifted = jnp.cumsum(terms := d_guide.entries * path.drawn, axis=0) - terms
    moved = by_centre * (d_guide.centre + d_guide.gain * path.shift)
    moved += (z - by_low * a - by_high * b) * d_guide.width
    direct = d_rows.lower, d_rows.upper, sums[:, 0], shifted, moved

    def step(given: Any, earlier: Limits, total: Array, shift: Array) -> Path:
        (lower, upper, more, shifted, moved), kept, by = given
        low = jnp.where(kept[0], earlier[0], lower - (total + more))
        high = jnp.where(kept[1], earlier[1], upper - (total + more))
        shift += shifted
        return Path(low, high, shift, by[0] * low + by[1] * high + by[2] * shift + moved)

    given, zero = (direct, kept, (by_low, by_high, by_centre * guide.gain)), jnp.zeros_like(z[0])
    return path, _in_turn(rows, step, (zero, zero), guide.entries, given)


def sweep(box: Box, guide: Guide) -> tuple[Path, Limits]:
    """The path, and the limits of the last variable, which is not drawn."""
    own, reach = box.own, far(box.own)
    linear = (box.rows / own[:, None])[:, None]
    lower, upper = (jnp.clip(x / own, -reach, reach) for x in (box.lower, box.upper))
    rows = _Rows(*(x[:-1] for x in (linear, box.variable, box.closes, lower, upper)))
    if guide.slopes is not None:
        rows = rows._replace(linear=jnp.hstack([rows.linear, guide.slopes[:, None]]))
    if len(own) == 1:
        none = jnp.zeros(guide.share.shape[1], own.dtype)
        return Path(*[guide.share] * 4), (lower + none, upper + none)
    path = _path(rows, guide._replace(slopes=None))
    total = product(linear[-1, 0, rows.variable], path.drawn)
    low, high = (
        jnp.where(rows.closes[-1], x, y[-1]) for x, y in zip(_free(total), path, strict=False)
    )
    return path, (jnp.maximum(low, lower[-1] - total), jnp.minimum(high, upper[-1] - total))
