"""Giving the point w = 0 its share of the samples, after moves that have kept off it.

A run as batches of chains.
"""

import math

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.keys import chain_keys
from jaxsl.models.instance import offsets_of
from jaxsl.models.zero import log_mass_of_zero
from jaxsl.run.checkpoint import Checkpoint
from jaxsl.run.devices import Placement
from jaxsl.run.engine import Engine, Tick, part_of
from jaxsl.run.plan import Plan
from jaxsl.run.smc import Smc, population_size
from jaxsl.smc.population import ExtinctError
from jaxsl.stage import Arrays, Source, Trajectory

# The share is measured at the effort 1 for so many chains. Its error then stays below theirs.
_CHAINS_AN_EFFORT = 256


def with_zero(key: PRNGKeyArray, source: Source, placement: Placement, arrays: Arrays) -> Arrays:
    """The judged arrays, with each chain put at 0 with the probability that the measure gives."""
    log_mass, chains = log_mass_of_zero(source.model, source.instance), len(arrays["ok"])
    if log_mass == -math.inf:
        return arrays
    count_key, choice_key = jax.random.split(jax.random.fold_in(key, 2**32 - 1))
    effort = max(1.0, chains / _CHAINS_AN_EFFORT)
    try:
        found = Smc(
            count_key, source, placement, effort, population_size(source.instance)
        ).with_atoms()
        share, known = math.exp(log_mass - found.log_z), not found.doubt
        known |= log_mass < found.log_z - 5 * found.error - 10  # a poor count only falls short
    except ExtinctError:
        share, known = 1.0, False
    seed = np.asarray(jax.random.key_data(choice_key))
    chosen = np.random.default_rng(seed).random(chains) < share
    errors = source.model.factor.is_error(-offsets_of(source.instance)).sum()
    values = {"weights": 0, "draws": 0, "ok": True, "errors": errors, "converged": True}
    changed = {name: arrays[name].copy() for name in values if name in arrays}
    for name, array in changed.items():
        array[chosen] = values[name]
    return arrays | changed | {"converged": changed["converged"] & known}


def _joined(parts: list[Arrays]) -> Arrays:
    """A checkpoint of another release may lack some figures of the chains, which are then NaN.

    Its trajectory is left out if it is on other times.
    """

    def filled(part: Arrays, name: str) -> np.ndarray:
        return part[name] if name in part else np.full(len(part["weights"]), np.nan)

    def joined(name: str) -> np.ndarray:
        rows = [filled(part, name) for part in parts]
        if name.startswith("trajectory_"):
            rows = [x for x in rows if x.shape[1:] == rows[-1].shape[1:]]
        return np.concatenate(rows)

    return {name: joined(name) for name in parts[-1]}


def run_batches(
    engine: Engine,
    plan: Plan,
    key: PRNGKeyArray,
    report: Tick,
    checkpoint: Checkpoint | None = None,
    start: np.ndarray | None = None,
) -> Arrays:
    """Run each batch that the checkpoint lacks, from the weights `start` if given, and join them.

    The last batch is filled up with further chains, which are dropped, so that it compiles nothing.
    """
    batches = math.ceil(plan.chains / plan.batch)
    parts = []
    if checkpoint and checkpoint.done:
        weights = np.split(checkpoint.done["weights"], checkpoint.chains // plan.batch)
        parts.append(checkpoint.done | _joined([engine.judge(batch) for batch in weights]))
    for index in range(checkpoint.chains // plan.batch if checkpoint else 0, batches):
        chains = np.arange(index * plan.batch, (index + 1) * plan.batch, dtype=np.uint32)
        first = None if start is None else start[chains % plan.chains]
        parts.append(engine.run(chain_keys(key, chains), part_of(report, index, batches), first))
        if checkpoint:
            checkpoint.save(_joined(parts))
    arrays = {
        name: x if name.startswith("trajectory_") else x[: plan.chains]
        for name, x in _joined(parts).items()
    }
    if plan.samplers[-1].keeps_off_zero:
        return with_zero(key, engine.source, engine.placement, arrays)
    return arrays


def merged_trajectory(arrays: Arrays) -> Trajectory:
    """One trajectory from those of the batches. The iterations are those of the slowest."""
    if "trajectory_times" not in arrays:
        return Trajectory._make(np.empty(0, kind) for kind in (float, float, float, int, bool))
    rows = Trajectory._make(arrays[f"trajectory_{name}"] for name in Trajectory._fields)
    return Trajectory(
        times=rows.times[0],
        overlap=rows.overlap.mean(axis=0),
        error=np.sqrt(np.sum(rows.error**2, axis=0)) / len(rows.error),
        iterations=rows.iterations.max(axis=0),
        converged=rows.converged.all(axis=0),
    )
