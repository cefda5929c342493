"""The race of jaxsl's HMC and Numba's, in a process that is held to one core of the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.suite.contestants import Arena
from benchmarks.suite.race import race

# Thread pools take their size when a library loads, so the process is pinned before any import.
_PINNED = (
    "import os, runpy; os.sched_setaffinity(0, [max(os.sched_getaffinity(0))]);"
    f" runpy.run_module({__name__!r}, run_name='__main__')"
)


def available() -> bool:
    """Whether this system can hold a process to a core."""
    return hasattr(os, "sched_setaffinity")


def measure(point: dict[str, Any], rounds: int) -> dict[str, Any]:
    """The figures of `race` at one point."""
    line = [sys.executable, "-c", _PINNED, json.dumps(point), str(rounds)]
    return point | {"contestants": json.loads(subprocess.check_output(line))}


if __name__ == "__main__":
    arena, rounds = Arena(**json.loads(sys.argv[1])), int(sys.argv[2])
    rows = race(arena, rounds, Path(), 0.0, lambda name: name in ("HMC", "Numba HMC"))
    print(json.dumps(rows, default=float))
