"""A progress bar for long runs. It stays out of the pure core, and on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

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
