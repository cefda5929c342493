"""The path from EP's Gaussian to a model with a density, in the coordinates that EP whitens.

First the walls close in on the Gaussian. Flat ones move while the members fly, like pistons, and
the work that they do is the weight (Jarzynski, Phys. Rev. Lett. 78, 2690). Curved ones stand still,
and advance by cutting off members. Then the Gaussian is faded into the model's own density.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.models.factor import log_top
from jaxsl.models.model import Model
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.tails import LOG_SQRT_2PI
from jaxsl.sampling.mcmc.whitened.chart import Chart
from jaxsl.sampling.mcmc.whitened.flight import launch
from jaxsl.sampling.mcmc.whitened.move import energies, forces, inside, leapfrog, rise
from jaxsl.sampling.mcmc.whitened.warm_up import Setup
from jaxsl.sampling.sampler import Source
from jaxsl.sampling.smc.population import STEP_VARIANCE, Population, longest_step

_DURATION, _ACCEPTANCE, _MOST_STEPS = 1.7, 0.85, 300
_SURVIVING = 1 / (1 + STEP_VARIANCE)


class Stage(NamedTuple):
    """A point of the path, and a move there."""

    shift: Any  # how far out the hard walls are, in deviations
    closing: Any  # and how far they come in during the move
    share: Any  # of the model in the energy, the rest being the Gaussian's
    duration: Any
    steps: Any


class Members(NamedTuple):
    """A population, with what the next step needs to know of each."""

    position: Float[Array, "members n"]
    depth: Float[Array, " members"]  # beyond its worst hard wall
    excess: Float[Array, " members"]  # the model's energy less the Gaussian's


def _hard(chart: Chart) -> Array:
    assert chart.walls is not None
    jumps = chart.walls.jumps
    return (
        jnp.ones_like(chart.walls.levels) if jumps is None else jnp.isinf(jumps).astype("float32")
    )


def _members(model: Model, chart: Chart, positions: Array) -> Members:
    def one(u: Array) -> tuple[Array, Array]:
        excess = jnp.sum(chart.stiffness * (chart.scales * u) ** 2 - (u - chart.centre) ** 2) / 2
        excess += jnp.sum(energies(model, chart, u))
        if (walls := chart.walls) is None:
            return jnp.float32(-jnp.inf), excess
        radius = 1 if walls.flat else jnp.sqrt(chart.dot(u, u))
        gaps = walls.forward(u) - walls.levels * radius
        hard = _hard(chart) > 0
        if walls.jumps is not None:
            excess += jnp.sum(walls.jumps, where=~hard & (gaps < 0))
        return jnp.max(-gaps / radius, where=hard, initial=-jnp.inf), excess

    return Members(positions, *jax.vmap(one)(positions))


@compiled
def _drawn(model: Model, chart: Chart, key: PRNGKeyArray, size: int) -> Members:
    noise = jax.random.normal(key, (size, chart.centre.size), jnp.float32)
    return _members(model, chart, chart.centre[None] + noise)


def _mirrored(model: Model, chart: Chart, key: PRNGKeyArray, u: Array, stage: Stage) -> Array:
    """Each member, or its mirror image, by their weights at this point of the path."""
    kept, turned = _members(model, chart, u), _members(model, chart, -u)
    cost = 2 * jnp.sum(u * chart.centre[None], axis=1)
    cost += jnp.where(stage.share > 0, stage.share * (turned.excess - kept.excess), 0)
    turns = (cost < jax.random.logistic(key, cost.shape, cost.dtype)) & (turned.depth < stage.shift)
    return jnp.where(turns[:, None], -u, u)


def _move(model: Model, chart: Chart, key: PRNGKeyArray, u: Any, stage: Stage) -> tuple[Any, ...]:
    """The members after one move, the log of the weight that it gave each, and how many passed.

    Between walls that stand still a move has a Metropolis test, and gives no weight.
    """
    staged, closing, t = chart, 0, stage.share
    if (walls := chart.walls) is not None:
        hard = _hard(chart)
        jumps = None if walls.jumps is None else jnp.where(hard > 0, jnp.inf, t * walls.jumps)
        walls = dataclasses.replace(walls, levels=walls.levels - stage.shift * hard, jumps=jumps)
        staged, closing = (
            dataclasses.replace(chart, walls=walls),
            hard * stage.closing / stage.duration,
        )

    def pull(u: Array) -> Array:
        own = forces(model, chart, u, jnp.full(len(u), t > 0))
        return t * own + (1 - t) * (u - chart.centre[None])

    noise = jax.random.normal(key, (len(u), u.shape[1] + 2), jnp.float32)
    if chart.two_sided:
        u = _mirrored(model, chart, jax.random.fold_in(key, 1), u, stage)
    start = jax.vmap(lambda u, v: launch(staged, u, v))(u, noise[:, 2:])
    end, work = leapfrog(staged, pull, start, stage.duration, stage.steps, closing)
    new = end.position
    gained = (1 - t) * jnp.sum((new - u) * (new + u - 2 * chart.centre[None]), axis=1) / 2
    gained += jnp.where(t > 0, t * jax.vmap(lambda a, b: rise(model, chart, a, b))(u, new), 0)
    gained += jnp.sum(end.velocity**2 - start.velocity**2, axis=1) / 2
    arrived = end.remaining == 0
    passed = arrived & (gained - work < jnp.sum(noise[:, :2] ** 2, axis=1) / 2)
    pushed = stage.closing > 0
    members = _members(model, chart, jnp.where((passed | pushed)[:, None], new, u))
    log_weights = jnp.where(pushed, jnp.where(arrived, -gained, -jnp.inf), 0)
    return members, log_weights, jnp.mean(passed.astype(jnp.float32))


_moved = compiled(_move, hot=True)


@compiled
def _allowed(model: Model, patterns: Patterns, chart: Chart, u: Any) -> Array:
    bare = eqx.tree_at(lambda chart: chart.guards, chart, 0 * chart.guards)
    return inside(model, patterns, bare, jax.vmap(chart.weights)(u))


def _constant(source: Source, setup: Setup) -> float:
    """The log of all that the energies leave out."""
    prior, factor = source.rounded_model.prior, source.rounded_model.factor
    chart, shape = setup.chart, setup.table.shape
    n, total = source.instance.n, float(np.log(np.asarray(chart.scales, float)).sum())
    total += 0 if prior.on_sphere else n * LOG_SQRT_2PI
    if not chart.weighed:
        total += n * float(prior.log_weight(jnp.float32([np.clip(0, shape.lower, shape.upper)]))[0])
    if factor.piecewise_constant:  # the jumps are counted down from its last piece
        total += len(setup.table.rows) * log_top(factor)
    return total


def run(source: Source, setup: Setup, key: PRNGKeyArray, population: Population) -> None:
    """Lead a population along the path. Its `log_z` then lacks only the rows that are all zero."""
    model, chart = source.rounded_model, setup.chart
    members: Any = jax.device_get(_drawn(model, chart, key, population.size))
    steps, rng = 4 + 2 * source.instance.n**0.25, np.random.default_rng(0)

    def reweigh(log_weights: np.ndarray) -> None:
        nonlocal members
        parents = population.reweigh(log_weights)
        members = Members(*(x[parents] for x in members))

    def move(shift: float, closing: float, share: float) -> np.ndarray:
        nonlocal members, steps
        # Where the measure has become far narrower than the chart, the moves get shorter.
        duration = _DURATION * rng.uniform(0.75, 1.25) * min(1, _MOST_STEPS / steps)
        stage = Stage(
            *(
                np.array(x, np.float32)
                for x in (shift, closing, share, duration, min(math.ceil(steps), _MOST_STEPS))
            )
        )
        own = jax.random.fold_in(key, len(population.acceptances) + 1)
        members, log_weights, passed = jax.device_get(
            _moved(model, chart, own, members.position, stage)
        )
        population.acceptances.append(float(passed))
        steps = max(float(steps * np.exp(2 * (_ACCEPTANCE - passed))), 2)
        return log_weights

    def cut() -> float:
        """Bring the walls in as far as leaves enough members inside."""
        shift = max(float(np.quantile(members.depth, _SURVIVING, method="higher")), 0.0)
        reweigh(np.where(members.depth < shift, 0, -np.inf))
        return shift

    shift, stride = cut(), 0.1
    while shift > 0:
        if chart.walls is not None and chart.walls.flat:
            stride = min(stride, shift)
            log_weights, shift = move(shift, stride, 0), shift - stride
            spread = (
                np.var(log_weights[np.isfinite(log_weights)])
                if np.isfinite(log_weights).any()
                else 1
            )
            stride *= float(np.clip(np.sqrt(1.5 * STEP_VARIANCE / (spread + 1e-9)), 0.6, 1.5))
            reweigh(log_weights)
        else:
            move(shift, 0, 0)
            shift = cut()
    share = 0.0
    while share < 1:
        step = longest_step(members.excess, 1 - share)
        move(0, 0, share)
        share = 1.0 if step == 1 - share else share + step
        reweigh(-step * members.excess.astype(float))
    # Walls that were too far away to fly among.
    reweigh(np.where(_allowed(model, source.patterns, chart, members.position), 0, -np.inf))
    population.log_z += _constant(source, setup)
