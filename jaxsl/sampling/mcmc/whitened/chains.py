"""A batch of chains in a chart: where they start, and what a move does to them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.sampling.mcmc.rounds import Round
from jaxsl.sampling.mcmc.whitened.chart import Chart
from jaxsl.sampling.mcmc.whitened.move import inside, mirrored, propose, redrawn
from jaxsl.sampling.mcmc.window import filled_up
from jaxsl.sampling.sampler import Target

# The time of a move, in which a free chain covers as many deviations, and how much it varies.
# The leapfrog step is tuned to this acceptance, within this number of steps.
# Fitted: `python -m benchmarks.constants whitened-moves`.
_DURATION, _JITTER = 2.0, 0.35
_ACCEPTANCE, _MOST_STEPS = 0.85, 300.0
# Up to this many weights, draws from the prior can hit a mode that no flight would get to.
_FEW_WEIGHTS = 8


class Charted(Target):
    """The measure, its chart, and the round to run. A `convex` one has a single mode."""

    chart: Chart
    course: Round
    convex: bool


class Chains(NamedTuple):
    """The state of a batch."""

    weights: Float[Array, "chains n"]
    valid: Bool[Array, " chains"]  # the others are still looking for a solution
    steps: Float[Array, ""]  # leapfrog steps in a move
    turning: Bool[Array, ""]  # the mirror image is worth trying after the tuning moves too
    accepted: Float[Array, " chains"]  # moves
    draws: Float[Array, "chains draws n"]


def begin(target: Charted, keys: PRNGKeyArray, start: Array | None, draws: int) -> Chains:
    """From draws of the metric's Gaussian, or from those rows of `start` that are valid."""
    chart, keys = target.chart, filled_up(keys)
    chains, n = len(keys), chart.scales.size

    def drawn(key: PRNGKeyArray) -> Array:
        noise = jax.random.normal(jax.random.fold_in(key, 2**31 + 1), (n,), jnp.float32)
        return chart.weights(chart.centre + noise)

    def valid(weights: Array) -> Array:
        return inside(target.model, target.patterns, chart, weights)

    weights = jax.vmap(drawn)(keys)
    if start is not None:
        given = jnp.where(valid(start)[:, None], start, weights[: len(start)])
        weights = weights.at[: len(start)].set(given)
    kept, steps = jnp.zeros((chains, draws, n), jnp.float32), jnp.float32(4 + 2 * n**0.25)
    return Chains(
        weights, valid(weights), steps, jnp.bool_(False), jnp.zeros(chains, jnp.float32), kept
    )


def move(target: Charted, keys: PRNGKeyArray, state: Chains, index: Int[Array, ""]) -> Chains:
    """One move of every chain. Those that are not valid take it, wherever it leads."""
    course, valid = target.course, state.valid
    own, swing = course.keys(filled_up(keys), index), course.swing(index)
    duration, steps = _DURATION * (1 + _JITTER * swing), jnp.ceil(state.steps)
    problem = target.model, target.patterns, target.chart
    proposal = propose(*problem, own, state.weights, valid, duration, steps)
    accepted = valid & proposal.passed & proposal.inside
    taken = accepted | (~valid & jnp.isfinite(proposal.weights).all(axis=1))
    weights = jnp.where(taken[:, None], proposal.weights, state.weights)
    turning = state.turning
    if target.chart.two_sided:
        weights, hopeful = jax.lax.cond(
            turning | (index < course.tuning),
            lambda w: mirrored(target.model, target.patterns, target.chart, own, w),
            lambda w: (w, turning),
            weights,
        )
        turning |= hopeful
    if not target.convex and weights.shape[1] <= _FEW_WEIGHTS:
        weights = jnp.where(valid[:, None], redrawn(*problem, own, weights), weights)

    # One chain's worth of the aim keeps the step as it is while none is valid.
    passed, tried = (jnp.sum(x, dtype=jnp.float32) for x in (valid & proposal.passed, valid))
    shortfall = _ACCEPTANCE - (passed + _ACCEPTANCE) / (tried + 1)
    tuned = jnp.clip(state.steps * jnp.exp(1.5 * shortfall), 2, _MOST_STEPS)
    return Chains(
        weights,
        valid | proposal.inside,
        jnp.where(index < course.tuning, tuned, state.steps),
        turning,
        state.accepted + accepted.astype(jnp.float32),
        course.keep(state.draws, weights, index),
    )
