"""The mass outside a box, which keeps its relative accuracy however small it is.

It is the sum over the walls of the mass beyond each, times the chance that no earlier row is then
broken. A point picks a wall and a value beyond it. The earlier variables are drawn given that
value, each between its own walls.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxsl.inference.patterns import product
from jaxsl.normal.average import Points, average, crowded
from jaxsl.normal.box import Box, coarse
from jaxsl.normal.sweep import Guide, Path, sweep, with_room
from jaxsl.numerics.interval import far, log_mass, quantile
from jaxsl.numerics.tails import log_cdf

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


def _weigh(given: tuple[Box, Array], points: Points) -> tuple[Array, Array]:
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
    found = average(_weigh, (box, jnp.where(first, -(_FARTHEST**2), logs)), key, net, m)
    sampled = jnp.sum(jnp.exp(logs), where=~first)
    scale = sampled * jnp.exp(found.log_scale)
    return jnp.sum(jnp.exp(logs), where=first) + scale * found.mean, scale * found.error, sampled
