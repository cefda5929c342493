"""The commands. The first call has an empty cache, and each later one is a new process too.

Their floor is the time to start JAX, plus that of the same command in a process that is warm.
"""

import contextlib
import io
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.jobs.case import Case, Job
from benchmarks.jobs.tables import write_table
from benchmarks.timing import timed

_TABLE = "table.csv --label-column y"
# The arguments of each command, for a small input and for a large one.
_LINES = {
    "sample": ("--n 200", "--kappa -2.1 --alpha 5"),
    "sample, binary": tuple(
        f"--prior binary --factor designed --designed-for 1001 --alpha 0.66 --n {n}"
        for n in (200, 1001)
    ),
    "sample, a table": (f"{_TABLE} --prior gaussian --factor logistic",) * 2,
    "fit": (_TABLE,) * 2,
    "predict": ("run.npz table.csv --out predictions.csv",) * 2,
    "evidence": (f"{_TABLE} --prior gaussian --factor logistic",) * 2,
    "study": ("--n 200 --alpha 0.5,1 --instances 2", "--n 200,400 --alpha 0.5,1,1.5 --instances 8"),
    "solve": ("--alpha 1.1", "--kappa -1 --alpha 9.5 --rsb 1"),
    "mode": (
        "--prior gaussian --factor logistic --alpha 2 --teacher",
        "--prior laplace --channel linear --noise 0.2 --alpha 0.5",
    ),
    "branches": ("--alpha 1.1", "--prior binary --alpha 1.4 --teacher-binary"),
    "threshold": ("--kappa -2.5", "--prior binary --factor log-barrier --beta 2"),
    "boundary": ("--start -3 --stop -2.2 --points 8", "--start -3 --stop -0.05"),
    "critical-dilution": ("--p 1 --alpha 0.5", "--p 1 --alpha 0.5 --teacher-density 0.05"),
    "design": ("--steps 2 --out potential.npz", "--steps 10 --out potential.npz"),
    "checkup": ("--n 200 --chains 32", "--n 400 --chains 128"),
    "plot": ("coefficients run.npz --out figure.png",) * 2,
}


def run(arguments: list[str], cache: str) -> tuple[float, str]:
    """Return the seconds that Python takes with these arguments, and what it prints."""
    env = {k: v for k, v in os.environ.items() if "_CACHE_" not in k} | {"XDG_CACHE_HOME": cache}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, JAX takes twice as long to start
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode < 2, done.stderr
    return time.perf_counter() - began, done.stdout


def _here(arguments: list[str]) -> None:
    from jaxsl.cli.app import app

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        app(arguments, standalone_mode=False)


def _command(name: str) -> Job:
    def job(large: bool) -> Case:
        size, cache = _LINES[name][large], str(Path("cache").absolute())
        os.environ["XDG_CACHE_HOME"] = cache  # which the floor's first call then finds filled
        arguments = [name.partition(",")[0], *size.split()]
        if "run.npz" in size or "table.csv" in size:
            size = write_table(large)
        if "run.npz" in arguments:
            run(["-m", "jaxsl", "fit", *_TABLE.split(), "--out", "run.npz"], f"{cache}-of-the-fit")

        def floor(_: object) -> float:
            start = run(["-c", "import jax; jax.devices()"], cache)[0]
            return start + timed(lambda: _here(arguments))[1]

        size = size if size[0].isdigit() else f"`{size}`"
        return Case(
            size,
            lambda: run(["-m", "jaxsl", *arguments], cache),
            "JAX's start, and the work",
            floor,
        )

    return job


JOBS: dict[str, Job] = {f"jaxsl {name}": _command(name) for name in _LINES}
