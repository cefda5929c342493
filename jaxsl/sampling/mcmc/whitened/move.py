"""One move of HMC in a chart: a fresh radius, flights between kicks, and a Metropolis test."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.models.factor import allows, is_hard
from jaxsl.models.model import Model
from jaxsl.models.support import mean_square
from jaxsl.sampling.mcmc.whitened.chart import Chart
from jaxsl.sampling.mcmc.whitened.flight import Flight, fly, launch

# Log odds at which a chain would never turn to its mirror image.
_HOPELESS = -30.0
# The draws from the prior that a chain may jump to, in one move.
_CANDIDATES = 64


class Proposal(NamedTuple):
    """Where each chain would go."""

    weights: Float[Array, "chains n"]
    passed: Bool[Array, " chains"]  # the Metropolis test
    inside: Bool[Array, " chains"]


def inside(model: Model, patterns: Patterns, chart: Chart, weights: Array) -> Array:
    """Which weights meet every hard constraint, with the chart's guards to spare."""

    def one(w: Array) -> Array:
        held = model.prior.contains(w) & jnp.all((w >= chart.limits[0]) & (w <= chart.limits[1]))
        if not is_hard(model.factor):
            return held
        s = patterns.stabilities(w)
        allowed = allows(model.factor, s - chart.guards) & allows(model.factor, s + chart.guards)
        return jnp.all(allowed, where=patterns.present) & held

    return jax.vmap(one)(weights)


def mirrored(
    model: Model, patterns: Patterns, chart: Chart, keys: PRNGKeyArray, weights: Array
) -> tuple[Float[Array, "chains n"], Bool[Array, ""]]:
    """Choose between w and −w by their weights, and say whether any chain had a chance to turn.

    Often no flight could get from one to the other.
    """

    def log_odds(w: Array) -> Array:
        image = patterns.forward(w)
        turned, kept = (model.factor.log_weight(patterns.shifted(x)) for x in (-image, image))
        terms = turned - kept
        odds = jnp.sum(model.prior.log_weight(-w) - model.prior.log_weight(w))
        return odds + jnp.sum(terms, where=patterns.present)

    noise = jax.vmap(lambda key: jax.random.logistic(jax.random.fold_in(key, 1), (), jnp.float32))
    odds = jax.vmap(log_odds)(weights)
    turns = (noise(keys) < odds) & inside(model, patterns, chart, -weights)
    return jnp.where(turns[:, None], -weights, weights), jnp.any(odds > _HOPELESS)


def redrawn(
    model: Model, patterns: Patterns, chart: Chart, keys: PRNGKeyArray, weights: Array
) -> Float[Array, "chains n"]:
    """Choose among each chain's weights and draws from a Gaussian like the prior, by their
    importance. That leaves the measure invariant."""
    width = jnp.sqrt(mean_square(model.prior, jnp.float32))

    def log_importance(w: Array) -> Array:
        own = model.prior.log_weight(jnp.clip(w, *chart.limits)) + (w / width) ** 2 / 2
        terms = model.factor.log_weight(patterns.stabilities(w))
        return jnp.sum(own) + jnp.sum(terms, where=patterns.present)

    def one(key: PRNGKeyArray, w: Array) -> Array:
        first, second = jax.random.split(jax.random.fold_in(key, 2))
        drawn = width * jax.random.normal(first, (_CANDIDATES, w.size), jnp.float32)
        if chart.on_sphere:
            drawn /= jnp.sqrt(jnp.mean(drawn**2, axis=1, keepdims=True))
        options = jnp.vstack([w[None], drawn])
        logs = jax.vmap(log_importance)(options)
        allowed = inside(model, patterns, chart, options).at[0].set(True) & ~jnp.isnan(logs)
        noise = jax.random.gumbel(second, logs.shape, logs.dtype)
        return options[jnp.argmax(jnp.where(allowed, logs + noise, -jnp.inf))]

    return jax.lax.map(lambda chain: one(*chain), (keys, weights), batch_size=32)


def energies(model: Model, chart: Chart, u: Float[Array, " n"]) -> Array:
    """The terms beyond the chart's own. A flight pays for the jumps of a flat factor by itself."""
    terms = [u[:0]]
    if chart.weighed:
        terms += [model.prior.log_weight(jnp.clip(chart.weights(u), *chart.limits))]
    if chart.rows is not None:
        terms += [jnp.where(chart.counted, model.factor.log_weight(chart.stabilities(u)), 0)]
    return -jnp.concatenate(terms)


def rise(model: Model, chart: Chart, first: Array, last: Array) -> Float[Array, ""]:
    """Of the potential energy, term by term, since the sums may be too large for float32."""
    own = chart.stiffness * chart.scales**2 * (last - first) * (last + first)
    return jnp.sum(own) / 2 + jnp.sum(energies(model, chart, last) - energies(model, chart, first))


def forces(model: Model, chart: Chart, u: Float[Array, "chains n"], felt: Array) -> Array:
    """The gradient of that energy. Where the model is not `felt`, that of the chart's own part."""
    gradient = jax.vmap(jax.grad(lambda u: jnp.sum(energies(model, chart, u))))(u)
    return jnp.where(felt[:, None], gradient, 0) + chart.stiffness * chart.scales[None] ** 2 * u


def leapfrog(
    chart: Chart,
    pull: Callable[[Array], Array],
    start: Flight,
    duration: Array,
    steps: Array,
    closing: Any = 0,
) -> tuple[Flight, Float[Array, " chains"]]:
    """Flights between kicks from the gradient `pull`, and the work that the walls did in them."""
    step = duration / steps

    def one(_: Array, carry: tuple[Flight, Array, Array]) -> tuple:
        flight, gradient, work = carry
        before = flight.velocity - step / 2 * gradient
        # After a kick this hard the move is lost, and its bounces would hold up the batch.
        lost = ~(jnp.mean(before**2, axis=1) < 100) | (flight.remaining != 0)
        allowance, remaining = jnp.where(lost, 0, flight.allowance), jnp.full(lost.shape, step)
        flight = flight._replace(velocity=before, remaining=remaining, allowance=allowance)
        flight = fly(chart, flight, closing)
        work += jnp.sum(flight.velocity**2 - before**2, axis=1) / 2
        gradient = pull(flight.position)
        after = flight.velocity - step / 2 * gradient
        flight = flight._replace(velocity=after, remaining=jnp.where(lost, step, flight.remaining))
        return flight, gradient, work

    carry = start, pull(start.position), jnp.zeros_like(start.remaining)
    end, _, work = jax.lax.fori_loop(0, steps.astype(jnp.int32), one, carry)
    return end, work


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
    n = weights.shape[1]

    def begin(key: PRNGKeyArray, w: Array) -> tuple[Flight, Array]:
        noise = jax.random.normal(key, (2 * n + 2,), jnp.float32)
        radius = jnp.sqrt(jnp.mean(noise[n:-2] ** 2)) if chart.on_sphere else 1
        flight = launch(chart, radius * chart.coordinates(w), noise[:n])
        return flight, jnp.sum(noise[-2:] ** 2) / 2  # an exponential, for the Metropolis test

    start, allowed = jax.vmap(begin)(keys, weights)
    end, work = leapfrog(chart, lambda u: forces(model, chart, u, valid), start, duration, steps)
    gained = jax.vmap(lambda a, b: rise(model, chart, a, b))(start.position, end.position)
    gained += jnp.sum(end.velocity**2 - start.velocity**2, axis=1) / 2 - work
    ends = jax.vmap(chart.weights)(end.position)
    passed = (gained < allowed) & (end.remaining == 0)
    return Proposal(ends, passed, inside(model, patterns, chart, ends))
