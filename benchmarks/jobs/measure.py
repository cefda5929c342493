"""Time one job on one input, in a process of its own, so that its first call finds nothing made."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.jobs import commands, plots, sampling, tables, theory
from benchmarks.timing import in_turns, timed

JOBS = sampling.JOBS | tables.JOBS | theory.JOBS | plots.JOBS | commands.JOBS
# A job whose later calls take more seconds than this gets a single round.
_LONG = 10.0


def _here(name: str, large: bool, rounds: int) -> dict[str, Any]:
    case = JOBS[name](large)
    result, first = timed(case.call)
    case.theirs(result)  # which may compile
    timers = {"later": lambda: timed(case.call)[1], "theirs": lambda: case.theirs(result)}
    seconds = [in_turns(timers, 1)]
    if seconds[0]["later"][0] < _LONG:
        seconds.append(in_turns(timers, rounds - 1))
    later, theirs = (np.concatenate([x[timer] for x in seconds]) for timer in timers)
    figures = {"first": first, "later": np.median(later), "ratio": np.median(later / theirs)}
    return {"size": case.size, "beside": case.beside, **figures}


def measure(name: str, large: bool, rounds: int, checkout: Path | None = None) -> dict[str, Any]:
    """Return the seconds of the first and of later calls, and the ratio to the peer or the floor.

    `checkout` is the folder of another version of jaxsl, to time in the place of this one.
    """
    root = Path(__file__).parents[2]
    if checkout and (checkout / "benchmarks/jobs").is_dir():  # Its jobs know its internal paths.
        root = checkout.absolute()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jaxsl").symlink_to((checkout or root).absolute() / "jaxsl")
        env = {name: x for name, x in os.environ.items() if "_CACHE_" not in name}
        env["PYTHONPATH"] = os.pathsep.join([folder, str(root), env.get("PYTHONPATH", "")])
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # a command shares the card with its floor
        line = [sys.executable, "-m", __name__, json.dumps([name, large, rounds])]
        return json.loads(subprocess.check_output(line, env=env, cwd=folder))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(sys.stderr):
        found = _here(*json.loads(sys.argv[1]))
    print(json.dumps(found))
