"""What the arrays are computed on."""

import contextlib
import functools
from pathlib import Path

import jax


def platform() -> str:
    """That of the device on which new arrays are made."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(default, "platform", default) or jax.default_backend()


@functools.cache
def cpu_features() -> frozenset[str]:
    """Words that include the CPU's instruction sets, where Linux lists them."""
    with contextlib.suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()
