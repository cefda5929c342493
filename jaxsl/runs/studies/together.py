"""Instances of one point, whose SL runs as one program. Each is planned and judged alone."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.inference.transfer import to_device
from jaxsl.models.checks import checked_problem
from jaxsl.numerics.compiling import compiled, flattened
from jaxsl.numerics.hardware import default_device, platform
from jaxsl.runs.batches import run_batches
from jaxsl.runs.conclusion import conclude
from jaxsl.runs.devices import Placement
from jaxsl.runs.engine import Engine
from jaxsl.runs.plan import Plan
from jaxsl.runs.planning import Request, corrected_plan, make_plan
from jaxsl.runs.progress import Tick
from jaxsl.runs.result import Result
from jaxsl.runs.studies.grid import Point
from jaxsl.sampling.keys import chain_keys
from jaxsl.sampling.outcome import Arrays, Outcome
from jaxsl.sampling.sampler import COPIES, Driver, Source, Stage
from jaxsl.sampling.units import source_of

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


@dataclasses.dataclass(frozen=True)
class Run:
    """One instance, ready to be sampled on the default device."""

    key: PRNGKeyArray
    source: Source
    placement: Placement
    request: Request
    plan: Plan

    @classmethod
    def planned(cls, point: Point, seed: int, request: Request) -> "Run":
        instance, key = point.draw(seed)
        placement = Placement((default_device(),), 1)
        put = functools.partial(to_device, rows=point.rows)
        source = source_of(checked_problem(point.model, instance), instance, put)
        return cls(key, source, placement, request, make_plan(source, placement, request))

    def finished(self, first: Outcome | None, tick: Tick) -> Result:
        """What `sample` would give, but for rounding."""
        began = time.perf_counter()

        def executed(plan: Plan, first: Outcome | None) -> tuple[Engine, Arrays]:
            engine = Engine(plan.samplers, self.source, self.placement, first)
            with alone_on_a_cpu(plan.samplers[-1].family != "localization"):
                return engine, run_batches(engine, plan, self.key, tick)

        engine, arrays = executed(self.plan, first)
        corrected = corrected_plan(self.source, self.placement, self.request, self.plan, arrays)
        if corrected:
            engine, arrays = executed(corrected, None)
        return conclude(corrected or self.plan, self.key, engine, arrays, began)


def _localized(stage: Stage, given: list[tuple[Any, PRNGKeyArray]], chains: int) -> list[Outcome]:
    template = flattened(given[0])[0]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *(flattened(x)[1] for x in given))

    def one(arrays: list[Any]) -> Outcome:
        target, key = template.filled(arrays)
        return stage.run(target, Driver(chain_keys(key, np.arange(chains, dtype=np.uint32))))

    found = jax.vmap(one)(stacked)
    return [jax.tree.map(lambda x, k=k: x[k], found) for k in range(len(given))]


def _alike(runs: Sequence[Run]) -> Iterator[list[int]]:
    """The places of those that start with one and the same SL, of a single batch."""
    kinds = {
        k: (run.plan.samplers[0], flattened(run.source.target(run.plan.samplers[0]))[0])
        for k, run in enumerate(runs)
        if run.plan.samplers[0].family == "localization" and run.plan.batch == run.plan.chains
    }
    while kinds:
        kind = next(iter(kinds.values()))
        places = [k for k, x in kinds.items() if x[1] == kind[1] and eqx.tree_equal(x[0], kind[0])]
        kinds = {k: x for k, x in kinds.items() if k not in places}
        yield places


def first_stages(runs: Sequence[Run], size: int) -> dict[int, Outcome]:
    """By their places, the outcomes of SL for those that can share it. A group is filled up."""
    outcomes: dict[int, Outcome] = {}
    for places in _alike(runs) if size > 1 else ():
        given = [(runs[k].source.target(runs[k].plan.samplers[0]), runs[k].key) for k in places]
        plan, given = runs[places[0]].plan, given + given[-1:] * (size - len(given))
        found = compiled(_localized)(plan.samplers[0], given, plan.chains)
        outcomes |= zip(places, found, strict=False)
    return outcomes
