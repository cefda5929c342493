"""A progress bar for long runs. It stays out of the pure core, and on standard error.

Running one batch of chains, in strides short enough to show progress and to notice Ctrl-C.
"""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxsl.run.devices import Placement
from jaxsl.run.judging import verdicts
from jaxsl.stage import (
    Arrays,
    Driver,
    Outcome,
    Source,
    Stage,
    State,
    Stepper,
    Target,
    Value,
    advance,
)

# By default a bar appears once a run has taken this many seconds.
_PATIENCE = 3.0
Tick = Callable[[float], None]  # takes the share of the work that is done


@contextlib.contextmanager
def progress_bar(title: str, show: bool | None) -> Iterator[Tick]:
    """Yield the function that moves the bar.

    With `show=None`, the bar appears for a long run in a terminal or a notebook.
    """
    if show is False or not (show or sys.stderr.isatty() or "IPython" in sys.modules):
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    bar = Progress(
        *columns, console=console, transient=show is None, redirect_stdout=False, auto_refresh=False
    )
    task = bar.add_task(title, total=1.0)
    interactive = console.is_terminal or console.is_jupyter
    began = time.monotonic()

    def report(share: float) -> None:
        if show or (show is None and interactive and time.monotonic() - began > _PATIENCE):
            bar.start()
            bar.update(task, completed=share, refresh=True)

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()


def part_of(report: Tick, index: int, parts: int) -> Tick:
    """The function that reports on one of several equal parts of the work."""
    return lambda share: report((index + share) / parts)


_SECONDS_A_STRIDE = 1.0
# The first steps may be the cheapest, so a stride is at most this many times the one before.
_MOST_GROWTH = 64
_SHARED_STRIDES = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strides(Driver):
    """The driver of a batch on the devices of a run."""

    placement: Placement
    report: Tick = lambda share: None

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        return self.placement.call(self.chains, function, *arguments)

    def advance(self, stepper: Stepper, target: Target, state: State, steps: Array | int) -> State:
        done, stride, total = 0, 1, int(steps)
        while done < total:
            stop, began = min(done + stride, total), time.perf_counter()
            state = self.call(
                advance, stepper, target, self.keys, state, np.int32(done), np.int32(stop)
            )
            if stop == total:  # whoever reads the state waits for it
                return state
            jax.block_until_ready(jax.tree.leaves(state)[0])
            growth = _SECONDS_A_STRIDE / (time.perf_counter() - began)
            stride = int(stride * min(growth, _MOST_GROWTH))
            if self.placement.several_hosts:  # their clocks differ, and their strides must not
                stride = total // _SHARED_STRIDES
            done, stride = stop, max(stride, 1)
            self.report(done / total)
        return state


@dataclasses.dataclass(frozen=True)
class Engine:
    """Stages on their devices.

    Attributes:
        first: the outcome of the first stage, if a run's one batch has already been through it.
    """

    samplers: Sequence[Stage]
    source: Source
    placement: Placement
    first: Outcome | None = None

    def run(self, keys: PRNGKeyArray, report: Tick, start: ArrayLike | None = None) -> Arrays:
        """Take these chains through each stage, and judge them. The trajectory is the first's."""
        outcomes, weights = [], start
        for index, sampler in enumerate(self.samplers):
            share = part_of(report, index, len(self.samplers))
            driver = Strides(keys, weights, placement=self.placement, report=share)
            done = None if index else self.first
            outcome = sampler.run(self.source.target(sampler), driver) if done is None else done
            outcomes.append(outcome._replace(trajectory=None) if index else outcome)
            weights = outcome.weights
        arrays = self.judge(outcome.weights)
        for outcome in self.placement.fetch(outcomes):
            arrays |= outcome.arrays()
        report(1.0)
        return arrays

    def judge(self, weights: Array | np.ndarray) -> Arrays:
        """`ok` and `errors` for one batch."""
        return verdicts(self.source, self.placement, weights)
