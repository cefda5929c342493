"""Annealed single-flip MCMC for binary weights: the baseline that SL is measured against."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsl.models.factor import Factor
from jaxsl.sampling.localization import Outcome, Trajectory
from jaxsl.sampling.patterns import Patterns, product
from jaxsl.sampling.softening import soft_energy

# Sweeps at effort 1: this many, or as many as make this many flips, since small N is cheap.
_SWEEPS, _FLIPS = 200, 40_000
# τ falls linearly from 1 to 0 over this share of the sweeps. The rest are at the target.
_ANNEALED_SHARE = 0.75
# The chains count as mixed if, over the sweeps at the target, each forgets all but this share of
# what it had in common with itself beyond what it has with the others.
_MEMORY = 0.1


class Annealing(NamedTuple):
    """The state of a batch."""

    weights: Float[Array, "chains n"]
    annealed: Float[Array, "chains n"]  # the weights when τ reached 0
    overlaps: Float[Array, " sweeps"]  # between neighbouring chains, after each sweep
    errors: Float[Array, " sweeps"]


def default_sweeps(n: int, effort: float) -> int:
    """The number of sweeps for N weights."""
    return max(4, round(effort * max(_SWEEPS, _FLIPS / n)))


def _signs(key: PRNGKeyArray, n: int, share: Array | float) -> Float[Array, " n"]:
    """−1 with probability `share`, and else +1."""
    return 1 - 2 * (jax.random.uniform(key, (n,), jnp.float32) < share).astype(jnp.float32)


def _sweep(
    factor: Factor,
    columns: Float[Array, "n m"],
    present: Array,
    tau: Array,
    key: PRNGKeyArray,
    w: Array,
) -> Array:
    """One chain: a heat-bath update of each weight in turn, then one of many at once."""
    n = len(w)

    def energy(sums: Array) -> Array:
        # The sums are not divided by √N until here, so that for ±1 patterns they stay exact.
        return jnp.sum(soft_energy(factor, sums / n**0.5, tau), where=present)

    def update(
        state: tuple[Array, Array], site: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        (sums, old), (column, weight, threshold) = state, site
        new = energy(sums - 2 * weight * column)
        flipped = new - old < threshold
        change = jnp.where(flipped, -2 * weight, 0)
        return (sums + change * column, jnp.where(flipped, new, old)), weight + change

    noise_key, size_key, jump_key = jax.random.split(key, 3)
    thresholds = jax.random.logistic(noise_key, (n + 1,), jnp.float32)
    sums = product(w, columns)
    (_, old), w = jax.lax.scan(update, (sums, energy(sums)), (columns, w, thresholds[:n]))
    # Single flips cannot pass between separate groups of solutions. At small N this jump can.
    far = w * _signs(
        jump_key, n, 0.5 * (2 / max(n, 2)) ** jax.random.uniform(size_key, (), jnp.float32)
    )
    return jnp.where(energy(product(far, columns)) - old < thresholds[n], far, w)


@eqx.filter_jit
def begin(keys: PRNGKeyArray, n: int, sweeps: int) -> Annealing:
    """Random weights."""
    weights = jax.vmap(lambda key: _signs(jax.random.fold_in(key, sweeps), n, 0.5))(keys)
    return Annealing(weights, weights, *jnp.zeros((2, sweeps), jnp.float32))


def _neighbour_overlaps(first: Array, second: Array) -> Array:
    return jnp.mean(first * jnp.roll(second, 1, axis=0), axis=1)


@eqx.filter_jit
def advance(
    factor: Factor,
    patterns: Patterns,
    keys: PRNGKeyArray,
    state: Annealing,
    start: Int[Array, ""],
    stop: Int[Array, ""],
) -> Annealing:
    """Do the sweeps from `start` up to `stop`."""
    columns = (jnp.sign(patterns.signs)[:, None] * patterns.matrix).T

    def sweep(index: Array, state: Annealing) -> Annealing:
        tau = jnp.maximum(
            1 - index.astype(jnp.float32) / (_ANNEALED_SHARE * state.overlaps.size), 0
        )
        weights = jax.vmap(
            lambda key, w: _sweep(
                factor, columns, patterns.present, tau, jax.random.fold_in(key, index), w
            )
        )(keys, state.weights)
        overlaps = _neighbour_overlaps(weights, weights)
        return Annealing(
            weights,
            jnp.where(tau > 0, weights, state.annealed),
            state.overlaps.at[index].set(jnp.mean(overlaps)),
            state.errors.at[index].set(jnp.std(overlaps) / len(keys) ** 0.5),
        )

    return jax.lax.fori_loop(start, stop, sweep, state)


@eqx.filter_jit
def finish(state: Annealing) -> Outcome:
    """The samples. Time is counted in sweeps, and the chains converged if they still mix."""
    chains, sweeps = len(state.weights), state.overlaps.size
    own = jnp.mean(state.weights * state.annealed, axis=1)
    others = _neighbour_overlaps(state.weights, state.annealed)
    slack = _MEMORY * (1 - jnp.mean(others)) + 3 * jnp.std(own - others) / chains**0.5
    mixed = (jnp.mean(own - others) <= slack) & (chains > 1)
    trajectory = Trajectory(
        times=jnp.arange(1, sweeps + 1, dtype=jnp.float32),
        overlap=state.overlaps,
        error=state.errors,
        iterations=jnp.ones(sweeps, jnp.int32),
        converged=jnp.ones(sweeps, bool).at[-1].set(mixed),
    )
    none = jnp.zeros(chains, bool)
    return Outcome(state.weights, ~none, none, none, none, trajectory)
