"""Whether products in bfloat16 are worth it on this hardware."""

import contextlib
import functools
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxsl.runs.devices import Placement
from jaxsl.sampling.message_passing.amp_bfloat16 import bfloat16_product
from jaxsl.sampling.patterns import product

# Below this many multiplications in a product, the rest of an iteration takes most of the time.
# Both are fitted: `python -m benchmarks.constants bfloat16`.
_LEAST_WORK = 5e7
# The products must be this much faster, to pay for the anchors and for the stages in float32.
_LEAST_GAIN = 1.5


def _has_bfloat16(device: Any) -> bool:
    """Whether it has matrix units for bfloat16: a TPU, a GPU from Ampere on, or a CPU with AMX."""
    if device.platform == "cpu":
        with contextlib.suppress(OSError):
            return "amx_bf16" in Path("/proc/cpuinfo").read_text()
        return False
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)


@functools.cache
def measured_gain(device: Any) -> float:
    """The time of a product in float32 over that in bfloat16."""
    size = 1024 if device.platform == "cpu" else 8192
    seconds = []
    with jax.default_device(device):
        for multiply, dtype in ((product, jnp.float32), (bfloat16_product, jnp.bfloat16)):
            operands = jnp.ones((size // 8, size), jnp.float32), jnp.ones((size, size), dtype)
            calls = []
            for _ in range(8):
                began = time.perf_counter()
                jax.jit(multiply)(*operands).block_until_ready()
                calls.append(time.perf_counter() - began)
            seconds.append(min(calls))
    return seconds[0] / seconds[1]


def choose_precision(placement: Placement, work: float) -> str:
    """The precision for AMP's products, each of which has `work` multiplications."""
    device = placement.devices[0]
    if work < _LEAST_WORK or not _has_bfloat16(device):
        return "float32"
    # Several hosts must all choose alike, so they do not ask the clock.
    wins = placement.several_hosts or measured_gain(device) >= _LEAST_GAIN
    return "bfloat16" if wins else "float32"
