"""The entry point of the `jaxsl` command, and what surrounds every subcommand.

JAX is imported only once a subcommand runs, so that `jaxsl --help` answers at once.
"""

import functools
import gc
import json
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import jaxsl
from jaxsl import __version__
from jaxsl.cli.fit import fit, predict
from jaxsl.cli.options import with_flag_groups
from jaxsl.cli.output import BAD_INPUT
from jaxsl.cli.plot import PLOTS
from jaxsl.cli.sample import checkup, evidence, sample
from jaxsl.cli.study import study
from jaxsl.cli.theory import boundary, branches, critical_dilution, design, mode, solve, threshold
from jaxsl.io.archive import reserved


def _as_subcommand(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a function in what every subcommand does.

    Its groups of flags are spread out, its `--out` is reserved before the work begins, and the
    cache of compiled programs is turned on. Warnings are printed as notes. Bad input becomes a
    message on standard error, with exit status 2.
    """
    command = with_flag_groups(command)

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        from jaxsl.backend.hardware import device_memory

        # Of several processes only the first writes, and a job's first is known once they join.
        out = None if flags.get("distributed") or flags.get("process_id") else flags.get("out")
        try:
            with device_memory(), warnings.catch_warnings(), reserved(out):
                jaxsl.use_cache()
                warnings.showwarning = lambda x, *_, **__: print(f"note: {x}", file=sys.stderr)
                command(**flags)
        except (ValueError, OSError, MemoryError) as error:
            message = str(error) or "there is not enough memory."
            if isinstance(error, OSError) and error.filename:
                message = f"{error.filename}: {error.strerror}."
            print(f"error: {message}", file=sys.stderr)
            if flags.get("as_json"):
                print(json.dumps({"error": message}))
            raise typer.Exit(BAD_INPUT) from None

    return run


_ON_INSTANCES = fit, sample, study, predict, evidence
_OF_THEORY = solve, mode, branches, threshold, boundary, critical_dilution, design
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (*_ON_INSTANCES, *_OF_THEORY, checkup):
    app.command()(_as_subcommand(command))
plot = typer.Typer(no_args_is_help=True, help="Draw a figure into an image file.")
for figure in PLOTS:
    plot.command()(_as_subcommand(figure))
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

    The exit status is 0 for success, 1 for no solution or no convergence, and 2 for bad input.
    """


def main() -> None:
    """Run the command."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A legacy code page has no α.
            stream.reconfigure(errors="backslashreplace")
    # Frequent garbage collections over the imported objects would take a tenth of a short command.
    gc.set_threshold(200_000)
    # While the theory is traced in its thread, each system call would wait 5 ms to regain the GIL.
    sys.setswitchinterval(2e-4)
    try:
        app()
    except SystemExit as ending:
        # A thread may still be computing theory that is no longer needed. Leave without it.
        if any(thread.daemon for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(int(ending.code or 0))
        raise
    finally:
        gc.freeze()  # This spares the interpreter a last collection as it exits.
