"""What the arrays are computed on.

Float64 for what needs it, without touching the caller's settings.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

Tree = TypeVar("Tree")


def platform() -> str:
    """That of the device on which new arrays are made."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(default, "platform", default) or jax.default_backend()


def default_device() -> Any:
    """Return the device on which new arrays are made."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if hasattr(default, "platform") else jax.local_devices(backend=default)[0]


def host_device() -> Any:
    """Return the CPU, or None if JAX_PLATFORMS leaves it out."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def working_on(device: Any) -> contextlib.AbstractContextManager[object]:
    """Make a device the default. None, or the present default, changes nothing.

    JAX would compile everything again under a setting that only names the same device.
    """
    same = device is None or device == default_device()
    return contextlib.nullcontext() if same else jax.default_device(device)


def _moved(array: Any) -> Array:
    """Return a copy on the default device. Unlike that of `device_put`, it is not pinned there."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _moved(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    with jax.enable_x64(True):  # which keeps its type
        return jax.device_put(np.asarray(array))


def brought_here(tree: Tree) -> Tree:
    """Return the tree with each array that lies on another platform copied to the default device.

    JAX runs a program where its pinned arguments lie, and refuses those pinned to different places.
    A stored program pins its results, and so does a mesh.
    """
    if jax.default_backend() == "cpu":  # there is no other platform
        return tree
    here = platform()

    def brought(leaf: Any) -> Any:
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)
        away = concrete and next(iter(leaf.sharding.device_set)).platform != here
        return _moved(leaf) if away else leaf

    return jax.tree.map(brought, tree)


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


def has_float64() -> bool:
    """Whether x64 is on."""
    return bool(jax.config.read("jax_enable_x64"))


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
