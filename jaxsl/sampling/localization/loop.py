"""The stochastic localization loop, for any drift and schedule.

Each step is written for one chain and mapped over the batch, and one loop runs around the batch.
So the chains share their matrix products and their stopping rule.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.inference.drift import (
    Belief,
    Drift,
    Tilt,
    collapsed,
    condensed,
    denoise,
    diverged,
    first_belief,
)
from jaxsl.models.model import Model
from jaxsl.numerics.fixed_point import iterate
from jaxsl.numerics.loop_derivatives import constant, iterated
from jaxsl.sampling.localization.noise import step_noise
from jaxsl.sampling.localization.schedule import Schedule, Stages
from jaxsl.sampling.outcome import Trajectory

# A chain counts for at most this many tolerances in a step's stopping rule, so that one that
# oscillates cannot hold up the batch. At the final time, this is how far out any chain may be.
_OUTLIER = 10.0
# With discrete weights, a chain with less variance left than this is down to a few undecided
# weights. They may waver for ever, which barely moves the overlap, so it is not waited for.
# Fitted: `python -m benchmarks.constants binary-schedule`.
_UNDECIDED = 0.03
# At a threshold the lag diverges. Crediting y for it is a first-order correction, which overshoots
# if the delay is not short beside the time, about 1, in which a discrete weight is decided.
# Fitted: `python -m benchmarks.constants longest-delay`.
_MOST_FEEDBACK, _LONGEST_DELAY = 0.999, 0.3


class Localizing(NamedTuple):
    """The state of a batch. Every array has the chains on its first axis."""

    belief: Belief
    field: Float[Array, "chains n"]  # y
    collapsed: Bool[Array, " chains"]
    held: Bool[Array, " chains"]
    settled: Bool[Array, " chains"]  # in the latest stage


class SlRun(NamedTuple):
    """Everything that changes as a run goes on."""

    chains: Localizing
    trajectory: Trajectory
    time_unit: Float[Array, ""]


def _alive(belief: Belief, was_collapsed: Array, time: Array) -> Bool[Array, " chains"]:
    return ~(was_collapsed | jax.vmap(collapsed, (0, None))(belief, time) | diverged(belief))


def _root(x: Array) -> Array:
    """√x, with a derivative of 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _mean_over(alive: Array, values: Array) -> Array:
    return jnp.sum(jnp.where(alive, values, 0)) / jnp.maximum(
        jnp.sum(alive.astype(values.dtype)), 1
    )


def _lag(
    model: Model,
    drift: Drift,
    chains: Localizing,
    stage: Stages,
    iterations: Array,
    last_move: Array,
) -> Float[Array, " chains"]:
    """The mean age, in steps, of what the iterations add to each chain's mean.

    Successive moves of AMP are orthogonal and shrink by a factor ρ in mean square. With k
    iterations a step their mean age is ρᵏ/(1 − ρᵏ), and so is `last_move`, the last one over the
    kick. A damping d replaces ρ by d + (1 − d)ρ, and makes the slow moves too small to measure.
    So a drift that knows its ρ is asked for it.
    """
    feedback = jax.vmap(lambda b, y: drift.feedback(model, b, Tilt(y, stage.stop)))(
        chains.belief, chains.field
    )
    if feedback is None:
        return jnp.broadcast_to(last_move, chains.held.shape)
    rate = stage.damping + (1 - stage.damping) * jnp.minimum(feedback, _MOST_FEEDBACK)
    left = rate ** iterations.astype(rate.dtype)
    length = (stage.stop - stage.start) * chains.belief.unit
    return left / jnp.maximum(1 - left, left * length / _LONGEST_DELAY)


def _iteration(parameters: tuple[Any, ...], beliefs: Belief) -> Belief:
    model, drift, fields, time, damping = parameters
    return jax.vmap(lambda b, y: drift.step(model, b, Tilt(y, time), damping))(beliefs, fields)


def _relax(
    model: Model, drift: Drift, chains: Localizing, stage: Stages
) -> tuple[Localizing, Trajectory, Array]:
    """Iterate the drift at fixed y. Also returns how many steps the mean still lags."""
    # Discrete weights are rounded in the end, so one or two that still waver do no harm.
    rounded = model.prior.discrete
    kick = jnp.where(stage.relative > 0, chains.belief.change, 0)
    allowed = stage.absolute + stage.relative * kick

    parameters = model, drift, chains.field, stage.stop, stage.damping
    fixed = constant(parameters)

    def finished(belief: Belief, iterations: Array) -> Array:
        alive = _alive(belief, chains.collapsed, stage.stop)
        excess = jnp.minimum(belief.change / allowed, _OUTLIER)
        if rounded:
            left = jax.vmap(jnp.mean)(belief.variance)
            excess = jnp.where(left < _UNDECIDED * belief.unit, 0, excess)
        everyone = ~jnp.any(alive & (excess >= _OUTLIER)) | (stage.stop > stage.start) | rounded
        done = (_mean_over(alive, excess) <= 1) & everyone & (iterations >= stage.min_iterations)
        return done | ~jnp.any(alive)

    belief, iterations, done = iterate(
        lambda belief: _iteration(fixed, belief),
        finished,
        constant(chains.belief),
        stage.max_iterations,
    )
    belief = iterated(_iteration, parameters, chains.belief, iterations, belief)
    alive = _alive(belief, chains.collapsed, stage.stop)
    chains = chains._replace(
        belief=belief,
        collapsed=chains.collapsed | jax.vmap(collapsed, (0, None))(belief, stage.stop),
        held=chains.held | belief.held | (model.prior.on_sphere & jax.vmap(condensed)(belief)),
        settled=alive & ((belief.change < _OUTLIER * allowed) | rounded),
    )
    squares = jnp.mean(belief.mean**2, axis=1)
    overlap = jnp.where(jnp.any(alive), _mean_over(alive, squares), jnp.nan)
    error = _root(_mean_over(alive, (squares - overlap) ** 2) / jnp.sum(alive, dtype=squares.dtype))
    last_move = stage.relative * _mean_over(alive, jnp.minimum(belief.change / allowed, 1))
    lag = _lag(model, drift, chains, stage, iterations, last_move)
    return chains, Trajectory(stage.stop, overlap, error, iterations, done & jnp.any(alive)), lag


def _step(
    model: Model, drift: Drift, schedule: Schedule, chains: Localizing, stage: Stages, noise: Array
) -> tuple[Localizing, Trajectory]:
    # The last stage has no length, and a fused multiply-add could round that to a negative one.
    dt, before = jnp.where(stage.stop > stage.start, stage.stop - stage.start, 0), chains.belief

    def move(chains: Localizing, increment: Array) -> Localizing:
        field = chains.field + increment
        belief = jax.vmap(lambda b, y: denoise(model.prior, b, Tilt(y, stage.stop)))(
            chains.belief, field
        )
        return chains._replace(belief=belief, field=field)

    tilted = move(chains, dt * before.mean + _root(dt) * noise)
    chains, record, lag = _relax(model, drift, tilted, stage)
    variance = before.variance if drift.by_mode(model) else jax.vmap(jnp.mean)(before.variance)
    correction = jax.vmap(lambda v, lag, means: schedule.correction(dt, v, lag, means))(
        variance, lag, (before.mean, tilted.belief.mean, chains.belief.mean)
    )
    return chains if correction is None else move(chains, correction), record


def origin(model: Model, drift: Drift, schedule: Schedule) -> SlRun:
    """A run of one chain, at its fixed point for t = 0."""
    belief = first_belief(model, drift)
    flag = jnp.array(False)
    one = Localizing(belief, jnp.zeros_like(belief.mean), flag, flag, flag)
    one, record, _ = _relax(
        model, drift, jax.tree.map(lambda x: x[None], one), schedule.first_stage()
    )
    variance = jnp.where(record.converged, jnp.mean(one.belief.variance), _cautious(one.belief))
    remaining = schedule.stages().stop.size
    return SlRun(
        one,
        jax.tree.map(lambda x: jnp.pad(jnp.asarray(x)[None], (0, remaining)), record),
        schedule.time_unit(variance, model.prior.discrete),
    )


def begin(one: SlRun, chains: int) -> SlRun:
    """Start every chain from the one of `origin`."""
    return one._replace(chains=jax.tree.map(lambda x: jnp.repeat(x, chains, axis=0), one.chains))


def _cautious(belief: Belief) -> Array:
    """The variance of an iteration that did not converge, kept to a range that is plausible."""
    unit = jnp.mean(belief.unit)
    return unit * jnp.clip(jnp.nan_to_num(jnp.mean(belief.variance) / unit, nan=1.0), 1e-2, 1)


def do_stage(
    model: Model,
    drift: Drift,
    schedule: Schedule,
    keys: PRNGKeyArray,
    run: SlRun,
    index: Int[Array, ""],
) -> SlRun:
    """One stage of the schedule. The trajectory has t = 0 first, and then an entry a stage."""
    stage = jax.tree.map(lambda x: jnp.asarray(x)[index], schedule.stages())
    # In the schedule's own units, which instances under `vmap` share, so all take one branch.
    drift = drift.between(stage.start, stage.stop)
    times = run.time_unit * jnp.stack([stage.start, stage.stop])
    if model.prior.discrete:
        variance = model.prior.moments(jnp.zeros_like(times), jnp.zeros_like(times))[1][0]
        times = schedule.between_atoms(
            times, variance.astype(times.dtype), run.chains.belief.unit[0]
        )
    stage = stage._replace(start=times[0], stop=times[1])
    noise = step_noise(keys, index, run.chains.field.shape[1])
    chains, record = _step(model, drift, schedule, run.chains, stage, noise)
    trajectory = jax.tree.map(lambda x, v: x.at[index + 1].set(v), run.trajectory, record)
    return run._replace(chains=chains, trajectory=trajectory)
