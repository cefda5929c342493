"""What the arrays are computed on."""

import contextlib
import functools
from pathlib import Path

import jax


def platform() -> str:
    """That of the device on which new arrays are made."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(default, "platform", default) or jax.default_backend()


def on_one_cpu() -> bool:
    """Whether new arrays lie whole on a CPU, since there is nothing else to spread them over."""
    return platform() == "cpu" and jax.device_count("cpu") == 1


@functools.cache
def cpu_features() -> frozenset[str]:
    """Words that include the CPU's instruction sets, where Linux lists them."""
    with contextlib.suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()


def memory_maps() -> int:
    """How many this process holds; 0 where the system does not say."""
    with contextlib.suppress(OSError):
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    return 0
