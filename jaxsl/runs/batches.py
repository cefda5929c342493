"""A run as batches of chains."""

import math

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.runs.at_zero import with_zero
from jaxsl.runs.checkpoint import Checkpoint
from jaxsl.runs.engine import Engine
from jaxsl.runs.plan import Plan
from jaxsl.runs.progress import Tick, part_of
from jaxsl.sampling.keys import chain_keys
from jaxsl.sampling.outcome import Arrays, Trajectory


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
