"""The command's entry point. JAX is imported only once a subcommand runs."""

import functools
import gc
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import jaxsl
from jaxsl._version import __version__
from jaxsl.cli.fit import fit, predict
from jaxsl.cli.output import reporting_errors
from jaxsl.cli.plot import PLOTS
from jaxsl.cli.sample import checkup, evidence, sample
from jaxsl.cli.study import study
from jaxsl.cli.theory import boundary, branches, critical_dilution, design, solve, threshold
from jaxsl.io.archive import reserved


def _own_output(options: dict[str, Any]) -> Any:
    """The file that this process will write. Of several, the first is known only once they join."""
    return None if options.get("distributed") or options.get("process_id") else options.get("out")


def _prepared(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**options: Any) -> None:
        with warnings.catch_warnings(), reserved(_own_output(options)):
            jaxsl.use_cache()
            warnings.showwarning = lambda text, *_, **__: print(f"note: {text}", file=sys.stderr)
            command(**options)

    return reporting_errors(run)


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    fit,
    sample,
    study,
    predict,
    evidence,
    solve,
    branches,
    threshold,
    boundary,
    critical_dilution,
    design,
    checkup,
):
    app.command()(_prepared(command))
plot = typer.Typer(no_args_is_help=True, help="Draw a figure into an image file.")
for command in PLOTS:
    plot.command()(_prepared(command))
app.add_typer(plot, name="plot")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxsl {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Sample and predict the solution space of perceptrons.

    Exit status: 0 for success, 1 if nothing was solved or it did not converge, 2 for bad input.
    """


def main() -> None:
    """Run the command."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a legacy code page has no α
            stream.reconfigure(errors="backslashreplace")
    # Frequent passes over what the imports made take a tenth of a short command.
    gc.set_threshold(200_000)
    # While the theory traces in its thread, each call to the system would wait 5 ms to come back.
    sys.setswitchinterval(2e-4)
    try:
        app()
    except SystemExit as ending:
        if any(thread.daemon for thread in threading.enumerate()):  # theory that is not needed now
            sys.stdout.flush()
            os._exit(int(ending.code or 0))
        raise
    finally:
        gc.freeze()  # nor need the interpreter's exit look at any of it
