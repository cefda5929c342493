"""The chains' Brownian increments.

The stochastic localization loop, for any drift and schedule.

Each step is written for one chain and mapped over the batch, and one loop runs around the batch.
So the chains share their matrix products and their stopping rule.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.backend.loops import iterate
from jaxsl.inference.drift import (
    Belief,
    Drift,
    Tilt,
    collapsed,
    condensed,
    damp,
    denoise,
    diverged,
    first_belief,
    with_moments,
    with_total_precision,
)
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior
from jaxsl.numerics.derivatives import constant, iterated
from jaxsl.numerics.hashing import scrambled
from jaxsl.sl.schedule import Schedule, Stages
from jaxsl.stage import Trajectory

# At α = 1, `jax.random.normal` would take a tenth of a run. Each half of a random word picks one
# of these quantiles instead. Their variance is 1 − 2e-5, and a sample sums dozens of increments.
_BITS = 16


@functools.cache
def _quantiles() -> np.ndarray:
    return scipy.special.ndtri((np.arange(2**_BITS) + 0.5) / 2**_BITS).astype(np.float32)


def step_noise(keys: PRNGKeyArray, step: Array, n: int) -> Float[Array, "chains n"]:
    """Standard normal numbers for one step."""

    def draw(key: PRNGKeyArray) -> Array:
        # JAX's generator would take five times as long on a CPU. So it draws only 64 bits for each
        # chain and step, which key two rounds of a hash of the words' places.
        first, second = jax.random.bits(jax.random.fold_in(key, step), (2,), jnp.uint32)
        words = scrambled(scrambled(first + jnp.arange((n + 1) // 2, dtype=jnp.uint32)) ^ second)
        words = jax.lax.optimization_barrier(words)  # or a GPU would store several arrays for them
        halves = jnp.concatenate([words >> _BITS, words & (2**_BITS - 1)])[:n]
        return jnp.asarray(_quantiles()).at[halves].get(mode="promise_in_bounds")

    return jax.vmap(draw)(keys)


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
    """The state of a batch. Every array has the chains on its first axis.

    A step ends by correcting y, and leaves it to the next step to bring the belief's mean and
    variance up to date. That saves writing them to memory. The last stage has no correction.
    """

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


class _Relaxing(NamedTuple):
    """What the iterations of one stage carry for each chain."""

    belief: Belief
    moved: Float[Array, "chains n"]  # how far they have moved the mean, rounded as the drift does
    square: Float[Array, " chains"]  # ‖m‖²/N, which costs least while m is being made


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
    rate = damp(jnp.ones_like(feedback), jnp.minimum(feedback, _MOST_FEEDBACK), stage.damping)
    left = rate ** iterations.astype(rate.dtype)
    length = (stage.stop - stage.start) * chains.belief.unit
    return left / jnp.maximum(1 - left, left * length / _LONGEST_DELAY)


def _iteration(parameters: tuple[Any, ...], now: _Relaxing) -> _Relaxing:
    model, drift, fields, time, damping = parameters
    new = jax.vmap(lambda b, y: drift.step(model, b, Tilt(y, time), damping))(now.belief, fields)
    moved = now.moved.astype(new.mean.dtype) + (new.mean - now.belief.mean)
    return _Relaxing(new, drift.rounded(moved), jnp.mean(new.mean**2, axis=1))


def _relax(
    model: Model, drift: Drift, chains: Localizing, stage: Stages
) -> tuple[Localizing, Trajectory, Array, Array]:
    """Iterate the drift at fixed y.

    Returns the chains, their entry of the trajectory, how far the iterations moved each mean, and
    how many steps that mean still lags.
    """
    # Discrete weights are rounded in the end, so one or two that still waver do no harm.
    rounded = model.prior.discrete
    kick = jnp.where(stage.relative > 0, chains.belief.change, 0)
    allowed = stage.absolute + stage.relative * kick
    waits_for_all = (stage.stop <= stage.start) & (not rounded)

    parameters = model, drift, chains.field, stage.stop, stage.damping
    fixed = constant(parameters)

    def finished(now: _Relaxing, iterations: Array) -> Array:
        """Test the mean excess of the living chains, in a single sum over the batch."""
        excess = now.belief.change / allowed
        excess = jnp.where(excess < _OUTLIER, excess, jnp.where(waits_for_all, jnp.inf, _OUTLIER))
        if rounded:
            left = jax.vmap(jnp.mean)(now.belief.variance)
            excess = jnp.where(left < _UNDECIDED * now.belief.unit, 0, excess)
        alive = _alive(now.belief, chains.collapsed, stage.stop)
        return (jnp.sum(excess - 1, where=alive) <= 0) & (iterations >= stage.min_iterations)

    unmoved = drift.rounded(jnp.zeros_like(chains.field))
    first = _Relaxing(chains.belief, unmoved, jnp.zeros_like(kick))
    last, iterations, done = iterate(
        lambda now: _iteration(fixed, now), finished, constant(first), stage.max_iterations
    )
    belief, moved, squares = iterated(_iteration, parameters, first, iterations, last)
    alive = _alive(belief, chains.collapsed, stage.stop)
    short = model.prior.on_sphere & condensed(squares + jax.vmap(jnp.mean)(belief.variance))
    chains = chains._replace(
        belief=belief,
        collapsed=chains.collapsed | jax.vmap(collapsed, (0, None))(belief, stage.stop),
        held=chains.held | belief.held | short,
        settled=alive & ((belief.change < _OUTLIER * allowed) | rounded),
    )
    overlap = jnp.where(jnp.any(alive), _mean_over(alive, squares), jnp.nan)
    error = _root(_mean_over(alive, (squares - overlap) ** 2) / jnp.sum(alive, dtype=squares.dtype))
    last_move = stage.relative * _mean_over(alive, jnp.minimum(belief.change / allowed, 1))
    record = Trajectory(stage.stop, overlap, error, iterations, done & jnp.any(alive))
    return chains, record, moved, _lag(model, drift, chains, stage, iterations, last_move)


def _step(
    model: Model,
    drift: Drift,
    schedule: Schedule,
    chains: Localizing,
    stage: Stages,
    noise: Float[Array, "chains n"],
    refresh: Bool[Array, ""],
) -> tuple[Localizing, Trajectory]:
    """Take an Euler step of dy = m dt + dB, iterate the drift there, and correct the step."""

    def at(update: Callable[[Prior, Belief, Tilt], Belief], belief: Belief, field: Array) -> Belief:
        return jax.vmap(lambda b, y: update(model.prior, b, Tilt(y, stage.stop)))(belief, field)

    # The last stage has no length, and a fused multiply-add could round that to a negative one.
    dt = jnp.where(stage.stop > stage.start, stage.stop - stage.start, 0)
    before = at(with_moments, chains.belief, chains.field)
    field = chains.field + dt * before.mean + _root(dt) * noise
    tilted = at(denoise, before, field)
    # Without the barrier, XLA would copy three arrays to work out the kick after the iterations.
    kick, mean = jax.lax.optimization_barrier(
        (drift.rounded(tilted.mean - before.mean), tilted.mean)
    )

    chains = chains._replace(belief=drift.refresh(tilted._replace(mean=mean), refresh), field=field)
    chains, record, moved, lag = _relax(model, drift, chains, stage)

    variance = before.variance if drift.by_mode(model) else jax.vmap(jnp.mean)(before.variance)
    means = -kick.astype(field.dtype), jnp.zeros_like(field), moved.astype(field.dtype)
    correction = jax.vmap(functools.partial(schedule.correction, dt))(variance, lag, means)
    if correction is None:
        return chains, record
    field += correction
    belief = at(with_total_precision, chains.belief, field)
    return chains._replace(belief=belief, field=field), record


def origin(model: Model, drift: Drift, schedule: Schedule) -> SlRun:
    """A run of one chain, at its fixed point for t = 0."""
    belief, flag = first_belief(model, drift), jnp.array(False)
    one = Localizing(belief, jnp.zeros_like(belief.mean), flag, flag, flag)
    one, record, *_ = _relax(
        model, drift.in_float32(), jax.tree.map(lambda x: x[None], one), schedule.first_stage()
    )
    variance = jnp.where(record.converged, jnp.mean(one.belief.variance), _cautious(one.belief))
    remaining = schedule.stages().stop.size
    return SlRun(
        one._replace(belief=jax.vmap(drift.adopt)(one.belief)),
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
    refresh = jnp.asarray(schedule.refreshes())[index]  # the same for all instances under `vmap`
    times = run.time_unit * jnp.stack([stage.start, stage.stop])
    if model.prior.discrete:
        variance = model.prior.moments(jnp.zeros_like(times), jnp.zeros_like(times))[1][0]
        times = schedule.between_atoms(
            times, variance.astype(times.dtype), run.chains.belief.unit[0]
        )
    stage = stage._replace(start=times[0], stop=times[1])
    noise = step_noise(keys, index, run.chains.field.shape[1])
    chains, record = _step(model, drift, schedule, run.chains, stage, noise, refresh)
    trajectory = jax.tree.map(lambda x, v: x.at[index + 1].set(v), run.trajectory, record)
    return run._replace(chains=chains, trajectory=trajectory)
