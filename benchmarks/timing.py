"""Side-by-side timing, shared by the benchmarks."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# NumPy's BLAS threads keep spinning after a product, and would slow the next contestant.
_PAUSE = 0.25


def alternate(contestants: dict[str, Callable[[], Any]], rounds: int) -> dict[str, np.ndarray]:
    """Seconds for each contestant: first the call that compiles, then one a round, in turns."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            time.sleep(_PAUSE)
            began = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - began)
    return {name: np.array(values) for name, values in seconds.items()}


def spread(values: np.ndarray, digits: int = 3) -> str:
    """The median, with the quartiles."""
    low, median, high = np.percentile(values, (25, 50, 75))
    return f"{median:.{digits}g} ({low:.{digits}g}–{high:.{digits}g})"


@jax.jit
def bare_pairs(patterns: jax.Array, weights: jax.Array, count: int) -> jax.Array:
    """`count` times the two float32 products of an AMP iteration, and nothing else."""

    def pair(_: int, weights: jax.Array) -> jax.Array:
        forces = jnp.matmul(weights, patterns.T, precision="highest")
        return jnp.matmul(forces, patterns, precision="highest")

    return jax.lax.fori_loop(0, count, pair, weights)


def machine() -> dict[str, str]:
    """The hardware and the versions."""
    processor = platform.processor()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next((x.split(":")[1].strip() for x in lines if "model name" in x), processor)
    return {
        "processor": f"{processor}, {os.cpu_count()} cores",
        "device": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "python": platform.python_version(),
        "jax": jax.__version__,
        "numpy": np.__version__,
    }
