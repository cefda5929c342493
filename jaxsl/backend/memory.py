"""Refusing at once what cannot fit, rather than being killed half way."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The files of a control group's limit, in the two versions.
_GROUPS = {"": "memory.max", "memory": "memory.limit_in_bytes"}
# The patterns may fill this share of an accelerator. The rest is for their copies and the chains.
_PATTERN_SHARE = 0.4


def _group_limits(root: Path) -> Iterator[int]:
    """Those of this process's control group and of all above it. Slurm nests a job's."""
    own = []
    with contextlib.suppress(OSError):
        own = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for controller, name in _GROUPS.items():
        group = Path(next((x[2] for x in own if controller in x[1].split(",")), "/").lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(ValueError, OSError):
                yield int((root / "sys/fs/cgroup" / controller / folder / name).read_text())


@functools.cache
def _group_limit(root: Path) -> float:
    """It is set before a job starts, so its files are read once."""
    return min(_group_limits(root), default=math.inf)


def _address_room(root: Path) -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave, beside what JAX and the rest have mapped."""
    with contextlib.suppress(ImportError, OSError):
        import resource

        for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit
                pages = (root / "proc/self/statm").read_text().split()[field]
                yield limit - int(pages) * resource.getpagesize()


def total_memory(root: Path = Path("/")) -> float:
    """The bytes that this process could have; infinity where the system does not say."""
    limits = [_group_limit(root), *_address_room(root)]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def room_on(device: Any) -> float:
    """The bytes of a device; infinity if it uses the host's memory."""
    return float((device.memory_stats() or {}).get("bytes_limit", math.inf))


def room_for_patterns(device: Any) -> float:
    """The bytes of patterns that a device can take."""
    return _PATTERN_SHARE * room_on(device)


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


def require_memory(size: float, what: str, device: Any = None) -> None:
    """Raise MemoryError if `size` bytes cannot fit on this device, or by default on the host."""
    room, holder = total_memory(), "this process"
    if device is not None and device.platform != "cpu":
        room, holder = room_on(device), "its device"
    if size > room:
        raise MemoryError(
            f"{what} needs about {size / 1e9:,.1f} GB of memory, and {holder} can have "
            f"{room / 1e9:,.1f} GB."
        )
