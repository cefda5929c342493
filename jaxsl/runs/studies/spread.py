"""Sharing a study's groups out among the devices and the hosts."""

import collections
import itertools
import json
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from jaxsl.numerics.hardware import working_on
from jaxsl.runs.progress import Tick
from jaxsl.runs.studies.rows import Row

Group = TypeVar("Group")
Found = TypeVar("Found")


def from_every_host(value: Any) -> list[Any]:
    """A JSON value from each process, in their order."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = process_allgather(np.int32(text.size))
    padded = np.pad(text, (0, 2 ** int(sizes.max()).bit_length() - text.size))
    return [
        json.loads(x[:size].tobytes())
        for x, size in zip(process_allgather(padded), sizes, strict=True)
    ]


def own_share(groups: Sequence[Group], devices: Sequence[Any]) -> tuple[list[Group], list[Any]]:
    """The groups and the devices of this process."""
    own = [device.process_index == jax.process_index() for device in devices]
    return (
        [group for k, group in enumerate(groups) if own[k % len(own)]],
        [device for device, mine in zip(devices, own, strict=True) if mine],
    )


def _in_threads(
    work: Callable[[Group, Tick], Found], groups: Sequence[Group], devices: Sequence[Any]
) -> Generator[Found, None, None]:
    """The work on each group, as it ends. Each entry of `devices` has a thread.

    The threads start from both ends of the list, so that one compiles a shape while another runs.
    Once this is closed, they stop at their next tick.
    """
    left, closed = collections.deque(groups), threading.Event()
    running: dict[Future[Found], int] = {}

    def tick(share: float) -> None:
        if closed.is_set():
            raise CancelledError

    def on(device: Any, group: Group) -> Found:
        with working_on(device):
            return work(group, tick)

    def start(lane: int) -> None:
        if left:
            group = left.pop() if lane % 2 else left.popleft()
            running[threads.submit(on, devices[lane], group)] = lane

    with ThreadPoolExecutor(max(len(devices), 1)) as threads:
        try:
            for lane in range(len(devices)):
                start(lane)
            while running:
                for ended in wait(running, return_when=FIRST_COMPLETED).done:
                    start(running.pop(ended))
                    yield ended.result()
        finally:
            closed.set()


def on_devices(
    work: Callable[[Group, Tick], Found],
    groups: Sequence[Group],
    devices: Sequence[Any],
    is_small: Callable[[Group], bool],
) -> Generator[Found, None, None]:
    """The work on each group, as it ends. A CPU takes small ones first, and two at a time."""
    if all(device.platform == "cpu" for device in devices):
        import scipy.linalg  # noqa: F401, since JAX uses its BLAS, and the limit must find that

        # Threads of BLAS that wait for work would keep the other group from its core.
        with threadpool_limits(1, "blas"):
            yield from _in_threads(work, [*filter(is_small, groups)], [*devices, *devices])
        groups = [*itertools.filterfalse(is_small, groups)]
    yield from _in_threads(work, groups, devices)


def of_every_host(own: Iterator[dict[str, Row]]) -> Iterator[dict[str, Row]]:
    """The rows of a group from each process at a time, until none has any left."""
    while any(found := from_every_host(next(own, {}))):
        yield {name: row for rows in found for name, row in rows.items()}
