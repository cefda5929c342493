"""Limits on memory, so that a job that cannot fit is refused at once and not killed half way."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import jax

# A control group's limit is in one of these files, by controller: version 2, and then version 1.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
# The patterns may fill this fraction of an accelerator. Their copies and the chains need the rest.
_PATTERN_FRACTION = 0.4


def _group_limits(root: Path) -> Iterator[int]:
    """Yield the limits in bytes of this process's control group and of all groups above it.

    Slurm nests the groups of a job, so the limit may be set on any of them.
    """
    own = []
    with contextlib.suppress(OSError):
        own = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for controller, name in _LIMIT_FILES.items():
        group = Path(next((x[2] for x in own if controller in x[1].split(",")), "/").lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(ValueError, OSError):
                yield int((root / "sys/fs/cgroup" / controller / folder / name).read_text())


@functools.cache
def _group_limit(root: Path) -> float:
    """Return the least limit of the control groups. It is fixed for a job, so it is read once."""
    return min(_group_limits(root), default=math.inf)


def _address_limits(root: Path) -> Iterator[int]:
    """Yield the limits of `ulimit -v` and `ulimit -d`, and the bytes of each that are unmapped."""
    with contextlib.suppress(ImportError, OSError):
        import resource

        for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit
                pages = (root / "proc/self/statm").read_text().split()[field]
                yield limit - int(pages) * resource.getpagesize()


def total_memory(root: Path = Path("/")) -> float:
    """Return the bytes that this process could have, or infinity if the system does not say."""
    limits = [_group_limit(root), *_address_limits(root)]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def room_on(device: jax.Device) -> float:
    """Return the bytes of a device's memory, or infinity if it uses the host's."""
    return float((device.memory_stats() or {}).get("bytes_limit", math.inf))


def room_for_patterns(device: jax.Device) -> float:
    """Return the bytes of patterns that a device can take."""
    return _PATTERN_FRACTION * room_on(device)


@contextlib.contextmanager
def device_memory() -> Iterator[None]:
    """Turn XLA's report that a device is full into a MemoryError."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise MemoryError(
            f"The device ran out of memory ({str(error).splitlines()[0]}). Lower batch (--batch)."
        ) from error


def require_memory(size: float, what: str, device: jax.Device | None = None) -> None:
    """Raise MemoryError if `size` bytes cannot fit on this device, or by default on the host."""
    room, holder = total_memory(), "this process"
    if device is not None and device.platform != "cpu":
        room, holder = room_on(device), "its device"
    if size > room:
        raise MemoryError(
            f"{what} needs about {size / 1e9:,.1f} GB of memory, and {holder} can have "
            f"{room / 1e9:,.1f} GB."
        )
