"""Checkpoints, and what makes two runs the same."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.io.storage.archive import PathLike, check_writable, read_archive, write_archive
from jaxsl.io.storage.records import to_record
from jaxsl.models.instance import Instance, row_blocks
from jaxsl.models.model import Model
from jaxsl.runs.devices import Placement
from jaxsl.runs.plan import Plan
from jaxsl.runs.settings import settings_record
from jaxsl.sampling.outcome import Arrays

_NAMES = {"data": "patterns or labels", "key": "key (seed)", "weight": "factor"}


def identity(
    key: PRNGKeyArray, model: Model, instance: Instance, settings: dict[str, Any]
) -> dict[str, Any]:
    """Everything that decides a run's samples, as JSON values."""
    patterns = np.asarray(instance.patterns)
    digest = hashlib.sha256(np.asarray(instance.labels).tobytes())
    for rows in row_blocks(patterns):
        digest.update(np.ascontiguousarray(patterns[rows], np.float64).tobytes())
    # A function of the user's own is known only by its name, so its values are compared too.
    lower, upper = (float(np.clip(end, -3, 3)) for end in model.factor.support)
    weight = model.factor.log_weight(jnp.linspace(lower, upper, 9, dtype=jnp.float32)[1:-1])
    return {
        "data": digest.hexdigest(),
        "model": to_record(model),
        "weight": [f"{value:.4g}" for value in np.asarray(weight)],
        "key": np.asarray(jax.random.key_data(key)).tolist(),
        **settings_record(settings),
    }


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The file of a run's finished batches, and those that it held when the run began."""

    path: Path
    identity: dict[str, Any]
    done: Arrays
    writes: bool  # of several processes, only one does

    @property
    def chains(self) -> int:
        """How many were done."""
        return len(self.done.get("weights", ()))

    def save(self, arrays: Arrays) -> None:
        """Replace the file, atomically."""
        if self.writes:
            write_archive(self.path, "checkpoint", {"run": self.identity}, arrays)


def _finished_batches(path: Path, resume: bool, run: dict[str, Any]) -> Arrays:
    if not path.exists():
        return {}
    if not resume:
        raise ValueError(
            f"{path} holds an unfinished run. Continue it with resume=True (--resume), "
            "or delete the file."
        )
    header, arrays = read_archive(path, "checkpoint")
    names = [_NAMES.get(k, k) for k, v in run.items() if header["run"].get(k) != v]
    if names:
        raise ValueError(f"{path} is from another run. What differs: {', '.join(names)}.")
    return arrays


def open_checkpoint(
    path: PathLike | None,
    resume: bool,
    plan: Plan,
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    placement: Placement,
) -> Checkpoint | None:
    """The run's checkpoint, if it has one. Its file, and every other host, must be of this run."""
    if resume and path is None:
        raise ValueError("resume needs the checkpoint to continue from.")
    if path is None and not placement.several_hosts:
        return None
    run, checkpoint = identity(key, model, instance, plan.settings), None  # it reads all the data
    if path is not None:
        check_writable(path)
        path = Path(path).expanduser()
        checkpoint = Checkpoint(path, run, _finished_batches(path, resume, run), placement.leads)
    if placement.several_hosts:
        record = run, checkpoint.chains if checkpoint else 0
        placement.check_hosts_agree(record, "their key, model, data, settings or checkpoint")
    return checkpoint
