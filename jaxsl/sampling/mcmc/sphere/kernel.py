"""HMC on the sphere (Byrne and Girolami, arXiv 1301.6064).

Motion along great circles alternates with kicks from the gradient. A flat measure needs no kicks,
and every move is accepted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.models.factor import allows, is_stepwise, log_weight_in_hull
from jaxsl.sampling.mcmc.kernel import ChainTarget, Info, Tuning, metropolis, moved, normals
from jaxsl.sampling.mcmc.leapfrog import leapfrog, steps_of
from jaxsl.sampling.mcmc.sphere.billiard import Gram, billiard

# The unit of length is this many times the spread √(1 − q) of the samples, up to a limit.
# Fitted: `python -m benchmarks.constants reach`.
_REACH, _WIDEST = 1.0, 0.75
# Bounces between two kicks, in units of M + N. A move that needs more is refused.
_MOST_BOUNCES = 50
_ACCEPTANCE = 0.7
# A move has to end this far inside the constraints, in units of the row's length, so that the
# sample is still inside when it is checked in float64.
_GUARD = 2e-6


class SphereTarget(ChainTarget):
    """The positions are the weights."""

    gram: Gram | None  # None if the factor has no walls to bounce off

    def start(self, keys: PRNGKeyArray, weights: Array | None) -> Array:
        assert weights is not None
        return weights

    def allows(self, positions: Array, guard: float = _GUARD) -> Bool[Array, " chains"]:
        (prior, factor), patterns = (self.model.prior, self.model.factor), self.patterns

        def one(w: Array) -> Array:
            s, gap = patterns.forward(w), guard * jnp.sqrt(patterns.norms)
            allowed = allows(factor, s - gap) & allows(factor, s + gap)
            return jnp.all(allowed, where=patterns.present) & prior.contains(w)

        return jax.vmap(one)(positions)

    def energy(self, w: Float[Array, " n"]) -> Float[Array, ""]:
        """Of the sloping parts only: the billiard pays for the jumps of a flat factor by itself."""
        energy = -jnp.sum(self.model.prior.log_weight(w))
        if not is_stepwise(self.model.factor):
            # log ψ may have no slope at a row of zeros, and the inner choice keeps that NaN out.
            present = self.patterns.present
            terms = log_weight_in_hull(
                self.model.factor, jnp.where(present, self.patterns.forward(w), 0)
            )
            energy -= jnp.sum(terms, where=present)
        return energy


class SphereChains(NamedTuple):
    position: Float[Array, "chains n"]
    valid: Bool[Array, " chains"]
    unit: Float[Array, " chains"]  # of length, which is the same for all


class _Motion(NamedTuple):
    position: Float[Array, "chains n"]
    velocity: Float[Array, "chains n"]


def _tangent(w: Array, x: Array) -> Array:
    return x - w * jnp.mean(w * x, axis=-1, keepdims=True)


def _along_great_circle(motion: _Motion, times: Float[Array, " chains"]) -> _Motion:
    """Move each chain freely for its time."""
    w, velocity = motion
    speed = jnp.sqrt(jnp.mean(velocity**2, axis=1, keepdims=True)) + 1e-30
    cos, sin = jnp.cos(speed * times[:, None]), jnp.sin(speed * times[:, None])
    return _Motion(cos * w + sin / speed * velocity, cos * velocity - sin * speed * w)


def init(target: SphereTarget, positions: Float[Array, "chains n"]) -> SphereChains:
    """The spread of the starts sets the length of a move."""
    valid = target.allows(positions, guard=0.0)
    count = jnp.sum(valid, dtype=jnp.float32)
    centre = jnp.sum(positions, axis=0, where=valid[:, None]) / jnp.maximum(count, 1)
    spread = (1 - jnp.mean(centre**2)) * count / jnp.maximum(count - 1, 1)
    # One chain, or copies of one start, say nothing about the spread.
    unit = jnp.minimum(_REACH * jnp.sqrt(jnp.where(spread > 1e-6, spread, 0.25)), _WIDEST)
    return SphereChains(positions, valid, jnp.full(len(valid), unit))


def step(
    target: SphereTarget, keys: PRNGKeyArray, chains: SphereChains, tuning: Tuning
) -> tuple[SphereChains, Info]:
    """One trajectory. Chains that are not valid stay where they are."""
    model, (m, n), w = target.model, target.patterns.shape, chains.position

    def flow(motion: _Motion, times: Array) -> tuple[_Motion, Array]:
        times = jnp.where(chains.valid, times, 0)
        if target.gram is None:
            (w, velocity), arrived = _along_great_circle(motion, times), times >= 0
        else:
            given = model.factor, target.patterns, target.gram, *motion, times
            w, velocity, arrived = billiard(*given, _MOST_BOUNCES * (m + n))
        w /= jnp.sqrt(jnp.mean(w**2, axis=1, keepdims=True))
        return _Motion(w, _tangent(w, velocity)), arrived

    def gradient(w: Array) -> Array:
        return _tangent(w, jax.vmap(jax.grad(target.energy))(w))

    flat = is_stepwise(model.factor) and model.prior.uniform_on_support
    steps, step_size = (1, tuning.duration) if flat else steps_of(tuning)
    start = _Motion(w, _tangent(w, normals(keys, n)))
    size, bounces = chains.unit[0] * step_size, target.gram is not None
    end = leapfrog(flow, gradient, start, gradient(w), steps, size, bounces)
    rise = jax.vmap(target.energy)(end.position) - jax.vmap(target.energy)(w)
    passed = end.arrived & metropolis(keys, rise + end.kinetic - end.work)
    proposals = jnp.where(chains.valid[:, None], end.position, jnp.nan)
    chains, accepted = moved(target, chains, proposals, passed)
    return chains, Info(accepted, passed, _ACCEPTANCE, diffusive=False)
