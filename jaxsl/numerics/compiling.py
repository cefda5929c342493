"""`jit` for the package: quick to compile, and kept between processes once there is a store."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import equinox as eqx
import jax

from jaxsl.numerics.hardware import platform

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# On a CPU these halve the time to compile. Only a long loop over large arrays runs any slower.
_QUICK: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}


class Store(Protocol):
    """Where traced programs and solved values outlive a process."""

    def program(self, function: Any, arguments: Any, options: Any, form: Any) -> Any:
        """A program that does what `form`, which is `function` with two arguments, does with
        these. It may reuse the second's memory. None if it cannot be kept."""

    def value(self, function: Any, arguments: Any, compute: Callable[[], Value]) -> Value:
        """What `compute` returned when the function last had these very arguments."""


store: Store | None = None


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a `jit`, `grad` or `vmap` in progress."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def being_compiled() -> bool:
    """Whether a caller's `jit` or `scan` is tracing, even with no traced argument in sight."""
    return is_traced(jax.lax.stop_gradient(0.0))


@functools.cache
def _quick_options() -> dict[str, Any]:
    """Those of the options that this version of XLA knows."""
    for options in (_QUICK, dict(list(_QUICK.items())[1:])):
        try:
            jax.jit(lambda: None).lower().compile(options)
            return options
        except jax.errors.JaxRuntimeError:
            continue
    return {}


def compiled(
    function: Callable[Arguments, Value], hot: bool = False, donated: int | None = None
) -> Callable[Arguments, Value]:
    """`equinox.filter_jit`, unless the call is part of a larger program.

    Args:
        hot: it runs for longer than it compiles, so XLA takes its time.
        donated: the position of an argument whose memory it may reuse.
    """
    nested = eqx.filter_jit(function)

    def rejoined(kept: Any, given: Any) -> Value:
        args, kwargs = kept
        args = args if donated is None else (*args[:donated], given, *args[donated + 1 :])
        return function(*args, **kwargs)

    rejoined.__name__ = rejoined.__qualname__ = function.__name__

    @functools.cache
    def outermost(quick: bool) -> Any:
        jit: Any = eqx.filter_jit
        options = _quick_options() if quick else None
        return jit(rejoined, donate="all-except-first", compiler_options=options)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        if is_traced(args, kwargs) or being_compiled():
            return nested(*args, **kwargs)
        quick = not hot and platform() == "cpu"
        kept = tuple(None if k == donated else x for k, x in enumerate(args))
        parts = (kept, kwargs), None if donated is None else args[donated]
        found = store and store.program(function, parts, quick and _quick_options(), rejoined)
        return (found or outermost(quick))(*parts)

    return call


def remembered(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """A function whose results the store keeps. They must hold no JAX array."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        if store is None or is_traced(args, kwargs) or being_compiled():
            return function(*args, **kwargs)
        return store.value(function, (args, kwargs), lambda: function(*args, **kwargs))

    return call
