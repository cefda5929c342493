"""Checkpoints, and what makes two runs the same."""

import hashlib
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
from jaxsl.runs.engine import Arrays
from jaxsl.runs.settings import settings_record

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


class Checkpoint:
    """A file of the finished batches of the run with this identity."""

    def __init__(self, path: PathLike, identity: dict[str, Any]) -> None:
        check_writable(path)
        self.path, self.identity = Path(path).expanduser(), identity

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
