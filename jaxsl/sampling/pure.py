"""Driving a sampler from start to finish as one pure function, which callers can transform."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.inference.transfer import patterns_of
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, count
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.sampling.judging import judge
from jaxsl.sampling.keys import as_key, chain_keys
from jaxsl.sampling.outcome import Outcome, Trajectory
from jaxsl.sampling.sampler import Sampler, Target, advance, begin, finish


class Samples(NamedTuple):
    """One sample a chain, judged in float32. The fields are those of `Result`."""

    weights: Float[Array, "chains n"]
    stabilities: Float[Array, "chains m"]
    ok: Bool[Array, " chains"]
    errors: Int[Array, " chains"]
    converged: Bool[Array, " chains"]
    trajectory: Trajectory


def prepared(sampler: Sampler[Any], model: Model, instance: Instance) -> Target:
    """The sampler's target, on the default device."""
    return sampler.prepare(cast(model, jnp.float32), patterns_of(instance))


def run_through(
    sampler: Sampler[Any], target: Target, key: Any, chains: int, start: Array | None = None
) -> Outcome:
    """One batch, with the keys and the programs that `sample` would use."""
    keys = chain_keys(as_key(key), np.arange(count("chains", chains), dtype=np.uint32))
    steps: Any = 0, sampler.length(target)  # a loop can be reversed only if its length is known
    steps = steps if is_traced(target) else tuple(map(np.int32, steps))
    state = advance(sampler, target, keys, begin(sampler, target, keys, start), *steps)
    return finish(sampler, target, state)


@compiled
def _judged(model: Model, patterns: Patterns, outcome: Any) -> Samples:
    stabilities = jax.vmap(patterns.stabilities)(outcome.weights)
    ok, errors = judge(model, outcome.weights, stabilities, patterns.given[None])
    return Samples(outcome.weights, stabilities, ok, errors, outcome.converged, outcome.trajectory)


@compiled
def _unpadded(stabilities: Float[Array, "chains rows"], m: int) -> Array:
    return stabilities[:, :m]


def draw(
    sampler: Sampler[Any], key: PRNGKeyArray, model: Model, instance: Instance, chains: int
) -> Samples:
    """The judged samples of a sampler that needs no start."""
    target = prepared(sampler, model, instance)
    outcome = run_through(sampler, target, key, chains)
    samples = _judged(cast(model, jnp.float32), target.patterns, outcome)
    return samples._replace(stabilities=_unpadded(samples.stabilities, instance.m))
