"""The device on which arrays are computed, and the precision that they have.

Work that needs float64 turns it on in a context, so the caller's settings are never changed.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import Array

Tree = TypeVar("Tree")


def platform() -> str:
    """Return the platform of the default device: "cpu", "gpu" or "tpu"."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(default, "platform", default) or jax.default_backend()


def default_device() -> jax.Device:
    """Return the device on which new arrays are made."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if hasattr(default, "platform") else jax.local_devices(backend=default)[0]


def host_device() -> jax.Device | None:
    """Return the CPU, or None if JAX_PLATFORMS leaves it out."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def working_on(device: jax.Device | None) -> contextlib.AbstractContextManager[object]:
    """Return a context in which this device is the default. None leaves the default as it is.

    The context does nothing if the device is the default already, since JAX would compile
    everything again under a setting that only names the same device.
    """
    same = device is None or device == default_device()
    return contextlib.nullcontext() if same else jax.default_device(device)


def _moved(array: Array) -> Array:
    """Return a copy of an array on the default device, without pinning it there."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _moved(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    with jax.enable_x64(True):  # or a float64 array would be rounded
        return jax.device_put(np.asarray(array))


def brought_here(tree: Tree) -> Tree:
    """Return the tree with each array that lies on another platform copied to the default device.

    JAX runs a program where its pinned arguments lie, and refuses those pinned to different places.
    A stored program pins its results, and so does a mesh.
    """
    if jax.default_backend() == "cpu":  # there is no other platform
        return tree
    here = platform()

    def brought(leaf: Array) -> Array:
        sharding = getattr(leaf, "sharding", None)  # only an array that lies on a device has one
        away = sharding is not None and next(iter(sharding.device_set)).platform != here
        return _moved(leaf) if away else leaf

    return jax.tree.map(brought, tree)


def on_one_cpu() -> bool:
    """Return whether the default device is a CPU, with no other to shard arrays over."""
    return platform() == "cpu" and jax.device_count("cpu") == 1


@functools.cache
def cpu_features() -> frozenset[str]:
    """Return the words of /proc/cpuinfo, which include the instruction sets, or none off Linux."""
    with contextlib.suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()


def memory_maps() -> int:
    """Return the number of this process's memory maps, or 0 if the system does not say."""
    with contextlib.suppress(OSError):
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    return 0


def has_float64() -> bool:
    """Return whether JAX's x64 mode is on."""
    return bool(jax.config.read("jax_enable_x64"))


def device_has_float64() -> bool:
    """Return whether the default device can compute in float64, which a TPU cannot."""
    return platform() != "tpu"


@contextlib.contextmanager
def float64_on_host() -> Iterator[None]:
    """Turn x64 on and compute on the CPU, for work too small to gain from an accelerator."""
    with jax.enable_x64(True), working_on(None if platform() == "cpu" else host_device()):
        yield


def float64(wanted: bool = True) -> contextlib.AbstractContextManager[object]:
    """Return a context with x64 on, if that is `wanted`.

    The CPU stands in for a device that has no float64.
    """
    if wanted and not device_has_float64():
        return float64_on_host()
    return jax.enable_x64(wanted or has_float64())
