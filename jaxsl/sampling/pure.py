"""Driving a sampler from start to finish as one pure function, which callers can transform."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.inference.transfer import patterns_of
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.numerics.compiling import being_compiled, compiled, is_traced
from jaxsl.sampling.judging import judge
from jaxsl.sampling.keys import as_key, chain_keys
from jaxsl.sampling.outcome import Outcome, Trajectory
from jaxsl.sampling.sampler import Driver, Source, Stage


class Samples(NamedTuple):
    """One sample a chain, judged in float32. The fields are those of `Result`."""

    weights: Float[Array, "chains n"]
    stabilities: Float[Array, "chains m"]
    ok: Bool[Array, " chains"]
    errors: Int[Array, " chains"]
    converged: Bool[Array, " chains"]
    trajectory: Trajectory


def source_of(model: Model, instance: Instance, *others: object) -> Source:
    """On the default device. It is traced if any of the other arguments is."""
    traced = is_traced(model, instance, others) or being_compiled()
    return Source(model, instance, instance, patterns_of(instance), traced)


def run(
    stage: Stage, source: Source, key: PRNGKeyArray, chains: int, start: Array | None = None
) -> Outcome:
    """One batch, with the keys and the programs that `sample` would use."""
    keys = chain_keys(as_key(key), np.arange(count("chains", chains), dtype=np.uint32))
    return stage.run(source.target(stage), Driver(keys, start))


@compiled
def _judged(model: Model, patterns: Patterns, outcome: Any) -> Samples:
    stabilities = jax.vmap(patterns.stabilities)(outcome.weights)
    ok, errors = jax.vmap(lambda w, s: judge(model, w, s, patterns.given))(
        outcome.weights, stabilities
    )
    return Samples(outcome.weights, stabilities, ok, errors, outcome.converged, outcome.trajectory)


@compiled
def _unpadded(stabilities: Float[Array, "chains rows"], m: int) -> Array:
    return stabilities[:, :m]


def draw(stage: Stage, key: PRNGKeyArray, model: Model, instance: Instance, chains: int) -> Samples:
    """The judged samples of a sampler that needs no start."""
    source = source_of(model, instance, key)
    samples = _judged(source.rounded_model, source.patterns, run(stage, source, key, chains))
    return samples._replace(stabilities=_unpadded(samples.stabilities, instance.m))
