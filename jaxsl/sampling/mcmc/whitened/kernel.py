"""One move of whitened HMC: a fresh radius, a trajectory, and jumps to distant modes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.models.inferred import mean_square
from jaxsl.numerics.loops import only_if
from jaxsl.sampling.mcmc.kernel import Info, Tuning, folded, metropolis, moved, normals
from jaxsl.sampling.mcmc.leapfrog import leapfrog, steps_of
from jaxsl.sampling.mcmc.whitened.target import WhitenedTarget
from jaxsl.sampling.mcmc.whitened.trajectory import flow, launch

# Fitted: `python -m benchmarks.constants whitened-moves`.
_ACCEPTANCE, _LEAST_ACCEPTANCE = 0.85, 0.3
# A rise of the energy at which a chain would never turn to its mirror image.
_HOPELESS = 30.0
# The draws from a Gaussian like the prior that a chain may jump to, in one move.
_CANDIDATES = 64
# The leaps of single weights between the peaks of a prior, in one move.
_LEAPS = 32


class WhitenedChains(NamedTuple):
    position: Float[Array, "chains n"]
    valid: Bool[Array, " chains"]
    turning: Bool[Array, " chains"]  # its mirror image is worth trying after the tuning moves too
    gradient: Float[Array, "chains n"]


def init(target: WhitenedTarget, positions: Float[Array, "chains n"]) -> WhitenedChains:
    valid = target.allows(positions)
    return WhitenedChains(
        positions, valid, jnp.zeros_like(valid), target.gradient(positions, valid)
    )


def _jumped(target: WhitenedTarget, chains: WhitenedChains, positions: Array) -> WhitenedChains:
    return chains._replace(position=positions, gradient=target.gradient(positions, chains.valid))


def _mirrored(target: WhitenedTarget, keys: PRNGKeyArray, chains: WhitenedChains) -> WhitenedChains:
    """Choose between w and −w by their weights."""
    u, rise = chains.position, target.rise(chains.position, -chains.position)
    noise = jax.vmap(lambda key: jax.random.logistic(key, (), jnp.float32))(keys)
    turns = chains.valid & (rise < noise) & target.allows(-u)
    chains = chains._replace(turning=chains.turning | (rise < _HOPELESS))
    return _jumped(target, chains, jnp.where(turns[:, None], -u, u))


def _redrawn(target: WhitenedTarget, keys: PRNGKeyArray, chains: WhitenedChains) -> WhitenedChains:
    """Choose among each chain's position and blind draws, by their importance."""
    preconditioner, n = target.preconditioner, chains.position.shape[1]
    widths = jnp.sqrt(mean_square(target.model.prior, jnp.float32)) / preconditioner.scales[None]

    def one(key: PRNGKeyArray, u: Array) -> Array:
        first, second = jax.random.split(key)
        options = jnp.vstack([u, widths * jax.random.normal(first, (_CANDIDATES, n), jnp.float32)])
        logs = jnp.sum((options / widths) ** 2, axis=1) / 2 - target.energy(options)
        allowed = target.allows(options).at[0].set(True) & ~jnp.isnan(logs)
        noise = jax.random.gumbel(second, logs.shape, logs.dtype)
        return options[jnp.argmax(jnp.where(allowed, logs + noise, -jnp.inf))]

    drawn = jax.lax.map(lambda chain: one(*chain), (keys, chains.position), batch_size=32)
    return _jumped(target, chains, jnp.where(chains.valid[:, None], drawn, chains.position))


def _leapt(target: WhitenedTarget, keys: PRNGKeyArray, chains: WhitenedChains) -> WhitenedChains:
    """Offer single weights a leap into another peak of the prior, with a Metropolis test.

    A leap is the difference of two numbers among the prior's breaks and the chain's other weights.
    Neither depends on the weight that leaps, so the proposal is symmetric.
    """
    n, listed = chains.position.shape[1], getattr(target.model.prior, "breaks", ())
    breaks = jnp.array([*listed] * max(n // max(len(listed), 1), 1), jnp.float32)

    def proposed(key: PRNGKeyArray, u: Float[Array, " n"]) -> Float[Array, " n"]:
        first, second = jax.random.split(key)
        site = jax.random.randint(first, (), 0, n, jnp.int32)
        pool = jnp.append(target.preconditioner.weights(u).at[site].set(0), breaks)
        start, end = pool[jax.random.randint(second, (2,), 0, len(pool), jnp.int32)]
        return u + target.preconditioner.position(jnp.zeros_like(u).at[site].set(end - start))

    def leap(index: Array, u: Float[Array, "chains n"]) -> Float[Array, "chains n"]:
        there = jax.vmap(proposed)(folded(keys, index), u)
        passed = metropolis(folded(keys, index), target.rise(u, there))
        return jnp.where((chains.valid & passed & target.allows(there))[:, None], there, u)

    return _jumped(target, chains, jax.lax.fori_loop(0, _LEAPS, leap, chains.position))


def _hopped(target: WhitenedTarget, keys: PRNGKeyArray, chains: WhitenedChains) -> WhitenedChains:
    """Propose to carry each chain into another of the mixture's modes, and test that."""
    mixture, u = target.mixture, chains.position
    assert mixture is not None
    there, energies = jax.vmap(mixture.hopped)(keys, u), jax.vmap(mixture.energy)
    passed = metropolis(keys, target.rise(u, there) - (energies(there) - energies(u)))
    taken = mixture.hops & chains.valid & passed & target.allows(there)
    return _jumped(target, chains, jnp.where(taken[:, None], there, u))


def _aim(target: WhitenedTarget) -> Float[Array, ""] | float:
    """Return the share of moves that are to pass.

    With very little noise, rounding alone turns some down, and no shorter step would mend that.
    """
    if target.walls is not None:
        return _ACCEPTANCE
    rounding = target.coarseness * target.patterns.shape[0] ** 0.5
    return jnp.maximum(_ACCEPTANCE * jnp.exp(-rounding / 2), _LEAST_ACCEPTANCE)


def step(
    target: WhitenedTarget, keys: PRNGKeyArray, chains: WhitenedChains, tuning: Tuning
) -> tuple[WhitenedChains, Info]:
    """Walls that close in do so like pistons. The move then has no test, and gives a weight."""
    preconditioner, walls, tempering = (
        target.preconditioner,
        target.tempered_walls(),
        target.tempering,
    )
    if target.mixture is not None:
        chains = _hopped(target, folded(keys, 3), chains)
    u, slope, n = chains.position, chains.gradient, chains.position.shape[1]
    lifted = preconditioner.on_sphere and tempering is None
    noise = normals(keys, 2 * n if lifted else n)
    if lifted:
        radii = jnp.sqrt(jnp.mean(noise[:, n:] ** 2, axis=1)) / jax.vmap(preconditioner.radius)(u)
        pull, radii = preconditioner.scales[None] ** 2 * u, radii[:, None]
        u, slope = u * radii, (slope - pull) / radii + pull * radii  # the rest sees only directions
    (steps, step_size), closing = steps_of(tuning), jnp.float32(0)
    push = None
    if tempering is not None and walls is not None and walls.flat:
        push = tempering.closing
        closing = jnp.where(walls.hard, push / (steps.astype(u.dtype) * step_size), 0)

    start = jax.vmap(functools.partial(launch, preconditioner, walls))(u, noise[:, :n])
    gradient = functools.partial(target.gradient, valid=chains.valid)
    slope = slope if tempering is None else gradient(u)  # SMC says itself which are valid
    end = leapfrog(
        functools.partial(flow, preconditioner, walls, closing),
        gradient,
        start,
        slope,
        steps,
        step_size,
        bounces=walls is not None,
    )
    rise = target.smooth_rise(u, end.position) + end.kinetic
    passed = end.arrived & metropolis(keys, rise - end.work)
    # A fresh radius would round the weights anew, so a chain that stays keeps its old one.
    before, (chains, accepted) = chains, moved(target, chains, end.position, passed)
    taken = jnp.any(chains.position != before.position, axis=1, keepdims=True)
    chains = chains._replace(gradient=jnp.where(taken, end.gradient, chains.gradient))
    if walls is not None:  # a chain that has come inside them feels the whole gradient from now on
        entered = jnp.any(chains.valid != before.valid)
        chains = only_if(entered, lambda now: _jumped(target, now, now.position), chains)
    log_weight = None
    if push is not None:
        pushed = push > 0
        chains = chains._replace(position=jnp.where(pushed, end.position, chains.position))
        log_weight = jnp.where(pushed, jnp.where(end.arrived, -rise, -jnp.inf), 0)

    if target.shape.two_sided:
        tried = tuning.adapting | chains.turning.any()
        chains = only_if(tried, functools.partial(_mirrored, target, folded(keys, 1)), chains)
    if target.shape.scattered and tempering is None:
        chains = _redrawn(target, folded(keys, 2), chains)
    if target.shape.peaked:
        chains = _leapt(target, folded(keys, 4), chains)
    return chains, Info(accepted, passed, _aim(target), log_weight, diffusive=False)
