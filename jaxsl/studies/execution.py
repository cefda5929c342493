"""Instances of one point, whose SL runs as one program. Each is planned and judged alone.

From a group of instances to their rows.

Sharing a study's groups out among the devices and the hosts.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from threadpoolctl import threadpool_limits

from jaxsl.backend.compiling import compiled, flattened
from jaxsl.backend.hardware import default_device, platform, working_on
from jaxsl.devices import Placement
from jaxsl.keys import chain_keys
from jaxsl.models.checks import checked_problem
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.run.engine import run_job
from jaxsl.run.plan import Job, Plan, Request
from jaxsl.run.planning import gather_facts, make_plan
from jaxsl.run.report.expectation import Prediction, ensemble_of, predict
from jaxsl.run.report.summary import stage_words, summarize
from jaxsl.run.result import Result
from jaxsl.stage import COPIES, Driver, Outcome, Stage, Tick, source_of
from jaxsl.studies.grid import Point

# The most instances of a group, and the most entries that it holds, on a CPU and elsewhere.
_CPU, _ACCELERATOR = (4, 2**21), (64, 2**28)
# The entries of a run that leaves a CPU's cores idle.
_SMALL = 2**23
_FACTORING = threading.Lock()


def alone_on_a_cpu(needed: bool = True) -> contextlib.AbstractContextManager[Any]:
    """For work that may factor a batch of matrices, which SL never does.

    In jaxlib that blocks a thread of XLA's pool until others have helped. With two cores, two such
    programs wait for each other for ever.
    """
    return _FACTORING if needed and platform() == "cpu" else contextlib.nullcontext()


def _entries(point: Point, chains: int) -> int:
    """That a run on one instance holds."""
    return 3 * point.rows * point.n + COPIES * chains * (point.rows + point.n)


def width(point: Point, chains: int, instances: int) -> int:
    """Return how many instances run as one program, out of this many at a point.

    On a CPU the shape alone sets it, so no row depends on the others, even by rounding.
    """
    most, room = _CPU if platform() == "cpu" else _ACCELERATOR
    most = max(1, min(most, room // _entries(point, chains)))
    return most if platform() == "cpu" else math.ceil(instances / math.ceil(instances / most))


def is_small(point: Point, chains: int) -> bool:
    return _entries(point, chains) <= _SMALL


def plan_instance(point: Point, seed: int, request: Request) -> Job:
    """Draw one instance of a point, and plan its run on the default device."""
    instance, key = point.draw(seed)
    model, placement = checked_problem(point.model, instance), Placement((default_device(),))
    source = source_of(model, instance, placement, point.rows)
    return Job(key, source, request, make_plan(source, request, gather_facts(source, request)))


@contextlib.contextmanager
def _watched(tick: Tick, plan: Plan) -> Iterator[Tick]:
    """Yield the tick of a plan. Any plan but SL alone has the CPU to itself."""
    with alone_on_a_cpu(plan.samplers[-1].family != "localization"):
        yield tick


def _localized(stage: Stage, given: list[tuple[Any, PRNGKeyArray]], chains: int) -> list[Outcome]:
    template = flattened(given[0])[0]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *(flattened(x)[1] for x in given))

    def one(arrays: list[Any]) -> Outcome:
        target, key = template.filled(arrays)
        return stage.run(target, Driver(chain_keys(key, np.arange(chains, dtype=np.uint32))))

    found = jax.vmap(one)(stacked)
    return [jax.tree.map(lambda x, k=k: x[k], found) for k in range(len(given))]


def _alike(jobs: Sequence[Job]) -> Iterator[list[int]]:
    """The places of those that start with one and the same SL, of a single batch."""
    kinds = {
        k: (job.plan.samplers[0], flattened(job.source.target(job.plan.samplers[0]))[0])
        for k, job in enumerate(jobs)
        if job.plan.samplers[0].family == "localization" and job.plan.batch == job.plan.chains
    }
    while kinds:
        kind = next(iter(kinds.values()))
        places = [k for k, x in kinds.items() if x[1] == kind[1] and eqx.tree_equal(x[0], kind[0])]
        kinds = {k: x for k, x in kinds.items() if k not in places}
        yield places


def first_stages(jobs: Sequence[Job], size: int) -> dict[int, Outcome]:
    """By their places, the outcomes of SL for those that can share it. A group is filled up."""
    outcomes: dict[int, Outcome] = {}
    for places in _alike(jobs) if size > 1 else ():
        given = [(jobs[k].source.target(jobs[k].plan.samplers[0]), jobs[k].key) for k in places]
        plan, given = jobs[places[0]].plan, given + given[-1:] * (size - len(given))
        found = compiled(_localized)(plan.samplers[0], given, plan.chains)
        outcomes |= zip(places, found, strict=False)
    return outcomes


Row = dict[str, Any]
Group = tuple[Point, Sequence[int]]  # some instances of a point
Measure = Callable[[Result], Mapping[str, Any]]
# The fields of a summary that become columns, with their values in a row that failed.
_FIELDS = {"method": "", "ok": 0, "solved": 0, "converged": False} | dict.fromkeys(
    (
        *("overlap", "overlap_error", "predicted_overlap"),
        *("generalization_error", "predicted_generalization_error"),
        *("mean_squared_error", "predicted_mean_squared_error", "mean_errors"),
    ),
    math.nan,
)
COLUMNS = (
    "n",
    "alpha",
    "instance",
    "seed",
    "chains",
    *_FIELDS,
    "solved_share",
    "stages",
    "warnings",
    "error",
)
# What a run may die of, without any fault in the study.
_FAILURES = ArithmeticError, MemoryError, RuntimeError, ValueError


class GroupResults(NamedTuple):
    """The rows of a group and their results, by their names."""

    rows: dict[str, Row]
    results: dict[str, Result]


@contextlib.contextmanager
def _noted_in(row: Row) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        row["error"] = str(error) or repr(error)


def _predicted(model: Model, instance: Instance, *how: bool) -> Prediction:
    with alone_on_a_cpu():
        return predict(model, instance, *how)


def _own_columns(measure: Measure, result: Result, taken: Row) -> Row:
    with alone_on_a_cpu():
        found = measure(result)
    if not isinstance(found, Mapping):
        raise TypeError(f"measure must return a dict of columns, not {found!r:.60}.")
    for name, value in found.items():
        if name in taken or not isinstance(name, str):
            raise ValueError(f"measure needs another name for its column {name!r}.")
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biufU":
            raise TypeError(
                f"measure must give a number or a text for {name!r}, not {value!r:.60}."
            )
    return {name: np.asarray(value).item() for name, value in found.items()}


@dataclasses.dataclass(frozen=True)
class Worker:
    """What all rows of a study share."""

    key: PRNGKeyArray
    request: Request
    theory: bool
    measure: Measure | None
    instances: int  # at each point
    _predictions: dict[Any, Prediction] = dataclasses.field(default_factory=dict)

    def _measured(self, point: Point, result: Result) -> Row:
        def once(model: Model, instance: Instance, *how: bool) -> Prediction:
            ensemble = ensemble_of(model, instance)
            if ensemble.guessed or ensemble.scale != 1:  # by chance, and unlike the point's others
                return _predicted(model, instance, *how)
            if (point, how) not in self._predictions:
                self._predictions[point, how] = _predicted(model, instance, *how)
            return self._predictions[point, how]

        summary = summarize(result._view, self.theory, once)
        return {name: getattr(summary, name) for name in _FIELDS} | {
            "solved_share": summary.solved / summary.chains,
            "stages": stage_words(summary.stages),
            "warnings": " ".join(summary.warnings),
        }

    def _blank(self, point: Point, instance: int) -> Row:
        place = {"n": point.n, "alpha": point.alpha, **point.values, "instance": instance}
        place |= {"seed": point.seed(self.key, instance), "chains": self.request.chains}
        return (
            place | _FIELDS | {"solved_share": math.nan, "stages": "", "warnings": "", "error": ""}
        )

    def sampled(self, group: Group, tick: Tick) -> GroupResults:
        """One that fails has the reason as its `error`, and no result."""
        point, instances = group
        rows, jobs, results = {point.name(k): self._blank(point, k) for k in instances}, {}, {}
        for name, row in rows.items():
            with _noted_in(row):
                jobs[name] = plan_instance(point, row["seed"], self.request)
        try:
            firsts = first_stages(
                [*jobs.values()], width(point, self.request.chains, self.instances)
            )
        except _FAILURES:  # each then runs alone, and fails alone
            firsts = {}
        watch = functools.partial(_watched, tick)
        for k, (name, job) in enumerate(jobs.items()):
            with _noted_in(rows[name]):
                result = run_job(job, watch, time.perf_counter(), first=firsts.get(k))
                rows[name] |= self._measured(point, result)
                results[name] = result
        return GroupResults(rows, results)

    def rows(self, sampled: GroupResults) -> dict[str, Row]:
        """With the columns of the user's function, which thus runs in the caller's thread."""
        if self.measure is not None:
            for name, result in sampled.results.items():
                sampled.rows[name] |= _own_columns(self.measure, result, sampled.rows[name])
        return sampled.rows


Found = TypeVar("Found")


def from_every_host(value: Any) -> list[Any]:
    """A JSON value from each process, in their order."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = process_allgather(np.int32(text.size))
    padded = np.pad(text, (0, 2 ** int(sizes.max()).bit_length() - text.size))
    return [
        json.loads(x[:size].tobytes())
        for x, size in zip(process_allgather(padded), sizes, strict=True)
    ]


def own_share(groups: Sequence[Group], devices: Sequence[Any]) -> tuple[list[Group], list[Any]]:
    """The groups and the devices of this process."""
    own = [device.process_index == jax.process_index() for device in devices]
    return (
        [group for k, group in enumerate(groups) if own[k % len(own)]],
        [device for device, mine in zip(devices, own, strict=True) if mine],
    )


def _in_threads(
    work: Callable[[Group, Tick], Found],
    groups: Sequence[Group],
    devices: Sequence[Any],
) -> Generator[Found, None, None]:
    """The work on each group, as it ends. Each entry of `devices` has a thread.

    The threads start from both ends of the list, so that one compiles a shape while another jobs.
    Once this is closed, they stop at their next tick.
    """
    left, closed = collections.deque(groups), threading.Event()
    running: dict[Future[Found], int] = {}

    def tick(share: float) -> None:
        if closed.is_set():
            raise CancelledError

    def on(device: Any, group: Group) -> Found:
        with working_on(device):
            return work(group, tick)

    def start(lane: int) -> None:
        if left:
            group = left.pop() if lane % 2 else left.popleft()
            running[threads.submit(on, devices[lane], group)] = lane

    with ThreadPoolExecutor(max(len(devices), 1)) as threads:
        try:
            for lane in range(len(devices)):
                start(lane)
            while running:
                for ended in wait(running, return_when=FIRST_COMPLETED).done:
                    start(running.pop(ended))
                    yield ended.result()
        finally:
            closed.set()


def on_devices(
    work: Callable[[Group, Tick], Found],
    groups: Sequence[Group],
    devices: Sequence[Any],
    is_small: Callable[[Group], bool],
) -> Generator[Found, None, None]:
    """The work on each group, as it ends. A CPU takes small ones first, and two at a time."""
    if all(device.platform == "cpu" for device in devices):
        import scipy.linalg  # noqa: F401, since JAX uses its BLAS, and the limit must find that

        # Threads of BLAS that wait for work would keep the other group from its core.
        with threadpool_limits(1, "blas"):
            yield from _in_threads(work, [*filter(is_small, groups)], [*devices, *devices])
        groups = [*itertools.filterfalse(is_small, groups)]
    yield from _in_threads(work, groups, devices)


def of_every_host(own: Iterator[dict[str, Row]]) -> Iterator[dict[str, Row]]:
    """The rows of a group from each process at a time, until none has any left."""
    while any(found := from_every_host(next(own, {}))):
        yield {name: row for rows in found for name, row in rows.items()}
