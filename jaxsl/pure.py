"""What can be told from finished samples.

Driving a sampler from start to finish as one pure function, which callers can transform.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxsl.backend.compiling import being_compiled, compiled, is_traced
from jaxsl.backend.hardware import default_device
from jaxsl.backend.memory import require_memory
from jaxsl.keys import as_key, chain_keys
from jaxsl.models.factor import allows
from jaxsl.models.instance import Instance, offsets_of, row_blocks
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.numerics.derivatives import derivative_only_if
from jaxsl.patterns.linear_map import Patterns, patterns_of
from jaxsl.stage import COPIES, Driver, Outcome, Source, Stage, Trajectory, check_chains


def judge(model: Model, weights: Any, stabilities: Any, counted: Any = True) -> tuple[Any, Any]:
    """Each chain's `ok` and its number of errors, from its weights alone, in NumPy or JAX.

    NaN is on no support, so a chain that holds one is not `ok`. Only the `counted` rows matter.
    """
    ok = model.prior.contains(weights) & allows(model.factor, stabilities).all(-1, where=counted)
    return ok, model.factor.is_error(stabilities).sum(-1, where=counted)


def exact_stabilities(instance: Instance, weights: np.ndarray) -> np.ndarray:
    """The stabilities in float64, of the patterns as given, a block of rows at a time."""
    patterns, weights = np.asarray(instance.patterns), np.asarray(weights, np.float64)
    stabilities = np.empty((len(weights), instance.m))
    with np.errstate(invalid="ignore"):
        for rows in row_blocks(patterns):
            stabilities[:, rows] = weights @ np.asarray(patterns[rows], np.float64).T
    stabilities /= np.asarray(instance.labels, np.float64) * np.sqrt(instance.n)
    if instance.offsets is not None:
        stabilities -= offsets_of(instance)
    return stabilities


def mean_overlap(weights: np.ndarray) -> tuple[float, float]:
    """The mean of w·w′/N over pairs of different rows, and its jackknife standard error."""
    count, n = weights.shape
    if count < 2:
        return np.nan, np.nan
    weights = np.asarray(weights, np.float64)
    with_others = (weights @ weights.sum(axis=0) - np.sum(weights**2, axis=1)) / n
    total = with_others.sum()
    overlap = float(total / (count * (count - 1)))
    if count < 3:
        return overlap, np.nan
    left_out = (total - 2 * with_others) / ((count - 1) * (count - 2))
    return overlap, float(np.sqrt((count - 1) * left_out.var()))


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
