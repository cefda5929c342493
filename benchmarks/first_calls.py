"""How long a notebook waits for its first answers from the theory.

    python -m benchmarks.first_calls [CHECKOUT ...]

The calls are made in this order, in one fresh process with no cache of compiled programs. Each
further argument is another checkout of jaxsl, which is measured in the same way, in turn.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROUNDS, LATER_CALLS = 2, 3


def calls() -> dict[str, Callable[[], Any]]:
    import jax

    import jaxsl
    from jaxsl import Margin, Model, Spherical, theory

    jax.config.update("jax_enable_x64", True)

    def sphere(kappa: Any) -> Model:
        return Model(Spherical(), Margin(kappa))

    sparse, teacher = Model(jaxsl.Sparse(0.2), jaxsl.Logistic()), jaxsl.Teacher(0.2)
    slope = jax.grad(lambda kappa: theory.threshold(sphere(kappa), "sl").alpha)
    return {
        "`solve` on the sphere": lambda: theory.solve(sphere(-2.5), 278.0).overlap,
        '`phase_boundary` for `"sl"`': lambda: theory.phase_boundary(sphere, "sl", -3, -0.05).alpha,
        "`jax.grad` of the SL threshold": lambda: slope(-2.5),
        "`solve`, sparse and taught": lambda: theory.solve(sparse, 1.0, teacher).overlap,
        "`solve` with `rsb=1`": lambda: theory.solve(sphere(-1.0), 9.5, rsb=1).overlap,
    }


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    float(call().sum())
    return time.perf_counter() - start


def measure() -> dict[str, tuple[float, float]]:
    """Return the seconds of each first call, and the least of its later ones."""
    return {
        name: (seconds(call), min(seconds(call) for _ in range(LATER_CALLS)))
        for name, call in calls().items()
    }


def in_a_fresh_process(checkout: Path) -> dict[str, list[float]]:
    settings = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    command = [sys.executable, __file__, "--here"]
    done = subprocess.run(
        command, env=settings | {"PYTHONPATH": str(checkout)}, capture_output=True, check=True
    )
    return json.loads(done.stdout)


def main() -> None:
    checkouts = [Path(__file__).parents[1], *map(Path, sys.argv[1:])]
    rounds = [[in_a_fresh_process(one) for one in checkouts] for _ in range(ROUNDS)]
    for checkout, runs in zip(checkouts, zip(*rounds, strict=True), strict=True):
        best = {name: [min(run[name][k] for run in runs) for k in (0, 1)] for name in runs[0]}
        print(f"{checkout}: {sum(first for first, _ in best.values()):.1f} s of first calls")
        for name, (first, later) in best.items():
            print(f"| {name} | {first:.2f} | {later:.2g} |")


if __name__ == "__main__":
    print(json.dumps(measure())) if sys.argv[1:] == ["--here"] else main()
