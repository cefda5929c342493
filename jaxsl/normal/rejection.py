"""Rejection from a box with minimax tilting (Botev, arXiv 1603.04166).

A proposal draws each variable between its walls, from a unit normal about a tilt. The log mass
between a row's walls is concave in the shift that the earlier variables give it, so it lies below
any of its tangents. The tilt cancels the tangents' slopes. Any tangents thus bound the weights, and
Newton's method only lowers the bound.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxsl.inference.patterns import product
from jaxsl.normal.box import Box, Ordered, square
from jaxsl.normal.sweep import Guide, sweep, with_room
from jaxsl.numerics.interval import far, log_mass, moments, quantile
from jaxsl.numerics.sobol import as_share

_MOST_STEPS, _TOLERANCE = 40, 1e-3
# It gives up once it has made so many proposals for each that it accepted, and for a few more.
_MOST_TRIES, _GRACE = 500, 32


class _Tangents(NamedTuple):
    """At these shifts of the pivots' rows. `step` is Newton's, and `gain` what it should give."""

    shifts: Array
    tilt: Array
    bound: Array
    step: Array
    gain: Array


def _lowest(found: Ordered) -> _Tangents:
    """Rows that are not pivots only lower the weights, so the bound can leave them out."""
    box, triangle = found.box, square(found.box.rows, found.pivots)
    own, unit = jnp.diag(triangle), jnp.eye(len(triangle), dtype=triangle.dtype)
    lower, upper, force = (
        x.at[found.pivots].get(mode="fill", fill_value=filler)
        for x, filler in ((box.lower, -far(own)), (box.upper, far(own)), (found.sites.force, 0))
    )
    lower, upper, scaled = lower / own, upper / own, triangle / own[:, None]
    products = product(scaled, scaled.T)

    def at(shifts: Array) -> _Tangents:
        slopes, variances = moments(lower - shifts, upper - shifts)
        tilt = product(slopes, scaled - unit)
        bound = jnp.sum(
            log_mass(lower - shifts, upper - shifts) + slopes * (tilt - shifts) + tilt**2 / 2
        )
        miss = product(products - unit, slopes) - shifts
        step = jnp.linalg.solve(jnp.diag(variances) + products * (1 - variances)[None], miss)
        return _Tangents(shifts, tilt, bound, step, product(miss, (1 - variances) * step))

    def descend(state: tuple[int, _Tangents]) -> tuple[int, _Tangents]:
        done, now = state
        trial, halved = at(now.shifts + now.step), now._replace(step=now.step / 2)
        return done + 1, jax.tree.map(
            lambda x, y: jnp.where(trial.bound < now.bound, x, y), trial, halved
        )

    start = 0, at(product(products - unit, own * force))
    return jax.lax.while_loop(
        lambda state: (state[0] < _MOST_STEPS) & (state[1].gain > _TOLERANCE), descend, start
    )[1]


def proposals(draws: int) -> int:
    """How many are made at once."""
    return int(2 ** min(max(math.ceil(math.log2(draws)) + 1, 6), 12))


def _propose(key: PRNGKeyArray, box: Box, tilt: Array, size: int) -> tuple[Array, Array]:
    """The log weights, and the proposals (r, size)."""
    shares = as_share(jax.random.bits(key, (len(tilt), size), jnp.uint32), tilt.dtype)
    shares, centre = shares[box.variable], jnp.tile(tilt[box.variable, None], size)
    ones = jnp.ones_like(shares[:-1])
    path, last = sweep(box, Guide(shares[:-1], centre[:-1], ones, 0 * ones))
    low, high = (jnp.vstack([x, y]) - centre for x, y in zip(path, last, strict=False))
    a, b = with_room(low, high)
    drawn = jnp.vstack([path.drawn, centre[-1] + quantile(a[-1], b[-1], shares[-1])])
    logs = product(box.closes.astype(a.dtype), log_mass(a, b) + centre * (centre / 2 - drawn))
    u = jax.ops.segment_sum(drawn, box.variable, len(tilt))
    return jnp.where(jnp.all(low < high, axis=0), logs, -jnp.inf), u


def by_rejection(key: PRNGKeyArray, found: Ordered, draws: int) -> tuple[Array, Array]:
    """Draws of the variables, and how many it got before it gave up. The others are NaN."""
    tangents, size, dtype = _lowest(found), proposals(draws), found.mean.dtype

    def more(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u, filled, rounds = state
        first, second = jax.random.split(jax.random.fold_in(key, rounds))
        logs, proposed = _propose(first, found.box, tangents.tilt, size)
        accepted = logs + jax.random.exponential(second, (size,), dtype) > tangents.bound
        counts = filled + jnp.cumsum(accepted, dtype=jnp.int32)
        u = u.at[jnp.where(accepted, counts - 1, draws)].set(proposed.T, mode="drop")
        return u, counts[-1], rounds + 1

    def going(state: tuple[Array, Array, Array]) -> Array:
        _, filled, rounds = state
        allowed = (filled + _GRACE).astype(dtype) * (_MOST_TRIES / size)
        return (filled < draws) & (rounds.astype(dtype) < allowed)

    start = jnp.full((draws, len(found.mean)), jnp.nan, dtype), jnp.int32(0), jnp.int32(0)
    u, filled, _ = jax.lax.while_loop(going, more, start)
    return u, filled
