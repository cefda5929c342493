"""The time of whole commands, with an empty cache and repeated, beside that to start JAX."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time

import numpy as np

COMMANDS = {
    "README": "sample --kappa -2.1 --alpha 5 --seed {k}",
    "binary": "sample --prior binary --factor designed --designed-for 1001 --alpha 0.66 --seed {k}",
    "solve": "solve --alpha 1.{k}",
}
# A command several times in one process, whose later times are those of the sampling alone.
_AGAIN = """
import sys
from jaxsl.cli.app import app
for _ in range(6):
    app(sys.argv[1:], standalone_mode=False)
"""


def run(arguments: list[str], cache: str, folder: str = ".") -> tuple[float, str]:
    """The seconds that Python takes with these arguments, and what it prints."""
    env = {k: v for k, v in os.environ.items() if "_CACHE_" not in k} | {"XDG_CACHE_HOME": cache}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, JAX takes twice as long to start
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], env=env, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode < 2, done.stderr
    return time.perf_counter() - began, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", help="the folder of another version, to time beside this one")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--first-rounds", type=int, default=3, help="with an empty cache")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    args = parser.parse_args()
    for folder in {".", args.other or "."}:  # so that no timed run has to write bytecode
        with tempfile.TemporaryDirectory() as cache:
            run(["-m", "jaxsl", "sample", "--n", "200"], cache, folder)
    print("| command | first, s | the other's | repeated | JAX's start | sampling | over both |")
    for name in args.commands:
        line = COMMANDS[name]
        lines = [["-m", "jaxsl", *line.format(k=k).split()] for k in range(1 + args.rounds)]
        with tempfile.TemporaryDirectory() as root:
            caches, firsts = [f"{root}/{k}" for k in range(args.first_rounds)], []
            for cache in caches:
                other = run(lines[0], f"{cache}-other", args.other)[0] if args.other else np.nan
                firsts.append([run(lines[0], cache)[0], other])
            first, other = np.median(firsts, axis=0)
            start = ["-c", "import jax; jax.devices()"]
            repeated, start = np.median(
                [[run(x, cache)[0] for x in (again, start)] for again in lines[1:]], 0
            )
            costs = re.findall(r"([\d.]+) s\n", run(["-c", _AGAIN, *lines[0][2:]], cache)[1])
        sampling = np.median([float(x) for x in costs[1:]]) if costs else 0.0
        figures = first, other, repeated, start, sampling, repeated / (start + sampling)
        print(f"| {name} | " + " | ".join(f"{x:.3g}" for x in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
