"""Sharing a study's groups out among the devices and the hosts."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxsl.runs.studies.rows import Row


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


def in_rounds(
    work: Callable[..., dict[str, Row]], groups: Sequence[Any], devices: Sequence[Any]
) -> Iterator[dict[str, Row]]:
    """The rows of one group for each device at a time, on every host."""

    def on(device: Any, group: Any) -> dict[str, Row]:
        with jax.default_device(device):
            return work(*group)

    with ThreadPoolExecutor(jax.local_device_count()) as threads:
        for start in range(0, len(groups), len(devices)):
            pairs = zip(devices, groups[start:], strict=False)
            own = [pair for pair in pairs if pair[0].process_index == jax.process_index()]
            found = [*(threads.map if len(own) > 1 else map)(lambda pair: on(*pair), own)]
            found = [rows for host in from_every_host(found) for rows in host]
            yield {name: row for rows in found for name, row in rows.items()}
