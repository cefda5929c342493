"""Genz's method: the mass of a box, by drawing its variables in turn for many points at once.

In a triangular `Box`, variable k lies between limits aₖ and bₖ that depend on the earlier ones. If
each is drawn from a standard normal between its limits, then (Genz, J. Comput. Graph. Stat. 1, 141)

    P = E[ Πₖ (Φ(bₖ) − Φ(aₖ)) ].

`sweep` makes such draws from any Gaussian proposal, which is called a guide. The expectation is an
average over scrambled Sobol points, and its error is the scatter between the scramblings.

`mass_inside` estimates P. In its guide, EP's sites stand in for the limits of later variables
(Lindsten, Helske and Vihola, arXiv 1901.02374). That leaves nearly equal weights, but too few draws
in the tails. So a quarter of the points follow a wider guide that uses only the sites' slopes, as
in minimax tilting (Botev, arXiv 1603.04166).

`mass_outside` estimates 1 − P, and keeps its relative accuracy however small that is:

    1 − P = Σ over the walls of P(beyond the wall)·P(no earlier row is broken | beyond it).

Each point picks a wall and a value beyond it. The earlier variables are drawn given that value,
each between its own limits.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxsl.normal.problem import Box, OrderedBox, floored
from jaxsl.numerics import hashing as sobol
from jaxsl.numerics.tails import far, log_cdf, log_mass, quantile, quantile_slopes
from jaxsl.patterns.linear_map import product

Limits = tuple[Array, Array]

# A sweep takes the rows in blocks of up to this many.
_BLOCK = 16

# The points are this many independent scramblings of one Sobol net.
REPLICATES = 16
# The error is widened by this fraction, divided by the number of points that make the scatter.
_HEAVY_TAIL = 4
# To bound the memory, the scramblings go in groups with at most this many draws of a variable.
_DRAWS_AT_ONCE = 2**19

# This fraction of the points follow the wide guide.
_WIDE = 0.25
# The points are crowded towards the ends of their intervals in this many dimensions or fewer.
_MOST_CROWDED = 3

# In float64 there is no mass beyond this many standard deviations.
_FARTHEST = 40.0


class Guide(NamedTuple):
    """A proposal: each variable is normal about centre + gain·shift, cut off at its limits.

    Each array has a row for each row of the box but the last, and a column for each point. The
    shift is linear in the earlier variables, and is given by either `slopes` or `entries`.

    Attributes:
        share: the uniform number that picks the draw, in the form that `tails.quantile` takes.
        width: the standard deviation before the cut.
        slopes: the shift's coefficients, if all points share them. They have a column for each
            variable.
        entries: each point's own coefficient of a row's draw in all later shifts.
    """

    share: Array
    centre: Array
    width: Array
    gain: Array
    slopes: Array | None = None
    entries: Array | None = None


class Path(NamedTuple):
    """The result of a sweep, for each row of the box but the last, and for each point.

    Attributes:
        low: the lower limit of the row's variable, from the rows so far.
        high: its upper limit.
        shift: the guide's shift.
        drawn: the variable at the last of its rows, and 0 at its other rows.
    """

    low: Array
    high: Array
    shift: Array
    drawn: Array


class _Rows(NamedTuple):
    """The rows of a box but the last, each divided by its own entry.

    Attributes:
        linear: (rows, 1 or 2, r), each row followed by any slopes of its variable's guide.
    """

    linear: Array
    variable: Array
    closes: Array
    lower: Array
    upper: Array


def with_room(low: Array, high: Array) -> Limits:
    """Return the limits, or ±1 where their interval is empty. Such a point must get no weight."""
    return jnp.where(low < high, low, -1), jnp.where(low < high, high, 1)


def _in_turn(
    rows: _Rows, step: Callable[..., Path], free: Limits, entries: Array | None, given: PyTree
) -> Path:
    """Run `step` over the rows in order, and collect the path.

    `step` takes a row's part of `given`, its variable's limits so far, the sum of the earlier
    variables' terms in the row, and the guide's shift. A variable's limits start as `free`. What
    the earlier variables add to a whole block of rows is one matrix product.
    """
    (m, _, r), zero = rows.linear.shape, jnp.zeros_like(free[0])
    blocks = -(-m // _BLOCK)

    def within(carry: PyTree, each: PyTree) -> tuple[PyTree, tuple[Array, ...]]:
        (earlier, running, drawn), (place, before, couplings, closes, entry, given) = carry, each
        sums = before + product(couplings, drawn)
        path = step(given, earlier, sums[0], sums[1] if len(sums) > 1 else running)
        u = jnp.where(closes, path.drawn, 0)
        earlier = jnp.where(closes, free[0], path.low), jnp.where(closes, free[1], path.high)
        running = running if entry is None else running + entry * u
        return (earlier, running, jax.lax.dynamic_update_index_in_dim(drawn, u, place, 0)), path[:3]

    def block(carry: PyTree, each: PyTree) -> tuple[PyTree, Path]:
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
    """Return the guide's mean, and the two limits in standard deviations from it."""
    centre, scale = guide.centre + guide.gain * shift, 1 / guide.width
    return centre, *((x - centre) * scale for x in with_room(low, high))


def _free(like: Array) -> Limits:
    """Return limits that cut nothing off."""
    return jnp.full_like(like, -2 * far(like)), jnp.full_like(like, 2 * far(like))


def _variables(rows: _Rows, drawn: Array) -> Array:
    """Return the draws with a row for each variable, instead of one for each row of the box."""
    return jax.ops.segment_sum(drawn, rows.variable, rows.linear.shape[2], indices_are_sorted=True)


@jax.custom_jvp
def _path(rows: _Rows, guide: Guide) -> Path:
    """Draw each variable in turn from its guide, between its limits."""

    def step(given: PyTree, earlier: Limits, total: Array, shift: Array) -> Path:
        lower, upper, own = given
        low, high = jnp.maximum(earlier[0], lower - total), jnp.minimum(earlier[1], upper - total)
        centre, a, b = _standardized(own, low, high, shift)
        return Path(low, high, shift, centre + own.width * quantile(a, b, own.share))

    given = rows.lower, rows.upper, Guide(*guide[:4])
    return _in_turn(rows, step, _free(guide.share[0]), guide.entries, given)


@_path.defjvp
def _path_jvp(primals: tuple[_Rows, Guide], tangents: tuple[_Rows, Guide]) -> tuple[Path, Path]:
    """Differentiate `_path` by a second pass over the rows.

    That pass is linear, and its coefficients are computed for all rows at once. It takes half the
    time of differentiating the first pass automatically.
    """
    (rows, guide), (d_rows, d_guide), path = primals, tangents, _path(*primals)
    centre, a, b = _standardized(guide, *path[:3])
    z = jnp.where(rows.closes[:, None], (path.drawn - centre) / guide.width, jnp.clip(0, a, b))
    by_low, by_high = quantile_slopes(a, b, guide.share, z)
    by_centre = 1 - by_low - by_high
    # A limit may have been kept from an earlier row with the same variable.
    continued = ~jnp.roll(rows.closes, 1).at[0].set(True)[:, None]
    kept = [continued & (x == jnp.roll(x, 1, axis=0)) for x in (path.low, path.high)]

    # These changes come straight from the arguments, and not through earlier draws.
    sums = product(d_rows.linear, _variables(rows, path.drawn))
    shifted = sums[:, 1] if sums.shape[1] > 1 else jnp.zeros_like(z)
    if d_guide.entries is not None:
        shifted = jnp.cumsum(terms := d_guide.entries * path.drawn, axis=0) - terms
    moved = by_centre * (d_guide.centre + d_guide.gain * path.shift)
    moved += (z - by_low * a - by_high * b) * d_guide.width
    direct = d_rows.lower, d_rows.upper, sums[:, 0], shifted, moved

    def step(given: PyTree, earlier: Limits, total: Array, shift: Array) -> Path:
        (lower, upper, more, shifted, moved), kept, by = given
        low = jnp.where(kept[0], earlier[0], lower - (total + more))
        high = jnp.where(kept[1], earlier[1], upper - (total + more))
        shift += shifted
        return Path(low, high, shift, by[0] * low + by[1] * high + by[2] * shift + moved)

    given, zero = (direct, kept, (by_low, by_high, by_centre * guide.gain)), jnp.zeros_like(z[0])
    return path, _in_turn(rows, step, (zero, zero), guide.entries, given)


def sweep(box: Box, guide: Guide) -> tuple[Path, Limits]:
    """Draw all variables but the last. Return their path, and the limits of the last variable."""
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
    free = _free(total)
    low = jnp.where(rows.closes[-1], free[0], path.low[-1])
    high = jnp.where(rows.closes[-1], free[1], path.high[-1])
    return path, (jnp.maximum(low, lower[-1] - total), jnp.minimum(high, upper[-1] - total))


class _Points(NamedTuple):
    """Several scramblings of one Sobol net, side by side.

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
        """Return these coordinates of each point, in the form that `tails.quantile` takes."""
        first, second = jnp.moveaxis(self.seeds[dimensions], 1, 0)[..., None]
        words = sobol.scramble(self.net[dimensions][:, None], first, second)
        return sobol.as_fraction(words.reshape(len(dimensions), self.size), like.dtype)


def _crowded(shares: Array) -> tuple[Array, Array]:
    """Move uniform numbers towards both ends, and return them with the Jacobian of that map.

    The map x → 3x² − 2x³ smooths the integrand at the ends. In few dimensions the error then falls
    faster, and the points find mass that lies only in a tail.
    """
    end = jnp.abs(shares)
    return shares * end * (3 - 2 * end), 6 * end * (1 - end)


# Such a function takes the arrays that have derivatives, and the points. It returns for each point
# the log of its term in the numerator, and its term in the denominator.
_Weigh = Callable[[PyTree, _Points], tuple[Array, Array]]


class Average(NamedTuple):
    """An average over the points. The mean and its standard error are in units of exp(log_scale).

    Attributes:
        effective: the effective sample size of the numerator's weights.
    """

    log_scale: Array
    mean: Array
    error: Array
    effective: Array


class _Sums(NamedTuple):
    """Sums over the points of each scrambling, with the numerator in units of exp(log_scale).

    Attributes:
        above: the sum of the numerator's terms, and `squares` that of their squares.
        below: the sum of the denominator's terms.
        second: the sum of the squared residuals, and `fourth` that of their fourth powers.
    """

    log_scale: Array
    above: Array
    squares: Array
    below: Array
    second: Array
    fourth: Array


def _ratio(weigh: _Weigh, given: PyTree, points: _Points) -> tuple[Array, _Sums]:
    """Return the ratio of the two sums over these points, and the sums that give its error."""
    logs, below = (x.reshape(points.seeds.shape[2], -1) for x in weigh(given, points))
    top = jnp.maximum(stop_gradient(logs).max(), jnp.finfo(logs.dtype).min)
    above = jnp.exp(logs - top)
    ratio = above.sum() / below.sum()
    misses = (above - ratio * below) ** 2
    parts = above, above**2, below, misses, misses**2
    return ratio, stop_gradient(_Sums(top, *(x.sum(axis=1) for x in parts)))


_lean_ratio = jax.custom_jvp(_ratio, nondiff_argnums=(0,))


@_lean_ratio.defjvp
def _lean_ratio_jvp(weigh: _Weigh, primals: PyTree, tangents: PyTree) -> PyTree:
    """Take the gradient at once, so that the backward pass stores it instead of all the points."""
    ratio = functools.partial(_ratio, weigh)
    (value, sums), slopes = jax.value_and_grad(ratio, has_aux=True, allow_int=True)(*primals)
    pairs = zip(jax.tree.leaves(slopes), jax.tree.leaves(tangents[0]), strict=True)
    change = sum(jnp.sum(slope * dx) for slope, dx in pairs if dx.dtype != jax.dtypes.float0)
    return (value, sums), (change, jax.tree.map(jnp.zeros_like, sums))


def _average(weigh: _Weigh, given: PyTree, key: PRNGKeyArray, net: Array, rows: int) -> Average:
    """Estimate a ratio of two averages from `REPLICATES` scramblings of the net.

    `rows` is the number of rows in a sweep, which sets how many scramblings fit in memory at once.
    """
    groups = 1
    while groups < REPLICATES and rows * net.shape[1] * REPLICATES > groups * _DRAWS_AT_ONCE:
        groups *= 2
    seeds = jax.random.bits(key, (groups, len(net), 2, REPLICATES // groups), jnp.uint32)
    ratios, sums = jax.lax.map(lambda x: _lean_ratio(weigh, given, _Points(net, x)), seeds)
    top = sums.log_scale.max()
    scales = jnp.exp(sums.log_scale - top)
    above, mean = scales[:, None] * sums.above, jnp.mean(scales * ratios)
    misses = (above - stop_gradient(mean) * sums.below) / sums.below.mean()
    squares, second, fourth = (
        jnp.sum(scales[:, None] ** power * x)
        for x, power in ((sums.squares, 2), (sums.second, 2), (sums.fourth, 4))
    )
    # If a few points make most of the scatter, there are larger weights that no point has met.
    few = fourth / jnp.maximum(second**2, jnp.finfo(second.dtype).tiny)
    error = misses.std(ddof=1) / REPLICATES**0.5 * (1 + _HEAVY_TAIL * few)
    return Average(top, mean, error, above.sum() ** 2 / jnp.maximum(squares, 1))


class _Guides(NamedTuple):
    """The two guides of `mass_inside`.

    Under the narrow guide, variable k has the mean near[k] + slopes[k]·u and the standard deviation
    width[k]. Under the wide guide, it has the mean wide[k] and the standard deviation 1.
    """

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
    """Solve for dR·R⁻¹, the upper triangle that differs from Qᵀ·dA·R⁻¹ by a skew matrix."""
    upper = _triangle(primals[0])
    q, moved = (solve_triangular(upper, x.T, trans=1) for x in (*primals, *tangents))
    turned = product(q, moved.T)
    return upper, product(jnp.triu(turned) + jnp.tril(turned, -1).T, upper)


def _guides(ordered: OrderedBox) -> _Guides:
    """Return the two guides, from EP's Gaussian for each variable given the earlier ones.

    The sites of a variable's own rows are taken out, since its limits are imposed exactly.
    """
    box, sites, own, r = ordered.box, ordered.sites, ordered.box.own, len(ordered.mean)
    weighted = jnp.sqrt(sites.precision)[:, None] * box.rows
    upper = _triangle(jnp.vstack([weighted, jnp.eye(r, dtype=own.dtype)])[:, ::-1])
    # This Newton step is nearly 0. It gives the mean its derivative.
    residual = product(sites.slope(product(box.rows, ordered.mean)), box.rows) - ordered.mean
    mean = ordered.mean + cho_solve((upper, False), residual[::-1])[::-1]

    def of_own_rows(x: Array) -> Array:
        return jax.ops.segment_sum(x, box.variable, r, indices_are_sorted=True)

    root = upper[::-1, ::-1]
    own_sites = of_own_rows((sites.precision * own)[:, None] * box.rows)
    precision = jnp.diag(root)[:, None] * root - own_sites
    force = of_own_rows(own * sites.slope(product(box.rows, mean)))
    variance = 1 / jnp.maximum(jnp.diag(precision), 1)
    slopes = -variance[:, None] * jnp.tril(precision, -1)
    near = mean - product(slopes, mean) - variance * force
    return _Guides(near, slopes, jnp.sqrt(variance), mean - force)


def _weigh_inside(given: tuple[Box, _Guides], points: _Points) -> tuple[Array, Array]:
    """Return each point's log importance weight under the mixture of the two guides.

    The denominator's term is the narrow guide's responsibility for the point, and the numerator's
    has that factor too. Dividing by its mean takes out the noise that the wide guide's points would
    add.
    """
    (box, guides), size = given, points.net.shape[1]
    is_wide = jnp.arange(points.size) % size >= round((1 - _WIDE) * size)
    k, closes = box.variable[:-1], box.closes[:-1]
    shares, volume = points.shares(k, box.rows), jnp.ones(points.size, box.rows.dtype)
    if len(guides.near) - 1 <= _MOST_CROWDED:
        shares, weights = _crowded(shares)
        volume = jnp.prod(weights, axis=0, where=closes[:, None])
    near, wide, width = (x[k, None] for x in (guides.near, guides.wide, guides.width))
    pairs = (wide, near), (1, width), (0, jnp.ones_like(width))
    centres, widths, gains = (jnp.where(is_wide[None], x, y) for x, y in pairs)
    path, last = sweep(box, Guide(shares, centres, widths, gains, guides.slopes[k]))

    def log_weight(centre: Array, width: Array) -> Array:
        """Return the log of the standard normal's density over a guide's, for the path."""
        a, b, z = ((x - centre) * (1 / width) for x in (*with_room(*path[:2]), path.drawn))
        terms = log_mass(a, b) + jnp.log(width) + (z - path.drawn) * (z + path.drawn) / 2
        return product(closes.astype(terms.dtype), terms)

    logs = log_weight(near + path.shift, width), log_weight(wide, jnp.ones_like(width))
    log_share = jax.nn.log_sigmoid(logs[1] - logs[0] + math.log(1 / _WIDE - 1)) + jnp.log(volume)
    alive = jnp.all(path.low < path.high, axis=0) & (last[0] < last[1])
    return jnp.where(alive, logs[0] + log_mass(*with_room(*last)) + log_share, -jnp.inf), jnp.exp(
        log_share
    )


def mass_inside(ordered: OrderedBox, key: PRNGKeyArray, net: Array) -> Average:
    """Estimate the probability of the box."""
    return _average(_weigh_inside, (ordered.box, _guides(ordered)), key, net, len(ordered.order))


def distances(lower: Array, upper: Array) -> Array:
    """Return the signed distances of the lower walls and then the upper ones, counted outwards."""
    return jnp.minimum(jnp.concatenate([-lower, upper], axis=-1), _FARTHEST)


def _pick_wall(logs: Array, share: Array) -> tuple[Array, Array]:
    """Pick a wall for each point, given the log mass beyond each, and return it with its weight.

    The chances go roughly as the roots of the masses, so light walls get extra points.
    """
    chances = jax.nn.softmax(floored(logs, 1) / 2)
    ends = jnp.cumsum(chances)
    x = jnp.minimum(share + 0.5, 1 - jnp.finfo(share.dtype).eps)
    wall = jnp.searchsorted(ends / ends[-1], x, side="right")
    return wall, jax.nn.softmax(logs)[wall] / chances[wall]


def _bridge(box: Box, row: Array, beyond: Array, shares: Array) -> tuple[Guide, Array, Array]:
    """Return the guide that conditions each variable on a point's row having the value `beyond`.

    Also return that row's entries, and which variables come before the row's own.
    """
    k, columns = box.variable[:-1], box.rows.T
    after = jnp.pad(jnp.cumsum(columns[:0:-1] ** 2, axis=0)[::-1], ((0, 1), (0, 0)))[k][:, row]
    earlier = box.closes[:-1, None] & (k[:, None] < box.variable[row][None]) & (after > 0)
    entries, after = jnp.where(earlier, columns[k][:, row], 0), jnp.where(earlier, after, 1)
    gain, width = (x / (after + entries**2) for x in (entries, after))
    guide = Guide(shares, gain * beyond[None], jnp.sqrt(width), -gain, entries=entries)
    return guide, entries, earlier


def _limits_before(box: Box, path: Path, row: Array) -> tuple[Array, Array]:
    """Return the limits that earlier rows put on the variable of each point's row."""
    rows, reach = jnp.arange(len(path.low), dtype=row.dtype), far(path.low)
    shared = ~box.closes[:-1, None] & (rows[:, None] + 1 == row[None])
    low, high = (jnp.sum(x, axis=0, where=shared) for x in path[:2])
    return jnp.where(shared.any(axis=0), low, -reach), jnp.where(shared.any(axis=0), high, reach)


def _weigh_outside(given: tuple[Box, Array], points: _Points) -> tuple[Array, Array]:
    """Return each point's log weighted chance that no row before its wall is broken.

    The denominator's term is the weight alone, whose mean is 1.
    """
    (box, logs), m = given, len(given[0].lower)
    shares = points.shares(jnp.concatenate([jnp.int32([0, 1]), box.variable[:-1] + 2]), logs)
    (wall, weight), (share, volume) = _pick_wall(logs, shares[0]), _crowded(shares[1])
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
    """Estimate the mass outside the box.

    Return it with its standard error, and the sum of the masses beyond the walls that were sampled.
    """
    m, logs = len(box.lower), log_cdf(-distances(box.lower, box.upper))
    first = jnp.arange(2 * m) % m == 0  # The first row's walls are exact, with no earlier row.
    found = _average(_weigh_outside, (box, jnp.where(first, -(_FARTHEST**2), logs)), key, net, m)
    sampled = jnp.sum(jnp.exp(logs), where=~first)
    scale = sampled * jnp.exp(found.log_scale)
    return jnp.sum(jnp.exp(logs), where=first) + scale * found.mean, scale * found.error, sampled
