"""Drawing a box's variables in turn, for many points at once (Genz's method).

The derivative is a second pass, which is linear and whose coefficients are found for all rows at
once. That takes half the time of differentiating the first.

A ratio of two averages over scrambled Sobol points, with the scatter between scramblings.

The mass inside a box, with each variable drawn between its own walls.

EP's sites stand in for the walls to come (Lindsten, Helske and Vihola, arXiv 1901.02374). That
leaves nearly equal weights, but too few draws in the tails. So a quarter of the points see only the
sites' slopes, as in minimax tilting (Botev, arXiv 1603.04166). Dividing by the mean share of the
first guide in the mixture takes out the noise that those would add.

The mass outside a box, which keeps its relative accuracy however small it is.

It is the sum over the walls of the mass beyond each, times the chance that no earlier row is then
broken. A point picks a wall and a value beyond it. The earlier variables are drawn given that
value, each between its own walls.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, PRNGKeyArray

from jaxsl.normal.box import Box, Ordered, coarse
from jaxsl.numerics import hashing as sobol
from jaxsl.numerics.tails import far, log_cdf, log_mass, quantile, quantile_slopes
from jaxsl.patterns.linear_map import product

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


_WIDE = 0.25
# The points are crowded in so many dimensions or fewer.
_MOST_CROWDED = 3


class Guides(NamedTuple):
    """Variable k is normal about near[k] + slopes[k]·u with a width, or about wide[k] with 1."""

    near: Array
    slopes: Array
    width: Array
    wide: Array


@jax.custom_jvp
def _triangle(tall: Array) -> Array:
    """Return the R of a QR decomposition. JAX's own derivative rounds its products on a GPU."""
    return jnp.linalg.qr(tall, mode="r")


@_triangle.defjvp
def _triangle_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dR·R⁻¹ is upper triangular, and differs from Qᵀ·dA·R⁻¹ by an antisymmetric matrix."""
    upper = _triangle(primals[0])
    q, moved = (solve_triangular(upper, x.T, trans=1) for x in (*primals, *tangents))
    turned = product(q, moved.T)
    return upper, product(jnp.triu(turned) + jnp.tril(turned, -1).T, upper)


def _guides(found: Ordered) -> Guides:
    """EP's Gaussian for each variable given the earlier ones, less the sites of its own rows."""
    box, sites, own, r = found.box, found.sites, found.box.own, len(found.mean)
    stacked = jnp.vstack(
        [jnp.sqrt(sites.precision)[:, None] * box.rows, jnp.eye(r, dtype=own.dtype)]
    )
    upper = _triangle(stacked[:, ::-1])
    # This Newton step is nearly 0. It gives the mean its derivative.
    residual = product(sites.slope(product(box.rows, found.mean)), box.rows) - found.mean
    mean = found.mean + cho_solve((upper, False), residual[::-1])[::-1]

    def of_own_rows(x: Array) -> Array:
        return jax.ops.segment_sum(x, box.variable, r, indices_are_sorted=True)

    root = upper[::-1, ::-1]
    precision = jnp.diag(root)[:, None] * root - of_own_rows(
        (sites.precision * own)[:, None] * box.rows
    )
    pull = of_own_rows(own * sites.slope(product(box.rows, mean)))
    variance = 1 / jnp.maximum(jnp.diag(precision), 1)
    slopes = -variance[:, None] * jnp.tril(precision, -1)
    near = mean - product(slopes, mean) - variance * pull
    return Guides(near, slopes, jnp.sqrt(variance), mean - pull)


def _weigh(given: tuple[Box, Guides], points: Points) -> tuple[Array, Array]:
    (box, guides), size = given, points.net.shape[1]
    is_wide = jnp.arange(points.size) % size >= round((1 - _WIDE) * size)
    k, closes = box.variable[:-1], box.closes[:-1]
    shares, volume = points.shares(k, box.rows), jnp.ones(points.size, box.rows.dtype)
    if len(guides.near) - 1 <= _MOST_CROWDED:
        shares, weights = crowded(shares)
        volume = jnp.prod(weights, axis=0, where=closes[:, None])
    near, wide, width = (x[k, None] for x in (guides.near, guides.wide, guides.width))
    pairs = (wide, near), (1, width), (0, jnp.ones_like(width))
    centres, widths, gains = (jnp.where(is_wide[None], x, y) for x, y in pairs)
    path, last = sweep(box, Guide(shares, centres, widths, gains, guides.slopes[k]))

    def log_weight(centre: Array, width: Array) -> Array:
        """Of the prior over a guide, for all variables but the last."""
        a, b, z = ((x - centre) * (1 / width) for x in (*with_room(*path[:2]), path.drawn))
        terms = log_mass(a, b) + jnp.log(width) + (z - path.drawn) * (z + path.drawn) / 2
        return product(closes.astype(terms.dtype), terms)

    logs = log_weight(near + path.shift, width), log_weight(wide, jnp.ones_like(width))
    share = jax.nn.log_sigmoid(logs[1] - logs[0] + math.log(1 / _WIDE - 1)) + jnp.log(volume)
    alive = jnp.all(path.low < path.high, axis=0) & (last[0] < last[1])
    return jnp.where(alive, logs[0] + log_mass(*with_room(*last)) + share, -jnp.inf), jnp.exp(share)


def mass_inside(found: Ordered, key: PRNGKeyArray, net: Array) -> Average:
    """The probability of the box."""
    return average(_weigh, (found.box, _guides(found)), key, net, len(found.order))


# No wall that is further than this many deviations has any mass in float64.
_FARTHEST = 40.0


def distances(lower: Array, upper: Array) -> Array:
    """Of the lower walls and then the upper ones, counted outwards."""
    return jnp.minimum(jnp.concatenate([-lower, upper], axis=-1), _FARTHEST)


def _pick(logs: Array, share: Array) -> tuple[Array, Array]:
    """A wall for each point, and its weight. Light walls get more than their share of points."""
    chances = jax.nn.softmax(coarse(logs, 1) / 2)
    ends = jnp.cumsum(chances)
    x = jnp.minimum(share + 0.5, 1 - jnp.finfo(share.dtype).eps)
    wall = jnp.searchsorted(ends / ends[-1], x, side="right")
    return wall, jax.nn.softmax(logs)[wall] / chances[wall]


def _bridge(box: Box, row: Array, beyond: Array, shares: Array) -> tuple[Guide, Array, Array]:
    """The law of each variable given that a point's row has this value.

    With the row's entries, and which of the variables come before its own.
    """
    k, columns = box.variable[:-1], box.rows.T
    after = jnp.pad(jnp.cumsum(columns[:0:-1] ** 2, axis=0)[::-1], ((0, 1), (0, 0)))[k][:, row]
    earlier = box.closes[:-1, None] & (k[:, None] < box.variable[row][None]) & (after > 0)
    entries, after = jnp.where(earlier, columns[k][:, row], 0), jnp.where(earlier, after, 1)
    gain, width = (x / (after + entries**2) for x in (entries, after))
    return (
        Guide(shares, gain * beyond[None], jnp.sqrt(width), -gain, entries=entries),
        entries,
        earlier,
    )


def _limits_before(box: Box, path: Path, row: Array) -> tuple[Array, Array]:
    """Of the variable of each point's row, from the earlier rows that share it."""
    rows, reach = jnp.arange(len(path.low), dtype=row.dtype), far(path.low)
    shared = ~box.closes[:-1, None] & (rows[:, None] + 1 == row[None])
    low, high = (jnp.sum(x, axis=0, where=shared) for x in path[:2])
    return jnp.where(shared.any(axis=0), low, -reach), jnp.where(shared.any(axis=0), high, reach)


def _weigh_outside(given: tuple[Box, Array], points: Points) -> tuple[Array, Array]:
    (box, logs), m = given, len(given[0].lower)
    shares = points.shares(jnp.concatenate([jnp.int32([0, 1]), box.variable[:-1] + 2]), logs)
    (wall, weight), (share, volume) = _pick(logs, shares[0]), crowded(shares[1])
    row, side = (wall % m).astype(jnp.int32), jnp.where(wall < m, -1, 1).astype(logs.dtype)
    distance, reach = distances(box.lower, box.upper)[wall], jnp.full_like(side, far(side))
    guide, entries, earlier = _bridge(box, row, side * quantile(distance, reach, share), shares[2:])
    path, _ = sweep(box, guide)
    centre = guide.centre + guide.gain * path.shift
    masses = log_mass(*((x - centre) / guide.width for x in with_room(*path[:2])))
    ones = jnp.ones(m - 1, logs.dtype)
    log = product(ones, jnp.where(earlier, masses, 0))

    # The wall's own variable is not drawn but integrated, outwards from the wall.
    edge = (distance - side * product(ones, entries * path.drawn)) / box.own[row]
    low, high = _limits_before(box, path, row)
    low, high = jnp.maximum(edge, jnp.where(side > 0, low, -high)), jnp.where(side > 0, high, -low)
    log += log_mass(*with_room(low, high)) - log_mass(edge, reach) + jnp.log(weight * volume)
    alive = (low < high) & jnp.all(path.low < path.high, axis=0, where=earlier)
    return jnp.where(alive, log, -jnp.inf), weight * volume


def mass_outside(box: Box, key: PRNGKeyArray, net: Array) -> tuple[Array, Array, Array]:
    """The mass, its standard error, and the mass beyond the walls that were sampled."""
    m, logs = len(box.lower), log_cdf(-distances(box.lower, box.upper))
    first = jnp.arange(2 * m) % m == 0  # it has no earlier row
    found = average(_weigh_outside, (box, jnp.where(first, -(_FARTHEST**2), logs)), key, net, m)
    sampled = jnp.sum(jnp.exp(logs), where=~first)
    scale = sampled * jnp.exp(found.log_scale)
    return jnp.sum(jnp.exp(logs), where=first) + scale * found.mean, scale * found.error, sampled
