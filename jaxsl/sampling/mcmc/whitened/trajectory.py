"""Straight motion in the whitened coordinates, with exact bounces off the walls.

On the sphere, an edge κ of the factor is the cone x·v = κ‖v‖/√N. A straight line projects to a
great circle, so the cone is met where `collision` says. At κ = 0, and off the sphere, it is a
plane, and a bounce costs O(M + N).

Hard walls have one side. A chain that is beyond one is turned whenever it moves further out, so it
finds its way to a solution.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsl.numerics.loops import in_blocks
from jaxsl.sampling.mcmc.collision import Where, falling_to, soonest
from jaxsl.sampling.mcmc.whitened.preconditioner import Preconditioner
from jaxsl.sampling.mcmc.whitened.walls import Walls

_TINY = 1e-30
# A move that needs more bounces than this many for each weight and wall to cross is refused.
_MOST_BOUNCES = 20


class Motion(NamedTuple):
    """One chain in motion."""

    position: Float[Array, " n"]
    velocity: Float[Array, " n"]
    heights: Float[Array, " walls"]  # rows·position, over the levels if the walls are flat
    rates: Float[Array, " walls"]  # rows·velocity
    sides: Float[Array, " walls"] | None  # +1 above a wall and −1 below, if some can be crossed
    remaining: Float[Array, ""]  # time
    bounces: Int[Array, ""]  # that it may still make


def launch(
    preconditioner: Preconditioner,
    walls: Walls | None,
    u: Float[Array, " n"],
    velocity: Float[Array, " n"],
) -> Motion:
    """A chain that is about to move."""
    heights, sides = u[:0], None
    if walls is not None:
        heights = walls.forward(u)
        gaps = heights - walls.levels * (1 if walls.flat else preconditioner.radius(u))
        heights = gaps if walls.flat else heights
        if walls.jumps is not None:
            sides = jnp.where((gaps >= 0) | jnp.isinf(walls.jumps), 1, -jnp.ones_like(gaps))
    bounces = jnp.int32(_MOST_BOUNCES * (u.size + (10 if sides is None else sides.size)))
    return Motion(u, velocity, heights, heights, sides, jnp.float32(0), bounces)


def _side(motion: Motion, where: Where) -> Array | int:
    return 1 if motion.sides is None else motion.sides[where]


def _next_plane(motion: Motion) -> tuple[Array, Array]:
    """The wall that is met first, and when."""

    def inverse_time_at(where: Where) -> Array:
        side = _side(motion, where)
        return -side * motion.rates[where] / jnp.maximum(side * motion.heights[where], _TINY)

    index, most = soonest(inverse_time_at, motion.heights.size)
    return index, jnp.where(most > 0, 1 / most, jnp.inf)


def _next_cone(preconditioner: Preconditioner, walls: Walls, motion: Motion) -> tuple[Array, Array]:
    u = motion.position
    square = preconditioner.dot(u, u)
    growth = preconditioner.dot(u, motion.velocity) / square
    across = motion.velocity - growth * u
    radius, speed = jnp.sqrt(square), jnp.sqrt(preconditioner.dot(across, across)) + _TINY

    def inverse_time_at(where: Where) -> Array:
        height, side = motion.heights[where], _side(motion, where)
        rate = (motion.rates[where] - growth * height) * (1 / speed)
        return falling_to(side * walls.levels[where], side * height * (1 / radius), side * rate)

    index, most = soonest(inverse_time_at, motion.heights.size)
    # After a time t the direction has turned by θ, with tan θ = speed·t/(radius·(1 + growth·t)).
    inverse = speed / radius * (most - 1 / most) / 2 - growth
    return index, jnp.where((most > 0) & (inverse > 0), 1 / inverse, jnp.inf)


def _bounce(preconditioner: Preconditioner, walls: Walls, motion: Motion) -> Motion:
    """Move one chain to its next wall and turn it there, or to the end of its time."""
    index, time = _next_plane(motion) if walls.flat else _next_cone(preconditioner, walls, motion)
    limit = jnp.where(motion.bounces > 0, motion.remaining, 0)
    hit, time = time < limit, jnp.minimum(time, limit)
    u, sides = motion.position + time * motion.velocity, motion.sides
    normal, rate = walls.normal(index, u.size), motion.rates[index]
    if not walls.flat:
        height = motion.heights[index] + time * rate
        normal -= height / (u.size * preconditioner.dot(u, u)) * preconditioner.scales**2 * u
        rate = jnp.sum(normal * motion.velocity)
    size, new_rate = jnp.sum(normal**2) + _TINY, -rate
    if sides is not None and walls.jumps is not None:
        square = rate**2 - 2 * sides[index] * walls.jumps[index] * size
        crosses = hit & (square > 0)
        new_rate = jnp.where(crosses, jnp.sign(rate) * jnp.sqrt(jnp.maximum(square, 0)), -rate)
        sides = sides.at[index].set(jnp.where(crosses, -sides[index], sides[index]))
    kick = jnp.where(hit, (new_rate - rate) / size, 0)
    velocity = motion.velocity + kick * normal
    return Motion(
        u,
        velocity,
        motion.heights + time * motion.rates,
        walls.forward(velocity) if walls.gram is None else motion.rates + kick * walls.gram[index],
        sides,
        motion.remaining - time,
        motion.bounces - hit.astype(jnp.int32),
    )


def flow(
    preconditioner: Preconditioner,
    walls: Walls | None,
    closing: Array | float,
    motion: Motion,
    times: Array,
) -> tuple[Motion, Bool[Array, " chains"]]:
    """Move each chain for its time, and say which got that far before their bounces ran out.

    Flat walls may move inwards, each at its speed in `closing`.
    """
    if walls is None:
        return motion._replace(
            position=motion.position + times[:, None] * motion.velocity
        ), times >= 0
    rates = jax.vmap(lambda v: walls.forward(v) - closing)(motion.velocity)
    end = in_blocks(
        jax.vmap(lambda one: _bounce(preconditioner, walls, one)),
        lambda now: jnp.any((now.remaining > 0) & (now.bounces > 0)),
        motion._replace(rates=rates, remaining=times),
        2**30,
    )
    return end, end.remaining == 0
