"""Refusing at once what cannot fit, rather than being killed half way."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

# Where Linux gives a container's limit, in the two versions of control groups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The patterns may fill this share of an accelerator. The rest is for their copies and the chains.
_PATTERN_SHARE = 0.4


def total_memory() -> float:
    """The bytes that this process could ever have; infinity where the system does not say."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def room_for_patterns(device: Any) -> float:
    """The bytes of patterns that a device can take; infinity if it uses the host's memory."""
    return _PATTERN_SHARE * (device.memory_stats() or {}).get("bytes_limit", math.inf)


def require_memory(size: float, what: str) -> None:
    """Raise MemoryError if `size` bytes cannot fit."""
    if size > total_memory():
        raise MemoryError(
            f"{what} needs about {size / 1e9:,.1f} GB of memory, and this machine has "
            f"{total_memory() / 1e9:,.1f} GB."
        )
