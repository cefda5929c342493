"""`jit` for the theory, whose programs are long to compile and short to run."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxsl.models.parameters import is_traced

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# On a CPU these halve the time to compile, and leave the time to run as it is.
_QUICK: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}


def being_compiled() -> bool:
    """Whether a caller's `jit` or `scan` is tracing, even with no traced argument in sight."""
    return is_traced(jax.lax.stop_gradient(jax.device_put(np.float32(0))))


@functools.cache
def _quick_options() -> dict[str, Any]:
    """Those of the options that this version of XLA knows."""
    known = {}
    for name, value in _QUICK.items() if jax.default_backend() == "cpu" else ():
        try:
            jax.jit(lambda: None).lower().compile({name: value})
            known[name] = value
        except jax.errors.JaxRuntimeError:
            continue
    return known


def compiled(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """`equinox.filter_jit`, with quick compilation unless the call is part of a larger program."""
    nested = eqx.filter_jit(function)
    jit: Any = eqx.filter_jit
    outermost = functools.cache(lambda: jit(function, compiler_options=_quick_options()))

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        inside = is_traced(args, kwargs) or being_compiled()
        return (nested if inside else outermost())(*args, **kwargs)

    return call
