"""A run as batches of chains, with a checkpoint after each."""

import hashlib
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.io.archive import PathLike, check_writable, read_archive, write_archive
from jaxsl.io.records import to_record
from jaxsl.models.instance import Instance, row_blocks
from jaxsl.models.model import Model
from jaxsl.runs.engine import Arrays, Report
from jaxsl.runs.settings import settings_record
from jaxsl.sampling.localization import Trajectory, chain_keys

_NAMES = {"data": "patterns or labels", "key": "key (seed)", "weight": "factor"}


class Checkpoint:
    """A file of finished batches, tied to the data, the model, the key and the settings."""

    def __init__(
        self,
        path: PathLike,
        key: PRNGKeyArray,
        model: Model,
        instance: Instance,
        settings: dict[str, Any],
    ) -> None:
        check_writable(path)
        patterns, digest = (
            np.asarray(instance.patterns),
            hashlib.sha256(np.asarray(instance.labels).tobytes()),
        )
        for rows in row_blocks(patterns):
            digest.update(np.ascontiguousarray(patterns[rows], np.float64).tobytes())
        # A function of the user's own is known only by its name, so its values are compared too.
        lower, upper = (float(np.clip(end, -3, 3)) for end in model.factor.support)
        weight = model.factor.log_weight(jnp.linspace(lower, upper, 9, dtype=jnp.float32)[1:-1])
        self.path = Path(path).expanduser()
        self.identity = {
            "data": digest.hexdigest(),
            "model": to_record(model),
            "weight": [f"{value:.4g}" for value in np.asarray(weight)],
            "key": np.asarray(jax.random.key_data(key)).tolist(),
            **settings_record(settings),
        }

    def load(self, resume: bool) -> Arrays:
        """The batches that are already done."""
        if not self.path.exists():
            return {}
        if not resume:
            raise ValueError(
                f"{self.path} holds an unfinished run. Continue it with resume=True (--resume), "
                "or delete the file."
            )
        header, arrays = read_archive(self.path, "checkpoint")
        names = [_NAMES.get(k, k) for k, v in self.identity.items() if header["run"].get(k) != v]
        if names:
            raise ValueError(f"{self.path} is from another run. What differs: {', '.join(names)}.")
        return arrays

    def save(self, arrays: Arrays) -> None:
        """Replace the file, atomically."""
        write_archive(self.path, "checkpoint", {"run": self.identity}, arrays)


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
        keys = chain_keys(
            key, jnp.asarray(np.arange(index * batch, (index + 1) * batch, dtype=np.uint32))
        )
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
