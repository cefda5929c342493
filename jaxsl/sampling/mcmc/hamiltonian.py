"""Hamiltonian Monte Carlo on the sphere, which leaves the measure exactly invariant.

A flat measure needs one glide a move, and every move is accepted. Otherwise glides alternate with
kicks from the gradient, and a Metropolis test ends the move (Byrne and Girolami, arXiv 1301.6064).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.models.factor import allows
from jaxsl.models.model import Model
from jaxsl.sampling.mcmc.billiard import Walls, glide
from jaxsl.sampling.mcmc.rounds import Round

# A move turns through about this many times the spread √(1 − q) of the samples, up to a limit.
# Fitted: `python -m benchmarks.constants reach`.
_REACH, _WIDEST = 2.0, 1.5
# Moves differ in length by up to this share, against resonance. All chains take the same length,
# because a batch waits for its slowest.
_JITTER = 0.25
# Bounces in a glide, in units of M + N. A move that needs more is refused.
_MOST_BOUNCES = 50
# While warming up, the leapfrog step is tuned to this acceptance, within these numbers of steps.
_ACCEPTANCE, _FIRST_STEPS, _MOST_STEPS = 0.7, 16.0, 400.0
# A move has to end this far inside the constraints, in units of the row's length, so that the
# sample is still inside when it is checked in float64.
_GUARD = 2e-6


class Hamiltonian(NamedTuple):
    """The state of a batch."""

    weights: Float[Array, "chains n"]
    moving: Bool[Array, " chains"]  # chains that did not start on the support stay where they are
    restarted: Bool[Array, " chains"]  # they started from the sample of another
    duration: Float[Array, ""]
    steps: Float[Array, ""]  # leapfrog steps in a move
    accepted: Float[Array, " chains"]  # moves
    draws: Float[Array, "chains draws n"]


def _is_flat(model: Model) -> bool:
    return model.factor.piecewise_constant and model.prior.uniform_on_support


def _energy(model: Model, walls: Walls, w: Float[Array, " n"]) -> Float[Array, ""]:
    """Of the sloping parts only: a glide accounts for the jumps of a flat factor by itself."""
    energy = -jnp.sum(model.prior.log_weight(w))
    if not model.factor.piecewise_constant:
        # log ψ may have no slope at a row of zeros, and the inner choice keeps that NaN out.
        present = walls.patterns.present
        terms = model.factor.log_weight(jnp.where(present, walls.patterns.forward(w), 0))
        energy -= jnp.sum(jnp.where(present, terms, 0))
    return energy


def _tangent(w: Array, x: Array) -> Array:
    return x - w * jnp.mean(w * x, axis=-1, keepdims=True)


def _inside(
    model: Model, walls: Walls, weights: Array, guard: float = _GUARD
) -> Bool[Array, " chains"]:
    def one(w: Array) -> Array:
        s, patterns = walls.patterns.forward(w), walls.patterns
        gap = guard * jnp.sqrt(patterns.norms)
        allowed = allows(model.factor, s - gap) & allows(model.factor, s + gap)
        return jnp.all(allowed, where=patterns.present) & model.prior.contains(w)

    return jax.vmap(one)(weights)


def _propose(
    model: Model, walls: Walls, keys: PRNGKeyArray, state: Hamiltonian, stretch: Array
) -> tuple[Array, Array]:
    """Each chain's proposal, and whether it is accepted."""
    m, n = walls.patterns.shape

    def draw(key: PRNGKeyArray) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        noise = jax.random.normal(first, (n,), jnp.float32)
        return noise, jax.random.exponential(second, (), jnp.float32)

    noise, allowance = jax.vmap(draw)(keys)
    start, velocity = state.weights, _tangent(state.weights, noise)
    times = jnp.where(state.moving, state.duration * stretch, 0)

    def fly(w: Array, velocity: Array, times: Array) -> tuple[Array, Array, Array]:
        w, velocity, arrived = glide(
            model.factor, walls, w, velocity, times, _MOST_BOUNCES * (m + n)
        )
        w /= jnp.sqrt(jnp.mean(w**2, axis=1, keepdims=True))
        return w, _tangent(w, velocity), arrived

    if _is_flat(model):
        end, _, accepted = fly(start, velocity, times)
        return end, accepted & state.moving & _inside(model, walls, end)

    energy = jax.vmap(jax.value_and_grad(lambda w: _energy(model, walls, w)))
    steps = jnp.ceil(state.steps)

    def leapfrog(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        w, velocity, _, gradient, work, good = carry
        half = (times / steps / 2)[:, None]
        before = velocity - half * _tangent(w, gradient)
        # A kick so hard that the glide would circle the sphere is going to be refused anyway.
        good &= jnp.mean(before**2, axis=1) < 100
        w, velocity, arrived = fly(w, before, jnp.where(good, times / steps, 0))
        value, gradient = energy(w)
        work += jnp.sum(velocity**2 - before**2, axis=1) / 2  # what crossing jumps has paid for
        return w, velocity - half * _tangent(w, gradient), value, gradient, work, good & arrived

    first, gradient = energy(start)
    carry = start, velocity, first, gradient, jnp.zeros_like(first), state.moving
    end, last_velocity, last, _, work, good = jax.lax.fori_loop(
        0, steps.astype(jnp.int32), leapfrog, carry
    )
    gained = last - first + jnp.sum(last_velocity**2 - velocity**2, axis=1) / 2 - work
    return end, good & (gained < allowance) & _inside(model, walls, end)


def begin(
    model: Model, walls: Walls, weights: Float[Array, "chains n"], draws: int, restarts: bool
) -> Hamiltonian:
    """Start from samples, and set the length of a move by their spread.

    With `restarts`, if at least half of the samples are valid, the others are replaced by those.
    """
    valid = _inside(model, walls, weights, guard=0.0)
    restarted = ~valid & (2 * jnp.sum(valid) >= len(valid)) & restarts
    donors = jnp.argsort(~valid, stable=True)[jnp.cumsum(restarted) - 1]
    weights, moving = jnp.where(restarted[:, None], weights[donors], weights), valid | restarted
    count = jnp.sum(moving, dtype=jnp.float32)
    centre = jnp.sum(jnp.where(moving[:, None], weights, 0), axis=0) / jnp.maximum(count, 1)
    spread = (1 - jnp.mean(centre**2)) * count / jnp.maximum(count - 1, 1)
    # One chain, or copies of one start, say nothing about the spread.
    duration = jnp.minimum(_REACH * jnp.sqrt(jnp.where(spread > 1e-6, spread, 0.25)), _WIDEST)
    chains, n = weights.shape
    kept = jnp.zeros((chains, draws, n), jnp.float32)
    steps, accepted = jnp.float32(_FIRST_STEPS), jnp.zeros(chains, jnp.float32)
    return Hamiltonian(weights, moving, restarted, duration, steps, accepted, kept)


def move(
    model: Model,
    walls: Walls,
    keys: PRNGKeyArray,
    state: Hamiltonian,
    course: Round,
    index: Int[Array, ""],
) -> Hamiltonian:
    """One move of every chain."""
    stretch = 1 + _JITTER * course.swing(index)
    end, accepted = _propose(model, walls, course.keys(keys, index), state, stretch)
    weights = jnp.where(accepted[:, None], end, state.weights)
    share = jnp.sum(accepted, dtype=jnp.float32) / jnp.maximum(
        jnp.sum(state.moving, dtype=jnp.float32), 1
    )
    tuned = jnp.clip(state.steps * jnp.exp(_ACCEPTANCE - share), 2, _MOST_STEPS)
    return state._replace(
        weights=weights,
        steps=jnp.where(index < course.tuning, tuned, state.steps),
        accepted=state.accepted + (accepted & (index >= course.skipped)).astype(jnp.float32),
        draws=course.keep(state.draws, weights, index),
    )
