"""`study`, which runs the experiment of a paper in one call."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import pandas as pd
from jaxtyping import PRNGKeyArray

from jaxsl.backend.hardware import device_memory, require_memory, working_on
from jaxsl.devices import Devices, chosen_devices
from jaxsl.io.archive import PathLike, reserved
from jaxsl.keys import as_key
from jaxsl.models.instance import Covariance
from jaxsl.run.plan import Request
from jaxsl.run.sample import progress_bar
from jaxsl.stage import Options
from jaxsl.studies.execution import (
    COLUMNS,
    MODE_FIELDS,
    Group,
    Measure,
    ModeWorker,
    Worker,
    from_every_host,
    group_size,
    is_small,
    of_every_host,
    on_devices,
    own_share,
)
from jaxsl.studies.grid import Models, Numbers, Point, Teachers, grid
from jaxsl.studies.storage import StudyFile, description, frame_of, identity
from jaxsl.theory.weights_side import why_uncovered


def _refuse_at_once(worker: Worker, points: Sequence[Point]) -> None:
    """Raise the errors that every row of a model would have, or if the largest point cannot fit."""
    largest = max(points, key=lambda x: x.m * x.n)
    require_memory(
        12 * largest.m * largest.n, f"An instance with N = {largest.n} and M = {largest.m}"
    )
    for point in points if worker.theory else ():
        if why := why_uncovered(point.model.prior, point.covariance, point.teacher):
            raise ValueError(f"{why} To sample with no prediction, give theory=False.")
    first_of_each_model = {json.dumps(x.values): x for x in reversed(points)}.values()
    for point in dict.fromkeys([*first_of_each_model, largest]):
        worker.check(point)


def _resume_on_all_hosts(file: StudyFile, names: list[str]) -> None:
    """Read the file in the first process, and give all processes its rows or its refusal."""
    own, fault = hashlib.sha256(json.dumps([file.identity, names]).encode()).hexdigest(), None
    try:
        file.resume()
    except ValueError as error:
        fault = str(error)
    hosts = from_every_host([fault, file.rows, own])
    if any(host[2] != own for host in hosts):
        raise ValueError("The processes differ in their study, which must be the same in all.")
    fault, file.rows, _ = hosts[0]
    if fault:
        raise ValueError(fault)


def _groups_left(file: StudyFile, points: list[Point], instances: int, chains: int) -> list[Group]:
    """Return the instances that have no row yet, in the groups that run together."""
    groups: list[Group] = []
    for point in points:
        size = group_size(point, chains, instances)
        left = [k for k in range(instances) if point.name(k) not in file.rows]
        groups += [(point, left[k : k + size]) for k in range(0, len(left), size)]
    return groups


def _run(
    worker: Worker,
    groups: list[Group],
    devices: Sequence[jax.Device],
    file: StudyFile,
    bar: bool | None,
) -> None:
    """Sample the groups and add their rows to the file, which is saved however this ends."""
    points = [*dict.fromkeys(point for point, _ in groups)]
    own, local = own_share(groups, devices)
    _refuse_at_once(worker, points)
    work = {point.name(k): point.m * point.n for point, some in groups for k in some}
    total, done = sum(work.values()), 0
    sampled = on_devices(
        worker.sampled, own, local, lambda x: is_small(x[0], worker.request.chains)
    )
    with (
        progress_bar(f"Sampling {len(work)} instances", bar) as report,
        contextlib.closing(sampled),
    ):
        try:
            for rows in of_every_host(map(worker.rows, sampled)):
                file.add(rows)
                done += sum(work[name] for name in rows)
                report(done / total)
        finally:
            file.save()


def study(
    key: PRNGKeyArray,
    model: Models,
    n: Numbers,
    alpha: Numbers,
    *,
    instances: int = 8,
    chains: int = 32,
    teacher: Teachers = None,
    covariance: Covariance | Callable[[int], Covariance] = None,
    sweep: Mapping[str, Numbers] | None = None,
    measure: Measure | None = None,
    entries: str = "gaussian",
    theory: bool = True,
    out: PathLike | None = None,
    devices: Devices = None,
    progress: bool | None = None,
    method: str = "auto",
    batch: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Sample random instances at every size and load, and set each beside the theory.

    It returns a pandas frame with a row for each instance. A row depends only on the key and its
    own point. Its instance and its run have the two keys
    `jax.random.split(jax.random.key(row.seed))`.

    Args:
        model: a `Model`, or a function that builds one from the swept values, by their names.
        teacher: the teacher of `random_instance`, or a function like that of the model.
        covariance: the covariance of `random_instance`, or a function that gives it for each N.
        sweep: further axes of the grid, such as {"kappa": [-1, 0]}. Each becomes a column.
        measure: a function that takes a `Result`, and returns a dict of further columns.
        theory: whether to add the predictions of the replica theory.
        out: a file that gets the rows as they finish. The same call resumes from it, and so does
            one with further points.
        devices: the number of devices to use, or a list of them. By default it takes all, on every
            host.
        method: the method of `sample`, or "mode" to find each instance's mode in place of samples.
            `measure` then takes the result of `mode`.
        options: the arguments of `sample` that choose the sampler, such as `effort` and `refine`.
    """
    if unknown := options.keys() - {field.name for field in dataclasses.fields(Options)}:
        name = min(unknown)
        raise TypeError(
            f"study has no argument {name!r}. To vary it, give sweep={{{name!r}: [...]}}."
        )
    if taken := set(sweep or ()).intersection(COLUMNS + MODE_FIELDS):
        raise ValueError(f"{min(taken)!r} is already a column, and cannot be swept.")
    if measure is not None and not callable(measure):
        raise TypeError(f"measure must be a function of a Result, not {measure!r}.")
    points = grid(model, n, alpha, sweep or {}, instances, teacher, covariance, entries)
    kind, method = (ModeWorker, "auto") if method == "mode" else (Worker, method)
    request = Request(method, chains, batch, Options(**options))
    worker = kind(as_key(key), request, bool(theory), measure, instances)
    given = {"model": model, "teacher": teacher, "covariance": covariance}
    chosen, leads = chosen_devices(devices), jax.process_index() == 0
    path = out if leads else None
    file = StudyFile(path, identity(worker, points, given), description(points), measure)
    names = [point.name(k) for point in points for k in range(instances)]
    home = next((x for x in chosen if x.process_index == jax.process_index()), None)
    with working_on(home), device_memory(), reserved(file.path):
        _resume_on_all_hosts(file, names)
        if groups := _groups_left(file, points, instances, chains):
            _run(worker, groups, chosen, file, leads and progress)
    return frame_of((file.rows[name] for name in names), file.description)
