"""Straight flights in a chart, with exact bounces off its walls.

On the sphere, an edge κ of the factor is the cone x·v = κ‖v‖/√N. A straight line projects to a
great circle, so the cone is met where `collision` says. At κ = 0, and off the sphere, it is a
plane, and a bounce costs O(M + N).

Hard walls have one side. A chain that is beyond one is turned whenever it moves further out, so it
finds its way to a solution.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsl.numerics.fixed_point import in_blocks
from jaxsl.sampling.mcmc.collision import falling_to, most_urgent
from jaxsl.sampling.mcmc.whitened.chart import Chart
from jaxsl.sampling.mcmc.whitened.walls import Walls

_TINY = 1e-30
# A move that needs more bounces than this many for each weight and wall to cross is refused.
_MOST_BOUNCES = 20


class Flight(NamedTuple):
    """One chain in motion."""

    position: Float[Array, " n"]
    velocity: Float[Array, " n"]
    heights: Float[Array, " walls"]  # rows·position, over the levels if the walls are flat
    rates: Float[Array, " walls"]  # rows·velocity
    sides: Float[Array, " walls"] | None  # +1 above a wall and −1 below, if some can be crossed
    remaining: Float[Array, ""]  # time
    allowance: Int[Array, ""]  # bounces


def launch(chart: Chart, u: Float[Array, " n"], velocity: Float[Array, " n"]) -> Flight:
    """A chain that is about to move."""
    walls, heights, sides = chart.walls, u[:0], None
    if walls is not None:
        heights = walls.forward(u)
        gaps = heights - walls.levels * (1 if walls.flat else jnp.sqrt(chart.dot(u, u)))
        heights = gaps if walls.flat else heights
        if walls.jumps is not None:
            sides = jnp.where((gaps >= 0) | jnp.isinf(walls.jumps), 1, -jnp.ones_like(gaps))
    bounces = jnp.int32(_MOST_BOUNCES * (u.size + (10 if sides is None else sides.size)))
    return Flight(u, velocity, heights, heights, sides, jnp.float32(0), bounces)


def _side(flight: Flight, where: Any) -> Any:
    return 1 if flight.sides is None else flight.sides[where]


def _next_plane(flight: Flight) -> tuple[Array, Array]:
    """The wall that is met first, and when."""

    def urgency_at(where: Any) -> Array:
        side = _side(flight, where)
        return -side * flight.rates[where] / jnp.maximum(side * flight.heights[where], _TINY)

    index, most = most_urgent(urgency_at, flight.heights.size)
    return index, jnp.where(most > 0, 1 / most, jnp.inf)


def _next_cone(chart: Chart, walls: Walls, flight: Flight) -> tuple[Array, Array]:
    u = flight.position
    square = chart.dot(u, u)
    growth = chart.dot(u, flight.velocity) / square
    across = flight.velocity - growth * u
    radius, speed = jnp.sqrt(square), jnp.sqrt(chart.dot(across, across)) + _TINY

    def urgency_at(where: Any) -> Array:
        height, side = flight.heights[where], _side(flight, where)
        rate = (flight.rates[where] - growth * height) * (1 / speed)
        return falling_to(side * walls.levels[where], side * height * (1 / radius), side * rate)

    index, most = most_urgent(urgency_at, flight.heights.size)
    # After a time t the direction has turned by θ, with tan θ = speed·t/(radius·(1 + growth·t)).
    inverse = speed / radius * (most - 1 / most) / 2 - growth
    return index, jnp.where((most > 0) & (inverse > 0), 1 / inverse, jnp.inf)


def _bounce(chart: Chart, walls: Walls, flight: Flight) -> Flight:
    """Move one chain to its next wall and turn it there, or to the end of its time."""
    index, time = _next_plane(flight) if walls.flat else _next_cone(chart, walls, flight)
    limit = jnp.where(flight.allowance > 0, flight.remaining, 0)
    hit, time = time < limit, jnp.minimum(time, limit)
    u, sides = flight.position + time * flight.velocity, flight.sides
    normal, rate = walls.normal(index, u.size), flight.rates[index]
    if not walls.flat:
        height = flight.heights[index] + time * rate
        normal -= height / (u.size * chart.dot(u, u)) * chart.scales**2 * u
        rate = jnp.sum(normal * flight.velocity)
    size, new_rate = jnp.sum(normal**2) + _TINY, -rate
    if sides is not None and walls.jumps is not None:
        square = rate**2 - 2 * sides[index] * walls.jumps[index] * size
        crosses = hit & (square > 0)
        new_rate = jnp.where(crosses, jnp.sign(rate) * jnp.sqrt(jnp.maximum(square, 0)), -rate)
        sides = sides.at[index].set(jnp.where(crosses, -sides[index], sides[index]))
    kick = jnp.where(hit, (new_rate - rate) / size, 0)
    velocity = flight.velocity + kick * normal
    return Flight(
        u,
        velocity,
        flight.heights + time * flight.rates,
        walls.forward(velocity) if walls.gram is None else flight.rates + kick * walls.gram[index],
        sides,
        flight.remaining - time,
        flight.allowance - hit.astype(jnp.int32),
    )


def fly(chart: Chart, flights: Flight, closing: Any = 0) -> Flight:
    """Take a batch to the end of its time. A chain whose allowance runs out stops short.

    Flat walls may move inwards, each at its speed in `closing`.
    """
    walls = chart.walls
    if walls is None:
        position = flights.position + flights.remaining[:, None] * flights.velocity
        return flights._replace(position=position, remaining=0 * flights.remaining)
    return in_blocks(
        jax.vmap(lambda flight: _bounce(chart, walls, flight)),
        lambda now: jnp.any((now.remaining > 0) & (now.allowance > 0)),
        flights._replace(rates=jax.vmap(lambda v: walls.forward(v) - closing)(flights.velocity)),
        2**30,
    )
