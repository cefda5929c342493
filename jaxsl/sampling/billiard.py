"""Motion along great circles of the sphere, with exact bounces off the constraints.

On w cos θ + v sin θ each stability is a sinusoid in θ, so the angle at which it meets an edge
solves a quadratic in tan(θ/2). This is the exact Hamiltonian flow of Pakman and Paninski (arXiv
1208.4118), on the sphere. At a finite jump of the factor the motion refracts, if it has the energy.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsl.models.factor import Factor, panels
from jaxsl.models.parameters import Parameter
from jaxsl.numerics.fixed_point import iterate
from jaxsl.sampling.patterns import Patterns, product

# The Gram matrix turns a bounce from O(MN) into O(M + N). It is kept if it has at most this many
# entries, which is 2 GB.
GRAM_ENTRIES = 500_000_000
# On a CPU, chains bounce in groups with about this many stabilities and weights in all.
_CACHED_ENTRIES = 330_000
# One step turns through at most this angle, which keeps its cosine away from 0.
_LONGEST_TURN = 0.8


class Table(eqx.Module):
    """The patterns as walls, with their Gram matrix if it fits."""

    patterns: Patterns
    gram: Float[Array, "m m"] | None

    def __init__(self, patterns: Patterns) -> None:
        self.patterns = patterns
        self.gram = _gram(patterns) if patterns.signs.size**2 <= GRAM_ENTRIES else None

    def wall(self, index: Array) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
        """One signed pattern, and its products with all of them."""
        row = self.patterns.signs[index] * self.patterns.matrix[index]
        return row, self.patterns.forward(row) if self.gram is None else self.gram[index]


@eqx.filter_jit
def _gram(patterns: Patterns) -> Float[Array, "m m"]:
    signed = patterns.signs[:, None] * patterns.matrix
    return product(signed, signed.T)


class Motion(NamedTuple):
    """One chain in flight. ‖w‖² = ‖v‖² = N, and w ⊥ v."""

    w: Float[Array, " n"]
    v: Float[Array, " n"]
    speed: Float[Array, ""]  # dθ/dt
    s: Float[Array, " m"]  # X w
    r: Float[Array, " m"]  # X v
    cells: Array  # which panel of the factor each stability is in; () if there is only one
    remaining: Float[Array, ""]  # time


def _walls(factor: Factor) -> tuple[Parameter, ...]:
    """The edges that motion stops at. A factor with a slope leaves its breaks to Metropolis."""
    lower, *breaks, upper = panels(factor)
    return (lower, *breaks, upper) if factor._piecewise_flat else (lower, upper)


def _urgency(s: Array, r: Array, edge: Array) -> Array:
    """1/tan(θ/2) for the first angle at which s falls to the edge; 0 or less if that is after π."""
    gap, total = jnp.maximum(s - edge, 0), s + edge
    square = r * r + gap * total
    root = jnp.sqrt(jnp.maximum(square, 0))
    falling = r < 0  # the two forms of the root, each free of cancellation on its side
    urgency = jnp.where(falling, root - r, total) / (jnp.where(falling, gap, root + r) + 1e-30)
    return jnp.where(square > 0, urgency, 0)


def _next_wall(factor: Factor, motion: Motion) -> tuple[Array, Array]:
    """The index of the next pattern to meet an edge, and its `_urgency`."""
    walls, urgency = _walls(factor), jnp.zeros_like(motion.s)
    for k, edge in enumerate(walls):
        for side, cell in ((1, k), (-1, k - 1)):
            if edge is not None and 0 <= cell < len(walls) - 1:
                found = _urgency(side * motion.s, side * motion.r, side * edge)
                urgency = jnp.maximum(
                    urgency, found if len(walls) == 2 else jnp.where(motion.cells == cell, found, 0)
                )
    # Two plain reductions are several times faster than argmax on a CPU.
    most, index = jnp.max(urgency), jnp.arange(urgency.size, dtype=urgency.dtype)
    return jnp.max(jnp.where(urgency == most, index, 0)).astype(jnp.int32), most


def _barrier(factor: Factor, cell: Array, upwards: Array) -> Array:
    """The energy that it takes to leave a panel in this direction."""
    walls = _walls(factor)
    jumps = [
        jnp.diff(-factor.log_weight(edge + jnp.array([-1e-3, 1e-3], jnp.float32)))[0]
        for edge in walls[1:-1]
    ]
    return jnp.where(
        upwards, jnp.array([*jumps, jnp.inf])[cell], -jnp.array([-jnp.inf, *jumps])[cell]
    )


def _bounce(factor: Factor, table: Table, motion: Motion) -> Motion:
    """Move one chain to its next edge and turn it there, or to the end of its time."""
    n = motion.w.size
    index, urgency = _next_wall(factor, motion)
    angle, left = 2 * jnp.arctan2(1.0, urgency), motion.remaining * motion.speed
    hit = angle < jnp.minimum(left, _LONGEST_TURN)
    angle = jnp.minimum(angle, jnp.minimum(left, _LONGEST_TURN))
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    secant = 1 / cos

    def turn(x: Array, rate: Array) -> tuple[Array, Array]:
        # The new rate is made from the new position, so that both are updated without a copy.
        x = cos * x + sin * rate
        return x, secant * (rate - sin * x)

    (w, v), (s, r) = turn(motion.w, motion.v), turn(motion.s, motion.r)

    row, products = table.wall(index)
    here, rate = turn(motion.s[index], motion.r[index])
    normal = jnp.maximum(table.patterns.norms[index] - here**2 / n, 1e-30)  # ‖row − (s/N)·w‖²
    new_rate, cells, growth = -rate, motion.cells, jnp.ones_like(rate)
    if cells.ndim:
        square = rate**2 - 2 * _barrier(factor, cells[index], rate > 0) * normal / motion.speed**2
        crosses = hit & (square > 0)
        new_rate = jnp.where(crosses, jnp.sign(rate) * jnp.sqrt(jnp.maximum(square, 0)), -rate)
        cells = cells.at[index].add(jnp.where(crosses, jnp.sign(rate), 0).astype(cells.dtype))
        growth = jnp.sqrt(1 + (new_rate**2 - rate**2) / (normal * n))
    kick = jnp.where(hit, (new_rate - rate) / normal, 0)
    v, r = (
        (v + kick * (row - here / n * w)) / growth,
        (r + kick * (products - here / n * s)) / growth,
    )
    remaining = jnp.where(angle < left, motion.remaining - angle / motion.speed, 0)
    return Motion(w, v, motion.speed * growth, s, r, cells, remaining)


def _in_groups(fly: Callable[[Motion], Motion], motion: Motion, table: Table) -> Motion:
    """`fly`, on as many chains at a time as stay in a CPU's cache. It changes no result."""
    chains = len(motion.w)
    groups = min(chains, round(chains * sum(table.patterns.shape) / _CACHED_ENTRIES))
    if groups < 2 or table.gram is None or [d.platform for d in jax.devices()] != ["cpu"]:
        return fly(motion)
    size = math.ceil(chains / groups)
    index = np.resize(np.arange(chains), (math.ceil(chains / size), size))
    flown = jax.lax.map(fly, jax.tree.map(lambda x: x[index], motion))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:chains], flown)


def glide(
    factor: Factor,
    table: Table,
    weights: Float[Array, "chains n"],
    velocities: Float[Array, "chains n"],
    times: Float[Array, " chains"],
    most_bounces: int,
) -> tuple[Float[Array, "chains n"], Float[Array, "chains n"], Bool[Array, " chains"]]:
    """The weights and the velocities after the given times, and which chains got that far."""

    def launch(w: Array, velocity: Array, time: Array) -> Motion:
        speed = jnp.sqrt(jnp.mean(velocity**2)) + 1e-30
        s, inner = table.patterns.forward(w), _walls(factor)[1:-1]
        cells: Any = sum(((s >= edge).astype(jnp.int32) for edge in inner), jnp.int32(0))
        return Motion(
            w, velocity / speed, speed, s, table.patterns.forward(velocity / speed), cells, time
        )

    def fly(motion: Motion) -> Motion:
        bounce = jax.vmap(lambda motion: _bounce(factor, table, motion))
        return iterate(
            bounce, lambda now, _: ~jnp.any(now.remaining > 0), motion, most_bounces
        ).state

    motion = _in_groups(fly, jax.vmap(launch)(weights, velocities, times), table)
    return motion.w, motion.v * motion.speed[:, None], motion.remaining == 0
