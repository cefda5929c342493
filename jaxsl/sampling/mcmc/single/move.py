"""One move: a sweep over the weights and back, and a few jumps of many weights at once.

Solutions may lie apart, so some sweeps soften the walls. A sweep and its reverse are reversible
under the softened measure, which is the true one on the solutions. So a move that is undone unless
it ends at a solution leaves the true measure exactly invariant.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.inference.patterns import Patterns, product
from jaxsl.models.factor import is_hard
from jaxsl.models.model import Model
from jaxsl.models.support import mean_square
from jaxsl.numerics.compiling import compiled
from jaxsl.sampling.mcmc.rounds import Round
from jaxsl.sampling.mcmc.single.proposals import Proposals
from jaxsl.sampling.mcmc.window import filled_up
from jaxsl.sampling.sampler import Target

# The energy of a broken constraint: in a hard sweep, and its range in a soft one. Half are soft.
HARD, _SOFT = 1e5, (0.3, 6.0)
# A chain without a solution is annealed over this range of that energy, once in so many moves.
_SEARCHING, CYCLE = (0.5, 30.0), 16
_JUMPS = 6
# Discrete weights can lie exactly on a wall. A stability counts as on it within these shares of its
# usual size: in a sweep, where rounding adds up, and at the end of a move.
_SLACK, _FINAL_SLACK = 1e-5, 5e-7


class Terrain(Target):
    """The measure, what a sweep needs of it, and the round to run.

    Attributes:
        columns: of the patterns times their labels. With whole numbers, their sums stay exact.
        sizes: the usual size of each stability.
        reaches: the least and the greatest that each weight is moved by.
        off_zero: the point w = 0 is left out of the measure.
        squeeze: A, in a further weight exp(−A‖w‖²/2).
    """

    proposals: Proposals
    columns: Float[Array, "n m"]
    sizes: Float[Array, " m"]
    reaches: Float[Array, "2 n"]
    off_zero: Bool[np.ndarray, ""]
    squeeze: Float[np.ndarray, ""]
    course: Round


@compiled
def _survey(model: Model, patterns: Patterns) -> tuple[Proposals, Array, Array, Array]:
    proposals, n = Proposals(model.prior), patterns.shape[1]
    m = jnp.sum(patterns.given, dtype=jnp.float32)
    columns = (jnp.sign(patterns.signs)[:, None] * patterns.matrix).T
    widest = jnp.full(n, 2 * jnp.sqrt(proposals.widest))
    if model.prior.discrete:
        least = jnp.full(n, 2 * jnp.sqrt(proposals.atoms.grain))
    else:  # a weight has less room between the nearest of M walls than under M slopes
        stiffness = (m if is_hard(model.factor) else 1) * jnp.sum(columns**2, axis=1) / n
        least = jax.lax.rsqrt(widest**-2 + stiffness)
    sizes = jnp.sqrt(patterns.norms * mean_square(model.prior, jnp.float32))
    return proposals, columns, sizes, jnp.stack([least, jnp.maximum(widest, least)])


def make_terrain(model: Model, patterns: Patterns, off_zero: bool = False) -> Terrain:
    """With a round of no moves."""
    plain = np.array(off_zero), np.zeros((), np.float32), Round(0, 0)
    return Terrain(model, patterns, *_survey(model, patterns), *plain)


class Chains(NamedTuple):
    """The state of a batch."""

    weights: Float[Array, "chains n"]
    valid: Bool[Array, " chains"]
    accepted: Float[Array, " chains"]  # moves that changed a weight
    draws: Float[Array, "chains draws n"]


def _depths(terrain: Terrain, sums: Array) -> tuple[Array, Array]:
    """The stabilities, and how far each is beyond a wall, over its usual size."""
    s = terrain.patterns.shifted(sums / len(terrain.columns) ** 0.5)
    return s, jnp.abs(s - jnp.clip(s, *terrain.model.factor.support)) * (1 / terrain.sizes)


def energy(terrain: Terrain, height: Array, sums: Array) -> Float[Array, ""]:
    """−Σ log ψ, with walls that have this height."""
    factor, (s, depths) = terrain.model.factor, _depths(terrain, sums)
    s += _SLACK * terrain.sizes if factor.piecewise_constant else 0  # a break belongs above
    terms = jnp.minimum(-factor.log_weight(jnp.clip(s, *factor.support)), HARD)
    if is_hard(factor):
        root, (lower, upper) = len(terrain.columns) ** 0.5, factor.support
        # ψ may vanish at its wall, so the energy beyond starts from that of one step inside.
        step = jnp.minimum(terrain.sizes / root, (upper - lower) / 2)
        base = -factor.log_weight(jnp.where(jnp.isfinite(lower), lower + step, upper - step))
        terms = jnp.where(depths > _SLACK, base + height * (1 + root / 2 * depths), terms)
    return jnp.sum(terms, where=terrain.patterns.present)


def is_valid(terrain: Terrain, w: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether these weights are a solution."""
    sums, prior = product(w, terrain.columns), terrain.model.prior
    inside = _depths(terrain, sums)[1] <= _FINAL_SLACK * prior.discrete
    weighty = (
        energy(terrain, jnp.float32(0), sums) < HARD / 2 if is_hard(terrain.model.factor) else True
    )
    held = prior.contains(w) & (jnp.any(w != 0) | ~terrain.off_zero)
    return jnp.all(inside, where=terrain.patterns.present) & held & weighty


def _between(ends: Array, shares: Array) -> Array:
    return ends[0] * (ends[1] / ends[0]) ** shares


def sweep(
    terrain: Terrain, height: Array, key: PRNGKeyArray, w: Array, back: bool, power: Any = 1
) -> Array:
    """Update each weight in turn, under this power of the factors with walls of this height."""

    def update(state: tuple[Array, ...], site: tuple[Array, ...]) -> tuple[tuple, Array]:
        (sums, old, active), (column, change, switch, allowance) = state, site
        new = energy(terrain, height, sums + change * column)
        taken = (power * (new - old) < allowance) & ((active + switch > 0) | ~terrain.off_zero)
        sums, active = (
            sums + jnp.where(taken, change, 0) * column,
            active + jnp.where(taken, switch, 0),
        )
        return (sums, jnp.where(taken, new, old), active), taken

    keys = jax.random.split(key)
    shares = jax.random.uniform(keys[0], (2, w.size), jnp.float32)
    new = terrain.proposals.nearby(keys[1], w, _between(terrain.reaches, shares[0]))
    sums, (was_on, is_on) = product(w, terrain.columns), jnp.int32(jnp.stack([w, new]) != 0)
    allowances = -jnp.log1p(-shares[1]) - terrain.squeeze * (new - w) * (new + w) / 2
    sites = terrain.columns, new - w, is_on - was_on, allowances
    first = sums, energy(terrain, height, sums), jnp.sum(was_on, dtype=jnp.int32)
    _, taken = jax.lax.scan(update, first, sites, reverse=back)
    return jnp.where(taken, new, w)


def jump(terrain: Terrain, key: PRNGKeyArray, w: Array, power: Any, height: Array) -> Array:
    """Draw some of the weights anew, or all. At small N this passes between distant solutions."""
    keys, n = jax.random.split(key), w.size
    shares = jax.random.uniform(keys[0], (n + 2,), jnp.float32)
    share = _between(jnp.array([min(2 / n, 1), 2], jnp.float32), shares[n])
    new = jnp.where(shares[:n] < share, terrain.proposals.fresh(keys[1], n), w)
    first, last = (energy(terrain, height, product(x, terrain.columns)) for x in (w, new))
    ratios = terrain.proposals.log_ratio(w) - terrain.proposals.log_ratio(new)
    ratios += terrain.squeeze * (new - w) * (new + w) / 2
    passed = power * (last - first) + jnp.sum(ratios) < -jnp.log1p(-shares[-1])
    return jnp.where(passed & (jnp.any(new != 0) | ~terrain.off_zero), new, w)


def _jump_to_a_solution(terrain: Terrain, key: PRNGKeyArray, w: Array) -> Array:
    new = jump(terrain, key, w, 1, jnp.float32(HARD))
    return jnp.where(is_valid(terrain, new), new, w)


def _move(terrain: Terrain, index: Array, key: PRNGKeyArray, w: Array, valid: Array) -> Array:
    keys = jax.random.split(key, 3 + _JUMPS)
    share = 2 * jax.random.uniform(keys[0], (), jnp.float32)
    height = jnp.where(share < 1, _between(jnp.array(_SOFT, jnp.float32), share), HARD)
    phase = (index % CYCLE).astype(jnp.float32) / (CYCLE - 1)
    height = jnp.where(valid, height, _between(jnp.array(_SEARCHING, jnp.float32), phase))
    new = sweep(terrain, height, keys[2], sweep(terrain, height, keys[1], w, False), True)
    new = jnp.where(valid & ~is_valid(terrain, new), w, new)
    new, _ = jax.lax.scan(lambda x, k: (_jump_to_a_solution(terrain, k, x), None), new, keys[3:])
    return new


def begin(terrain: Terrain, keys: PRNGKeyArray, start: Array | None, draws: int) -> Chains:
    """From those rows of `start` that the prior allows, and else from its own draws."""
    keys, n, proposals = filled_up(keys), len(terrain.columns), terrain.proposals
    weights = jax.vmap(lambda key: proposals.fresh(jax.random.fold_in(key, 2**31 + 1), n))(keys)
    weights = jnp.where(
        proposals.prior.contains(weights[..., None]), weights, proposals.atoms.values[0]
    )
    if start is not None:
        given = jnp.where(proposals.prior.contains(start)[:, None], start, weights[: len(start)])
        weights = weights.at[: len(start)].set(given)
    valid = jax.vmap(lambda w: is_valid(terrain, w))(weights)
    kept = jnp.zeros((len(keys), draws, n), jnp.float32)
    return Chains(weights, valid, jnp.zeros(len(keys), jnp.float32), kept)


def move(terrain: Terrain, keys: PRNGKeyArray, state: Chains, index: Int[Array, ""]) -> Chains:
    """One move of every chain. Those without a solution look for one, in rounds that keep none."""
    course = terrain.course
    own = course.keys(filled_up(keys), index)
    weights = jax.vmap(lambda *chain: _move(terrain, index, *chain))(
        own, state.weights, state.valid
    )
    weights = jnp.where((state.valid | (index < course.skipped))[:, None], weights, state.weights)
    return Chains(
        weights,
        jax.vmap(lambda w: is_valid(terrain, w))(weights),
        state.accepted + jnp.any(weights != state.weights, axis=1).astype(jnp.float32),
        course.keep(state.draws, weights, index),
    )
