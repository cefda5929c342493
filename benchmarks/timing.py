"""Side-by-side timing, shared by the benchmarks."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsl

# NumPy's BLAS threads keep spinning after a product, and would slow the next contestant.
_PAUSE = 0.25


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """What a call returns, once it is ready, and the seconds that took."""
    began = time.perf_counter()
    value = jax.block_until_ready(call())
    return value, time.perf_counter() - began


def in_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, np.ndarray]:
    """The seconds that each timer returns, once a round."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(_PAUSE)
            seconds[name].append(timer())
    return {name: np.array(values) for name, values in seconds.items()}


def alternate(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, np.ndarray]:
    """Seconds for each call: first the one that compiles, then one a round, in turns."""
    return in_turns({name: lambda c=c: timed(c)[1] for name, c in calls.items()}, rounds + 1)


def quartiles(values: np.ndarray) -> list[float]:
    """The lower quartile, the median and the upper quartile."""
    return np.percentile(values, (25, 50, 75)).tolist()


def spread(values: np.ndarray, digits: int = 3) -> str:
    """The median, with the quartiles."""
    low, median, high = quartiles(values)
    return f"{median:.{digits}g} ({low:.{digits}g}–{high:.{digits}g})"


def cores() -> int | None:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def machine() -> dict[str, str]:
    """The hardware and the versions."""
    processor = platform.processor()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next((x.split(":")[1].strip() for x in lines if "model name" in x), processor)
    return {
        "processor": f"{processor}, {cores()} cores",
        "device": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "python": platform.python_version(),
        "jax": jax.__version__,
        "numpy": np.__version__,
        "jaxsl": jaxsl.__version__,
    }
