"""Time, solved share and peak memory of one run, in a process that has done nothing else."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax

import jaxsl


def peak_megabytes() -> float:
    """The most resident memory that this process has held."""
    status = Path("/proc/self/status")
    # On Linux, getrusage starts from the peak of the parent process.
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024 / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def main(kappa: float, alpha: float, n: int, chains: int) -> None:
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa))
    jaxsl.sample(
        jax.random.key(0), model, jaxsl.random_instance(jax.random.key(0), 50, 1.0), 4, refine=0
    )
    idle = peak_megabytes()  # Python, JAX and the compiler
    instance = jaxsl.random_instance(jax.random.key(0), n, alpha)
    summary = jaxsl.sample(jax.random.key(1), model, instance, chains, refine=0).summary(
        theory=False
    )
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e6
    memory = {"peak_mb": peak_megabytes(), "idle_mb": idle, "device_mb": on_device}
    print(
        json.dumps(memory | {k: getattr(summary, k) for k in ("solved", "iterations", "seconds")})
    )


def measure(kappa: float, alpha: float, n: int, chains: int) -> dict[str, Any]:
    """Run `main` in a new process."""
    point = {"kappa": kappa, "alpha": alpha, "n": n, "chains": chains}
    line = [sys.executable, "-m", "benchmarks.suite.memory", json.dumps(point)]
    return point | json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
