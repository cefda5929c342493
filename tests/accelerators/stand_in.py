"""CPU devices that stand in for accelerators and their host, in a process of their own.

jaxsl is told that the last device is the only CPU, and that the others are GPUs or TPUs. JAX itself
is told nothing. So this shows which path the package takes, and where its arrays lie. It does not
show an accelerator's rounding.
"""

import contextlib
import dataclasses
import sys
from typing import Any

import jax
from jax._src.core import subjaxprs
from jax._src.interpreters import pxla
from jax.extend.core import jaxpr_as_fun


def pretend(platform, host_is_hidden=False):
    """Patch JAX, and return the host."""
    *accelerators, host = jax.devices()
    real = jax.Device.platform

    def platform_of(device):
        asked_by_us = sys._getframe(1).f_globals["__name__"].startswith("jaxsl")
        return platform if asked_by_us and device != host else real.fget(device)

    def devices(backend=None):
        if backend == "cpu" and host_is_hidden:
            raise RuntimeError("Unknown backend cpu.")
        return [host] if backend == "cpu" else accelerators

    jax.Device.platform, jax.Device.compute_capability = property(platform_of), "9.0"
    jax.devices, jax.default_backend = devices, lambda: platform
    jax.local_devices = lambda process_index=None, backend=None: devices(backend)
    jax.device_count = jax.local_device_count = lambda backend=None: len(devices(backend))
    return host


@dataclasses.dataclass
class Program:
    """One that JAX lowered, or exported for the cache, as a function of arrays."""

    name: str
    function: Any
    arguments: list
    x64: bool
    device: Any


def _calls_an_export(jaxpr):
    own = any(step.primitive.name == "call_exported" for step in jaxpr.eqns)
    return own or any(map(_calls_an_export, subjaxprs(jaxpr)))


@contextlib.contextmanager
def recording():
    """Yield a list of all programs, down to those of single operations outside any `jit`."""
    programs, lower, export = [], pxla.lower_sharding_computation, jax.export.export
    exported = []

    def noting_export(function, **options):
        def call(*arguments):
            exported.append(function.trace(*arguments).jaxpr)
            return export(function, **options)(*arguments)

        return call

    def noting_lower(jaxpr, api, name, *arguments, **options):
        found = lower(jaxpr, api, name, *arguments, **options)
        is_stored = _calls_an_export(jaxpr.jaxpr)  # one that was stored before has been seen
        if options["lowering_platforms"] is None and (exported or not is_stored):
            jaxpr = exported.pop() if is_stored else jaxpr
            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jaxpr.in_avals]
            device, x64 = found._device_list[0], jax.config.jax_enable_x64
            programs.append(Program(name, jaxpr_as_fun(jaxpr), shapes, x64, device))
        return found

    pxla.lower_sharding_computation, jax.export.export = noting_lower, noting_export
    try:
        yield programs
    finally:
        pxla.lower_sharding_computation, jax.export.export = lower, export
