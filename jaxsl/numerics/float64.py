"""Float64 for what needs it, without touching the caller's settings."""

import contextlib
from collections.abc import Iterator

import jax

from jaxsl.numerics.compiling import being_compiled, is_traced
from jaxsl.numerics.hardware import host_device, platform, working_on


def _only_mapped(leaf: object) -> bool:
    """Whether a leaf is concrete, or traced by nothing but `vmap`."""
    while hasattr(leaf, "batch_dim"):
        leaf = leaf.val  # type: ignore[attr-defined]
    return not is_traced(leaf)


def has_float64() -> bool:
    """Whether x64 is on."""
    return bool(jax.config.read("jax_enable_x64"))


def require_float64(name: str, *trees: object) -> None:
    """Refuse arguments whose trace has fixed the precision at float32."""
    mapped = all(map(_only_mapped, jax.tree.leaves(trees)))
    if not has_float64() and (being_compiled() or not mapped):
        raise RuntimeError(
            f"{name} needs float64, which it cannot turn on under jit or grad. "
            'Call jax.config.update("jax_enable_x64", True) at the start of the program.'
        )


def device_has_float64() -> bool:
    """Whether the default device can compute in float64, which a TPU cannot."""
    return platform() != "tpu"


@contextlib.contextmanager
def float64_on_host() -> Iterator[None]:
    """Turn x64 on, and work on the CPU. It is for work too small to gain from an accelerator."""
    with jax.enable_x64(True), working_on(None if platform() == "cpu" else host_device()):
        yield


def float64(wanted: bool = True) -> contextlib.AbstractContextManager[object]:
    """Turn x64 on, if that is `wanted`. The CPU stands in for a device that has no float64."""
    if wanted and not device_has_float64():
        return float64_on_host()
    return jax.enable_x64(wanted or has_float64())
