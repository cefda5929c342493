"""The host's side of a run: its batches, their checks, and its progress bar.

`run_job` serves `sample`, `refine` and `study`. It hands each batch to `execute`, checks the
samples, saves the checkpoint, and runs a corrected plan if SL alone has failed.
"""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Iterator
from operator import itemgetter

import jax
import numpy as np

from jaxsl.execution import execute
from jaxsl.judging import verdicts
from jaxsl.keys import chain_keys
from jaxsl.run.checkpoint import Checkpoint
from jaxsl.run.evidence import with_zero
from jaxsl.run.plan import Job, Plan
from jaxsl.run.planning import corrected_plan
from jaxsl.run.result import Result, result_of
from jaxsl.stage import Arrays, Driver, Outcome, Tick

# A watch gives the context in which a plan is run, such as a progress bar, and that yields a tick.
Watch = Callable[[Plan], contextlib.AbstractContextManager[Tick]]
# By default a bar appears once a run has taken this many seconds.
_PATIENCE = 3.0


def run_job(
    job: Job,
    watch: Watch,
    began: float,
    checkpoint: Checkpoint | None = None,
    first: Outcome | None = None,
) -> Result:
    """Run the batches that the checkpoint lacks, and return the result of all.

    `began` is the `time.perf_counter()` at the start of the run. If the chains have already been
    through the plan's first stage, `first` is its outcome. The last batch is filled up with further
    chains, which are then dropped, so that it compiles nothing new.
    """
    plan, source = job.plan, job.source
    batches, done = math.ceil(plan.chains / plan.batch), 0
    parts: list[Arrays] = []
    with watch(plan) as tick:
        if checkpoint and (done := checkpoint.chains // plan.batch):
            judged = [verdicts(source, x) for x in np.split(checkpoint.done["weights"], done)]
            parts.append(checkpoint.done | _joined(judged))
        for index in range(done, batches):
            chains = np.arange(index * plan.batch, (index + 1) * plan.batch, dtype=np.uint32)
            driver = Driver(chain_keys(job.key, chains), None, source.placement, tick)
            start = first if batches == 1 else jax.tree.map(itemgetter(chains % plan.chains), first)
            outcome = execute(plan.samplers, source, driver.part(index, batches), start)
            parts.append(
                verdicts(source, outcome.weights) | source.placement.fetch(outcome).arrays()
            )
            tick((index + 1) / batches)
            if checkpoint:
                checkpoint.save(_joined(parts))
        arrays = {
            name: x if name.startswith("trajectory_") else x[: plan.chains]
            for name, x in _joined(parts).items()
        }
        if plan.samplers[-1].keeps_off_zero:
            arrays = with_zero(job.key, source, arrays)
    if corrected := corrected_plan(job, arrays):
        job = dataclasses.replace(job, plan=corrected)
        return run_job(job, watch, began, checkpoint and checkpoint.anew(corrected))
    device = source.placement.devices[0].platform
    return result_of(
        plan, job.key, source.model, source.given, arrays, began, device, source.fingerprint
    )


def _joined(parts: list[Arrays]) -> Arrays:
    """Return the arrays of several batches as one.

    A checkpoint of another release may lack some records of the chains, which are then NaN. Its
    trajectory is left out if it has other times.
    """

    def filled(part: Arrays, name: str) -> np.ndarray:
        return part[name] if name in part else np.full(len(part["weights"]), np.nan)

    def joined(name: str) -> np.ndarray:
        rows = [filled(part, name) for part in parts]
        if name.startswith("trajectory_"):
            rows = [x for x in rows if x.shape[1:] == rows[-1].shape[1:]]
        return np.concatenate(rows)

    return {name: joined(name) for name in parts[-1]}


@contextlib.contextmanager
def progress_bar(title: str, show: bool | None) -> Iterator[Tick]:
    """Show a bar on standard error, and yield the function that moves it.

    With `show=None`, the bar appears only for a long run in a terminal or a notebook.
    """
    if show is False or not (show or sys.stderr.isatty() or "IPython" in sys.modules):
        yield lambda fraction: None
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

    def report(fraction: float) -> None:
        if show or (show is None and interactive and time.monotonic() - began > _PATIENCE):
            bar.start()
            bar.update(task, completed=fraction, refresh=True)

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
