"""Driving a sampler from start to finish as one pure function, which callers can transform."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.inference.transfer import patterns_of
from jaxsl.io.memory import require_memory
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.numerics.compiling import being_compiled, compiled, is_traced
from jaxsl.numerics.hardware import default_device
from jaxsl.numerics.loop_derivatives import derivative_only_if
from jaxsl.sampling.judging import judge
from jaxsl.sampling.keys import as_key, chain_keys
from jaxsl.sampling.outcome import Outcome, Trajectory
from jaxsl.sampling.sampler import COPIES, Driver, Source, Stage, check_chains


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


def _check_size(stage: Stage, m: int, n: int, chains: int) -> None:
    """Refuse a batch that is past the limits, or that cannot fit on the default device."""
    check_chains(chains)
    size = 4 * COPIES * chains * (m + n) + stage.memory(m, n, chains)
    require_memory(size, f"A batch of {chains:,} chains with N = {n}", default_device())


def run(
    stage: Stage, source: Source, key: PRNGKeyArray, chains: int, start: Array | None = None
) -> Outcome:
    """One batch, with the keys and the programs that `sample` would use."""
    _check_size(stage, *source.patterns.shape, count("chains", chains))
    keys = chain_keys(as_key(key), np.arange(chains, dtype=np.uint32))
    return stage.run(source.target(stage), Driver(keys, start))


@compiled
def _judged(model: Model, patterns: Patterns, outcome: Any) -> Samples:
    weights = derivative_only_if(outcome.converged, outcome.weights)
    stabilities = jax.vmap(patterns.stabilities)(weights)
    ok, errors = jax.vmap(lambda w, s: judge(model, w, s, patterns.given))(weights, stabilities)
    return Samples(weights, stabilities, ok, errors, outcome.converged, outcome.trajectory)


@compiled
def _unpadded(stabilities: Float[Array, "chains rows"], m: int) -> Array:
    return stabilities[:, :m]


def draw(stage: Stage, key: PRNGKeyArray, model: Model, instance: Instance, chains: int) -> Samples:
    """The judged samples of a sampler that needs no start."""
    source = source_of(model, instance, key)
    samples = _judged(source.rounded_model, source.patterns, run(stage, source, key, chains))
    return samples._replace(stabilities=_unpadded(samples.stabilities, instance.m))
