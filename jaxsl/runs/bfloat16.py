"""Whether products in bfloat16 are worth it on this hardware."""

from typing import Any

from jaxsl.numerics.hardware import cpu_features
from jaxsl.runs.devices import Placement

# Below this many multiplications in a product, the rest of an iteration takes most of the time.
# Fitted: `python -m benchmarks.constants bfloat16`.
_LEAST_WORK = 5e7


def has_bfloat16(device: Any) -> bool:
    """Whether it multiplies in bfloat16: a TPU, a GPU from Ampere on, or a CPU that says so."""
    if device.platform == "cpu":
        return not {"amx_bf16", "avx512_bf16"}.isdisjoint(cpu_features())
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)


def choose_precision(placement: Placement, work: float) -> str:
    """The precision for AMP's products, each of which has `work` multiplications."""
    device = placement.devices[0]
    if placement.several_hosts and device.platform == "cpu":  # theirs may differ, and must agree
        return "float32"
    return "bfloat16" if work >= _LEAST_WORK and has_bfloat16(device) else "float32"
