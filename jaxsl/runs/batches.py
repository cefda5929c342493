"""A run as batches of chains."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.runs.engine import Arrays
from jaxsl.runs.progress import Tick
from jaxsl.sampling.localization import Trajectory
from jaxsl.sampling.noise import chain_keys


def run_batches(
    run: Callable[[PRNGKeyArray, int, Tick], Arrays],
    key: PRNGKeyArray,
    chains: int,
    batch: int,
    report: Tick,
    done: Arrays,
    save: Callable[[Arrays], None] | None = None,
) -> Arrays:
    """Call `run(keys, first, report)` on each batch that is not done, and join what they return.

    The last batch is filled up with further chains, which are dropped, so that it compiles nothing.
    """
    batches, parts = math.ceil(chains / batch), [done] if done else []

    def tick(index: int, share: float) -> None:
        report((index + share) / batches)

    def joined() -> Arrays:
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    for index in range(len(done.get("weights", ())) // batch, batches):
        keys = chain_keys(key, np.arange(index * batch, (index + 1) * batch, dtype=np.uint32))
        parts.append(run(keys, index * batch, functools.partial(tick, index)))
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
