"""Checkpoints, and what makes two runs the same."""

import contextlib
import dataclasses
import hashlib
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl._version import __version__
from jaxsl.io.archive import PathLike, check_writable, opened_archive, write_archive
from jaxsl.io.records import parts_of, to_record, values_of
from jaxsl.models.by_row import at_row
from jaxsl.models.factor import hull
from jaxsl.models.instance import Instance, offsets_of, row_blocks
from jaxsl.models.model import Model, without_targets
from jaxsl.models.parameters import cast
from jaxsl.run.devices import Placement
from jaxsl.run.plan import Plan, completed, settings_record
from jaxsl.run.planning import Request, make_plan
from jaxsl.stage import Arrays, Options, Source

_NAMES = {
    "data": "patterns or labels, or their offsets or targets",
    "key": "key (seed)",
    "weight": "factor",
}
_SETTINGS = {field.name for field in dataclasses.fields(Options)}


def identity(key: PRNGKeyArray, model: Model, instance: Instance) -> dict[str, Any]:
    """Everything but the settings that decides a run's samples, as JSON values."""
    patterns = np.asarray(instance.patterns)
    digest = hashlib.sha256(np.asarray(instance.labels).tobytes())
    for rows in row_blocks(patterns):
        digest.update(np.ascontiguousarray(patterns[rows], np.float64).tobytes())
    if instance.offsets is not None:
        digest.update(offsets_of(instance).tobytes())
    if instance.targets is not None:
        digest.update(instance.targets.tobytes())
    if instance.covariance is not None:
        digest.update(np.asarray(instance.covariance, np.float64).tobytes())
    # Of a factor's values, the files of jaxsl 0.2 and earlier hold only these seven.
    factor = at_row(model.factor, 0)
    factor = cast(factor, jnp.float32) if factor.per_row else factor
    lower, upper = (float(np.clip(end, -3, 3)) for end in hull(factor))
    weight = factor.log_weight(jnp.linspace(lower, upper, 9, dtype=jnp.float32)[1:-1])
    own = values_of(parts_of(model))
    return {
        **{f"the values of the {name}": values for name, values in own.items()},
        "data": digest.hexdigest(),
        "model": to_record(without_targets(model)),
        "weight": [f"{value:.4g}" for value in np.asarray(weight)],
        "key": np.asarray(jax.random.key_data(key)).tolist(),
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

    def anew(self, plan: Plan) -> "Checkpoint":
        """Return the checkpoint of another plan for the same problem, with no batch done."""
        problem = {name: x for name, x in self.identity.items() if name not in _SETTINGS}
        return Checkpoint(self.path, problem | settings_record(plan.settings), {}, self.writes)

    def save(self, arrays: Arrays) -> None:
        """Replace the file, atomically. The run goes on if that fails, as on a full disk."""
        try:
            if self.writes:
                write_archive(self.path, "checkpoint", {"run": self.identity}, arrays)
        except OSError as error:
            warnings.warn(
                f"The checkpoint {self.path} could not be written: {error.strerror or error}. The "
                "run goes on, and the file keeps any batches that it held.",
                stacklevel=4,
            )


def _stored(path: Path, resume: bool) -> tuple[dict[str, Any], Arrays] | None:
    """The identity of the run that wrote the file, and its finished batches."""
    if not path.exists():
        return None
    if not resume:
        raise ValueError(
            f"{path} holds an unfinished run. Continue it with resume=True (--resume), "
            "or delete the file."
        )
    with opened_archive(path, "checkpoint") as (header, arrays):
        if len(arrays["weights"]) != len(arrays["converged"]):
            raise ValueError("it is damaged: its arrays do not fit together.")
        run = completed(header["run"])
        if run.get("draws"):  # formats 1 and 2 also hold the draws before those that were asked for
            arrays["draws"] = arrays["draws"][:, -run["draws"] :]
        if header["jaxsl"] != __version__:  # the rest is drawn with today's schedule
            run.pop("schedule", None)
        return run, arrays


def _differences(run: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    return [name for name, value in run.items() if stored.get(name, value) != value]


def open_checkpoint(
    path: PathLike | None,
    resume: bool,
    key: PRNGKeyArray,
    instance: Instance,
    source: Source,
    placement: Placement,
    request: Request,
    plan: Plan,
) -> tuple[Plan, Checkpoint | None]:
    """The run's plan and checkpoint. Its file, and every other host, must be of this run.

    Choices that the caller left open are made as they were when the file was written.
    """
    if resume and path is None:
        raise ValueError("resume needs the checkpoint to continue from.")
    if path is None and not placement.several_hosts:
        return plan, None
    problem = identity(key, source.model, instance)  # it reads all the data
    run, checkpoint = problem | settings_record(plan.settings), None
    if path is not None:
        check_writable(path)
        path = Path(path).expanduser()
        stored, done = _stored(path, resume) or (run, {})
        if done and not _differences(problem, stored):
            with contextlib.suppress(ValueError):  # then the differences say more
                plan = make_plan(source, placement, request.settled_as(stored))
            run = problem | settings_record(plan.settings)
        if names := [_NAMES.get(name, name) for name in _differences(run, stored)]:
            raise ValueError(f"{path} is from another run. What differs: {', '.join(names)}.")
        checkpoint = Checkpoint(path, run, done, placement.leads)
    if placement.several_hosts:
        record = run, checkpoint.chains if checkpoint else 0
        placement.check_hosts_agree(record, "their key, model, data, settings or checkpoint")
    return plan, checkpoint
