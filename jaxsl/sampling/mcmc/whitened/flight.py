"""Straight flights in a chart, with exact bounces off the constraints.

An edge κ of the factor is the cone x·v = κ‖v‖/√N. A straight line projects to a great circle, so
the cone is met where `collision` says. At κ = 0 it is a plane, and a bounce costs O(M + N).

Walls have one side. A chain that is beyond one is turned whenever it moves further out, so it
finds its way to a solution.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxsl.models.factor import Factor
from jaxsl.sampling.mcmc.collision import barrier, has_walls, most_urgent, urgency, wall_edges
from jaxsl.sampling.mcmc.whitened.chart import Chart

_TINY = 1e-30


class Flight(NamedTuple):
    """One chain in motion."""

    position: Float[Array, " n"]
    velocity: Float[Array, " n"]
    heights: Float[Array, " walls"]  # rows·position
    rates: Float[Array, " walls"]  # rows·velocity
    cells: Array  # see `cells_of`
    remaining: Float[Array, ""]  # time
    allowance: Int[Array, ""]  # bounces


def _next_plane(factor: Factor, flight: Flight) -> tuple[Array, Array]:
    """The wall that is met first, and when."""
    above = next(k for k, edge in enumerate(wall_edges(factor)) if edge is not None)

    def urgency_at(where: Any) -> Array:
        side = (flight.cells[where] if flight.cells.ndim else 0) == above
        height, rate = (
            jnp.where(side, x[where], -x[where]) for x in (flight.heights, flight.rates)
        )
        return -rate / jnp.maximum(height, _TINY)

    index, most = most_urgent(urgency_at, flight.heights.size)
    return index, jnp.where(most > 0, 1 / most, jnp.inf)


def _next_cone(factor: Factor, chart: Chart, flight: Flight) -> tuple[Array, Array]:
    u, cells = flight.position, flight.cells
    square = chart.dot(u, u)
    growth = chart.dot(u, flight.velocity) / square
    across = flight.velocity - growth * u
    radius, speed = jnp.sqrt(square), jnp.sqrt(chart.dot(across, across)) + _TINY

    def urgency_at(where: Any) -> Array:
        height = flight.heights[where]
        rate = (flight.rates[where] - growth * height) * (1 / speed)
        return urgency(factor, height * (1 / radius), rate, cells[where] if cells.ndim else cells)

    index, most = most_urgent(urgency_at, flight.heights.size)
    # After a time t the direction has turned by θ, with tan θ = speed·t/(radius·(1 + growth·t)).
    inverse = speed / radius * (most - 1 / most) / 2 - growth
    return index, jnp.where(inverse > 0, 1 / inverse, jnp.inf)


def _bounce(factor: Factor, chart: Chart, flight: Flight) -> Flight:
    """Move one chain to its next wall and turn it there, or to the end of its time."""
    index, time = _next_plane(factor, flight) if chart.flat else _next_cone(factor, chart, flight)
    limit = jnp.where(flight.allowance > 0, flight.remaining, 0)
    hit, time = time < limit, jnp.minimum(time, limit)
    u, cells = flight.position + time * flight.velocity, flight.cells
    normal, rate = chart.normal(index), flight.rates[index]
    if not chart.flat:
        height = flight.heights[index] + time * rate
        normal -= height / (u.size * chart.dot(u, u)) * chart.scales**2 * u
        rate = jnp.sum(normal * flight.velocity)
    size, new_rate = jnp.sum(normal**2) + _TINY, -rate
    if cells.ndim:
        square = rate**2 - 2 * barrier(factor, cells[index], rate > 0) * size
        crosses = hit & (square > 0)
        new_rate = jnp.where(crosses, jnp.sign(rate) * jnp.sqrt(jnp.maximum(square, 0)), -rate)
        cells = cells.at[index].add(jnp.where(crosses, jnp.sign(rate), 0).astype(cells.dtype))
    kick = jnp.where(hit, (new_rate - rate) / size, 0)
    velocity = flight.velocity + kick * normal
    return Flight(
        u,
        velocity,
        flight.heights + time * flight.rates,
        chart.forward(velocity) if chart.gram is None else flight.rates + kick * chart.gram[index],
        cells,
        flight.remaining - time,
        flight.allowance - hit.astype(jnp.int32),
    )


def fly(factor: Factor, chart: Chart, flights: Flight) -> Flight:
    """Take a batch to the end of its time. A chain whose allowance runs out stops short."""
    if not has_walls(factor):
        position = flights.position + flights.remaining[:, None] * flights.velocity
        return flights._replace(position=position, remaining=0 * flights.remaining)
    return jax.lax.while_loop(
        lambda now: jnp.any((now.remaining > 0) & (now.allowance > 0)),
        jax.vmap(lambda flight: _bounce(factor, chart, flight)),
        flights._replace(rates=jax.vmap(chart.forward)(flights.velocity)),
    )
