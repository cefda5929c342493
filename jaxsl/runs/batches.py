"""A run as batches of chains."""

import math
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.runs.engine import Arrays, Report
from jaxsl.sampling.localization import Trajectory
from jaxsl.sampling.noise import chain_keys


def run_batches(
    run: Any,
    key: PRNGKeyArray,
    chains: int,
    batch: int,
    report: Report,
    done: Arrays,
    save: Any = None,
) -> Arrays:
    """Call `run(keys, first, report)` on each batch that is not done, and join what they return.

    The last batch is filled up with further chains, which are dropped, so that it compiles nothing.
    """
    batches, parts = math.ceil(chains / batch), [done] if done else []

    def joined() -> Arrays:
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    for index in range(len(done.get("weights", ())) // batch, batches):
        keys = chain_keys(key, np.arange(index * batch, (index + 1) * batch, dtype=np.uint32))
        parts.append(
            run(keys, index * batch, lambda share, index=index: report((index + share) / batches))
        )
        if save is not None:
            save(joined())
    return {
        name: x if name.startswith("trajectory_") else x[:chains] for name, x in joined().items()
    }


def merged_trajectory(arrays: Arrays) -> Trajectory:
    """One trajectory from those of the batches. The iterations are those of the slowest."""
    rows: Any = Trajectory._make(arrays[f"trajectory_{name}"] for name in Trajectory._fields)
    return Trajectory(
        times=rows.times[0],
        overlap=rows.overlap.mean(axis=0),
        error=np.sqrt(np.sum(rows.error**2, axis=0)) / len(rows.error),
        iterations=rows.iterations.max(axis=0),
        converged=rows.converged.all(axis=0),
    )
