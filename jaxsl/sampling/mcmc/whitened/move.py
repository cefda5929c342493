"""One move of HMC in a chart: a fresh radius, flights between kicks, and a Metropolis test."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.models.factor import allows, is_hard
from jaxsl.models.model import Model
from jaxsl.sampling.mcmc.collision import cells_of
from jaxsl.sampling.mcmc.whitened.chart import Chart
from jaxsl.sampling.mcmc.whitened.flight import Flight, fly
from jaxsl.sampling.patterns import Patterns

# A move that needs more bounces than this many for each weight and wall is refused.
_MOST_BOUNCES = 20
# Log odds at which a chain would never turn to its mirror image.
_HOPELESS = -30.0


class Proposal(NamedTuple):
    """Where each chain would go."""

    weights: Float[Array, "chains n"]
    passed: Bool[Array, " chains"]  # the Metropolis test
    inside: Bool[Array, " chains"]


def inside(model: Model, patterns: Patterns, guards: Array, weights: Array) -> Array:
    """Which weights meet every hard constraint, with these gaps to spare."""

    def one(w: Array) -> Array:
        if not is_hard(model.factor):
            return model.prior.contains(w)
        s = patterns.forward(w)
        allowed = allows(model.factor, s - guards) & allows(model.factor, s + guards)
        return jnp.all(allowed, where=patterns.present) & model.prior.contains(w)

    return jax.vmap(one)(weights)


def mirrored(
    model: Model, patterns: Patterns, guards: Array, keys: PRNGKeyArray, weights: Array
) -> tuple[Float[Array, "chains n"], Bool[Array, ""]]:
    """Choose between w and −w by their weights, and say whether any chain had a chance to turn.

    Often no flight could get from one to the other.
    """

    def log_odds(w: Array) -> Array:
        s = patterns.forward(w)
        terms = model.factor.log_weight(-s) - model.factor.log_weight(s)
        odds = jnp.sum(model.prior.log_weight(-w) - model.prior.log_weight(w))
        return odds + jnp.sum(terms, where=patterns.present)

    noise = jax.vmap(lambda key: jax.random.logistic(jax.random.fold_in(key, 1), (), jnp.float32))
    odds = jax.vmap(log_odds)(weights)
    turns = (noise(keys) < odds) & inside(model, patterns, guards, -weights)
    return jnp.where(turns[:, None], -weights, weights), jnp.any(odds > _HOPELESS)


def _slope(model: Model, chart: Chart, u: Float[Array, " n"]) -> Float[Array, ""]:
    """The energy beyond the lift's. A flight pays for the jumps of a flat factor by itself."""
    energy = jnp.zeros((), u.dtype)
    if not model.prior.uniform_on_support:
        energy -= jnp.sum(model.prior.log_weight(chart.weights(u)))
    if not model.factor.piecewise_constant:
        energy -= jnp.sum(model.factor.log_weight(chart.forward(u / jnp.sqrt(chart.dot(u, u)))))
    return energy


def propose(
    model: Model,
    patterns: Patterns,
    chart: Chart,
    keys: PRNGKeyArray,
    weights: Float[Array, "chains n"],
    valid: Bool[Array, " chains"],
    duration: Array,
    steps: Array,
) -> Proposal:
    """A trajectory of this many leapfrog steps. Chains that are not valid feel only the walls."""
    n, step = weights.shape[1], duration / steps

    def launch(key: PRNGKeyArray, w: Array) -> tuple[Flight, Array]:
        noise = jax.random.normal(key, (2 * n + 2,), jnp.float32)
        radius = jnp.sqrt(jnp.mean(noise[n:-2] ** 2))
        u = radius * chart.coordinates(w)
        heights = chart.forward(u)
        cells = cells_of(model.factor, heights / radius)
        bounces = jnp.int32(_MOST_BOUNCES * (n + (cells.size if cells.ndim else 10)))
        flight = Flight(u, noise[:n], heights, heights, cells, jnp.float32(0), bounces)
        return flight, jnp.sum(noise[-2:] ** 2) / 2  # an exponential, for the Metropolis test

    def slope(u: Array) -> Array:
        return _slope(model, chart, u)

    def pull(u: Array) -> Array:
        gradient = jax.vmap(jax.grad(slope))(u)
        return jnp.where(valid[:, None], gradient, 0) + chart.scales[None] ** 2 * u

    def leapfrog(_: Array, carry: tuple[Flight, Array, Array]) -> tuple:
        flight, gradient, work = carry
        before = flight.velocity - step / 2 * gradient
        # After a kick this hard the move is lost, and its bounces would hold up the batch.
        lost = ~(jnp.mean(before**2, axis=1) < 100) | (flight.remaining != 0)
        allowance, remaining = jnp.where(lost, 0, flight.allowance), jnp.full(lost.shape, step)
        flight = flight._replace(velocity=before, remaining=remaining, allowance=allowance)
        flight = fly(model.factor, chart, flight)
        work += jnp.sum(flight.velocity**2 - before**2, axis=1) / 2  # paid by crossing jumps
        gradient = pull(flight.position)
        after = flight.velocity - step / 2 * gradient
        flight = flight._replace(velocity=after, remaining=jnp.where(lost, step, flight.remaining))
        return flight, gradient, work

    def quadratic(flight: Flight) -> Array:
        return ((chart.scales[None] * flight.position) ** 2 + flight.velocity**2) / 2

    start, allowed = jax.vmap(launch)(keys, weights)
    carry = start, pull(start.position), jnp.zeros_like(allowed)
    end, _, work = jax.lax.fori_loop(0, steps.astype(jnp.int32), leapfrog, carry)
    first, last = (jax.vmap(slope)(flight.position) for flight in (start, end))
    gained = last - first + jnp.sum(quadratic(end) - quadratic(start), axis=1) - work
    ends = jax.vmap(chart.weights)(end.position)
    passed = (gained < allowed) & (end.remaining == 0)
    return Proposal(ends, passed, inside(model, patterns, chart.guards, ends))
