"""The compiled programs that a process holds, of which the least recently used are dropped.

`jit` for the package: quick to call, bounded in memory, and kept between processes.
"""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from jaxsl.backend.hardware import brought_here, has_float64, memory_maps, platform

Program = TypeVar("Program")
# A run of one size takes about a dozen programs, and 25 MB for them.
_MOST_PROGRAMS = 256
# On a CPU a program holds from ten to thousands of memory maps, and XLA crashes at Linux's usual
# limit of 65,530. So past this many, programs are dropped sooner.
_MOST_MAPS = 24_000
# The maps may be those of the user's own programs. What one run needs is kept even so.
_FEWEST_PROGRAMS = 32


class Programs(Generic[Program]):
    """JAX frees a program's code once nothing refers to it. So no other's is touched."""

    def __init__(self, hold_code: bool) -> None:
        self._hold_code = hold_code
        self._held: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._held)

    def _make_room(self) -> None:
        kept = min(len(self), _MOST_PROGRAMS - 1)
        if self._hold_code and kept > _FEWEST_PROGRAMS and memory_maps() > _MOST_MAPS:
            kept = max(kept - kept // 8, _FEWEST_PROGRAMS)
        while len(self) > kept:
            self._held.popitem(last=False)

    def get(self, key: Hashable, make: Callable[[], Program]) -> Program:
        """The program of this key, which is made if it is not held."""
        with self._lock:
            if (program := self._held.pop(key, None)) is None:
                self._make_room()
                program = make()
            self._held[key] = program
            return program


Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()

# On a CPU these halve the time to compile. Only a long loop over large arrays runs any slower.
_QUICK: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}
_whole: Programs[Any] = Programs(hold_code=True)
_parts: Programs[Any] = Programs(hold_code=False)  # of larger programs, and so only traced


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Template:
    """A tree without its arrays. `...` stands in the place of each."""

    structure: Any
    leaves: tuple[Any, ...]

    def filled(self, arrays: list[Any]) -> Any:
        """The tree with these arrays."""
        rest = iter(arrays)
        return self.structure.unflatten([next(rest) if x is ... else x for x in self.leaves])


@functools.cache
def _is_array(kind: Any) -> bool:
    """Asked of the type, since `isinstance` with JAX's classes would take most of a call."""
    return issubclass(kind, (jax.Array, Tracer, np.ndarray, np.generic))


def flattened(tree: Any) -> tuple[Template, list[Any]]:
    """What a program is specific to, and the arrays that it takes or gives."""
    leaves, structure = jax.tree.flatten(tree)
    kinds: list[Any] = list(map(type, leaves))
    arrays = list(map(_is_array, kinds))
    others = tuple([... if array else x for x, array in zip(leaves, arrays, strict=True)])
    return Template(structure, others), list(itertools.compress(leaves, arrays))


# From the arrays that it must leave alone, and those whose memory it may reuse, to its result.
Flat = Callable[[list[Any], list[Any]], tuple[Template, list[Any]]]


class Store(Protocol):
    """Where traced programs and solved values outlive a process."""

    def program(self, function: Any, arguments: Any, flat: Flat) -> Flat:
        """What does the work of `flat`, which is `function` for arguments like these."""

    def value(self, function: Any, arguments: Any, compute: Callable[[], Value]) -> Value:
        """What `compute` returned when the function last had these very arguments."""


store: Store | None = None


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a `jit`, `grad` or `vmap` in progress."""
    return any(issubclass(kind, Tracer) for kind in set(map(type, jax.tree.leaves(trees))))


def concrete(tree: Value) -> Value:
    """With the actual numbers of the leaves that only `grad` traces, and no derivatives."""

    def known(leaf: Any) -> Any:
        value = leaf.to_concrete_value() if isinstance(leaf, Tracer) else leaf
        return leaf if value is None else value

    return jax.tree.map(known, tree)


def being_compiled() -> bool:
    """Whether a caller's `jit` or `scan` is tracing, even with no traced argument in sight."""
    return get_opaque_trace_state() != _EAGER and is_traced(jax.lax.stop_gradient(0.0))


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


def _quick(once: bool) -> dict[str, Any]:
    options = _quick_options()
    return options | {"xla_backend_optimization_level": 0} if options and once else options


def _program(
    function: Callable[..., Any],
    templates: tuple[Template, Template],
    donated: int | None,
    source: Store | None,
    **options: Any,
) -> Flat:
    """A `jit` of its own for each kind of call, so that it can be dropped alone."""

    def arguments(kept: list[Any], given: list[Any]) -> tuple[Any, Any]:
        args, kwargs = templates[0].filled(kept)
        if donated is not None:
            args = *args[:donated], templates[1].filled(given), *args[donated + 1 :]
        return args, kwargs

    def flat(kept: list[Any], given: list[Any]) -> tuple[Template, list[Any]]:
        args, kwargs = arguments(kept, given)
        return flattened(function(*args, **kwargs))

    def stored(kept: list[Any], given: list[Any]) -> tuple[Template, list[Any]]:
        """It runs only when JAX traces it, so the store builds a program's key once."""
        assert source is not None
        return source.program(function, arguments(kept, given), flat)(kept, given)

    flat.__name__ = flat.__qualname__ = stored.__name__ = stored.__qualname__ = function.__name__
    return jax.jit(flat if source is None else stored, **options)


def compiled(
    function: Callable[Arguments, Value],
    hot: bool = False,
    donated: int | None = None,
    once: bool = False,
) -> Callable[Arguments, Value]:
    """`jax.jit`, with every argument static that is not an array.

    Outside a trace it runs on the platform of the default device, wherever its arguments lie.

    Args:
        hot: it runs for longer than it compiles, so XLA takes its time.
        donated: the position of an argument whose memory it may reuse.
        once: it mostly runs once, and briefly, so a CPU's code is not optimized at all.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        others = args if donated is None else (*args[:donated], None, *args[donated + 1 :])
        first, kept = flattened((others, kwargs))
        second, given = flattened(None if donated is None else args[donated])
        arrays, source, options = kept + given, None, {}
        held = _parts if being_compiled() else _whole
        if held is _whole and not is_traced(arrays):
            (kept, given), source = brought_here((kept, given)), store
            quick = not hot and platform() == "cpu"
            options = {"donate_argnums": 1, "compiler_options": _quick(once) if quick else None}
        types = tuple(map(type, first.leaves))  # since 1, 1.0 and True are equal
        shapes = tuple([x.shape for x in arrays])
        key: Any = function, first, second, types, shapes, source, repr(options)
        program = held.get(
            key,
            lambda: _program(function, (first, second), donated, source, **options),
        )
        template, results = program(kept, given)
        return template.filled(results)

    return call


def remembered(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """A function whose results the store keeps. They must hold no JAX array."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        if store is None or is_traced(args, kwargs) or being_compiled():
            return function(*args, **kwargs)
        return store.value(function, (args, kwargs), lambda: function(*args, **kwargs))

    return call


def _only_mapped(leaf: object) -> bool:
    """Whether a leaf is concrete, or traced by nothing but `vmap`."""
    while hasattr(leaf, "batch_dim"):
        leaf = leaf.val  # type: ignore[attr-defined]
    return not is_traced(leaf)


def require_float64(name: str, *trees: object) -> None:
    """Refuse arguments whose trace has fixed the precision at float32."""
    mapped = all(map(_only_mapped, jax.tree.leaves(trees)))
    if not has_float64() and (being_compiled() or not mapped):
        raise RuntimeError(
            f"{name} needs float64, which it cannot turn on under jit or grad. "
            'Call jax.config.update("jax_enable_x64", True) at the start of the program.'
        )
