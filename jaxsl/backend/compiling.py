"""The package's `jit`, and the questions that host code may ask about a trace.

`compiled` splits arguments as `eqx.filter_jit` does: arrays are traced, and everything else is
static. It is not built on `filter_jit`, which waits for the device after every call, cannot donate
one argument alone, and never frees a program.
"""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxsl.backend.cache import store
from jaxsl.backend.hardware import brought_here, has_float64, memory_maps, platform

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# A run of one size takes about a dozen programs, and 25 MB for them.
_MOST_PROGRAMS = 256
# On a CPU a program holds from ten to thousands of memory maps, and XLA crashes at Linux's usual
# limit of 65,530. So once the process has this many, programs are dropped sooner.
_MOST_MAPS = 24_000
# The maps may belong to the user's own programs, so enough programs for one run are always kept.
_FEWEST_PROGRAMS = 32
# On a CPU these options of XLA halve the time to compile. Only a long loop over large arrays runs
# any slower with them.
_QUICK: dict[str, int] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_traced(*trees: PyTree) -> bool:
    """Return whether any leaf belongs to a `jit`, `grad` or `vmap` in progress."""
    return any(issubclass(kind, Tracer) for kind in set(map(type, jax.tree.leaves(trees))))


def being_compiled() -> bool:
    """Return whether a caller's `jit` or `scan` is tracing, whatever the arguments at hand."""
    return get_opaque_trace_state() != _EAGER and is_traced(jax.lax.stop_gradient(0.0))


def runs_eagerly(*trees: PyTree) -> bool:
    """Return whether a JAX operation on these trees would give plain arrays at once."""
    return not (being_compiled() or is_traced(trees))


def concrete(tree: Value) -> Value:
    """Return the tree with plain values, which have no derivatives, where only `grad` traces it."""

    def known(leaf: object) -> object:
        value = leaf.to_concrete_value() if isinstance(leaf, Tracer) else leaf
        return leaf if value is None else value

    return jax.tree.map(known, tree)


def refuse_tracing(tree: PyTree, message: str) -> None:
    """Raise a TypeError under a transformation, for a function that loops on the host."""
    if not runs_eagerly(tree):
        raise TypeError(message)


def on_host(array: Array | np.ndarray) -> Array | np.ndarray:
    """Return an array in NumPy, unless a trace hides its numbers."""
    return array if is_traced(array) else np.asarray(array)


def can_use_float64(*trees: PyTree) -> bool:
    """Return False if a caller's `jit` or `grad` has fixed the precision at float32.

    A `vmap` alone does not fix it.
    """

    def unmapped(leaf: PyTree) -> PyTree:
        return unmapped(leaf.val) if hasattr(leaf, "batch_dim") else leaf

    return has_float64() or runs_eagerly(*map(unmapped, jax.tree.leaves(trees)))


def require_float64(name: str, *trees: PyTree) -> None:
    """Raise RuntimeError if the function called `name` cannot use float64 with these arguments."""
    if not can_use_float64(*trees):
        raise RuntimeError(
            f"{name} needs float64, which it cannot turn on under jit or grad. "
            'Call jax.config.update("jax_enable_x64", True) at the start of the program.'
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Template:
    """A hashable pytree without its arrays. In `leaves`, `...` stands in the place of each."""

    structure: PyTreeDef
    leaves: tuple[Hashable, ...]

    def filled(self, arrays: Sequence[object]) -> PyTree:
        """Return the tree with these arrays in their places."""
        rest = iter(arrays)
        return self.structure.unflatten([next(rest) if x is ... else x for x in self.leaves])


@functools.cache
def _is_array(kind: type) -> bool:
    """Return whether a type is that of an array.

    `eqx.is_array` asks each instance, and with JAX's classes that would take most of a small call.
    """
    return issubclass(kind, (jax.Array, Tracer, np.ndarray, np.generic))


def flattened(tree: PyTree) -> tuple[Template, list[Array]]:
    """Split a tree into its static template and its arrays, of JAX or of NumPy."""
    leaves, structure = jax.tree.flatten(tree)
    are_arrays = list(map(_is_array, map(type, leaves)))
    static = tuple([... if array else x for x, array in zip(leaves, are_arrays, strict=True)])
    return Template(structure, static), list(itertools.compress(leaves, are_arrays))


# A program takes the arrays of a call, and returns the template and the arrays of its result.
Program = Callable[..., tuple[Template, list[Array]]]


class Programs:
    """The programs that a process holds, of which the least recently used are dropped.

    JAX frees a program's code once nothing refers to it, so the user's programs are not touched.
    """

    def __init__(self) -> None:
        self._held: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Program]) -> Program:
        """Return the program with this key, and make it first if it is not held."""
        with self._lock:
            if (program := self._held.pop(key, None)) is None:
                self._make_room()
                program = make()
            self._held[key] = program
            return program

    def _make_room(self) -> None:
        kept = min(len(self._held), _MOST_PROGRAMS - 1)
        if kept > _FEWEST_PROGRAMS and memory_maps() > _MOST_MAPS:
            kept = max(kept - kept // 8, _FEWEST_PROGRAMS)
        while len(self._held) > kept:
            self._held.popitem(last=False)


_programs = Programs()


@functools.cache
def _quick_options() -> dict[str, int]:
    """Return those options for quick compilation that this version of XLA knows."""
    for options in (_QUICK, dict(list(_QUICK.items())[1:])):
        try:
            jax.jit(lambda: None, compiler_options=options).lower().compile()
            return options
        except jax.errors.JaxRuntimeError:
            continue
    return {}


def compiled(
    function: Callable[Arguments, Value],
    hot: bool = False,
    donated: int | None = None,
    once: bool = False,
) -> Callable[Arguments, Value]:
    """Return `function` under `jax.jit`, with every leaf of its arguments static but the arrays.

    Each kind of call gets a `jit` of its own, so that it can be dropped alone. An eager call runs
    on the platform of the default device, wherever its arguments lie, and takes its traced program
    from the cache if `use_cache` has been called. Under a caller's `jit`, `grad` or `vmap`, the
    options below do nothing.

    Args:
        hot: the function runs for longer than it compiles, so XLA optimizes it fully.
        donated: the position of an argument whose memory the result may reuse.
        once: the function mostly runs once, and briefly, so a CPU's code is not optimized at all.
    """

    def program_for(template: Template, args: tuple[PyTree, ...], eager: bool) -> Program:
        def flat(*arrays: Array) -> tuple[Template, list[Array]]:
            args, kwargs = template.filled(arrays)
            if eager and store.folder:
                return flattened(store.traced(function, args, kwargs))
            return flattened(function(*args, **kwargs))

        flat.__name__ = flat.__qualname__ = function.__name__
        reused, options = range(0), {}
        if eager and donated is not None:
            reused = range(*(len(flattened(args[:end])[1]) for end in (donated, donated + 1)))
        if eager and not hot and platform() == "cpu":
            options = _quick_options()
        if options and once:
            options = options | {"xla_backend_optimization_level": 0}
        return jax.jit(flat, donate_argnums=reused, compiler_options=options)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        template, arrays = flattened((args, kwargs))
        eager, settings = runs_eagerly(arrays), None
        if eager:
            arrays, settings = brought_here(arrays), (hot, donated, once, platform(), store.folder)
        types = tuple(map(type, template.leaves))  # 1, 1.0 and True are equal, but must not share
        key = function, template, types, tuple([x.shape for x in arrays]), settings
        program = _programs.get(key, lambda: program_for(template, args, eager))
        result, arrays = program(*arrays)
        return result.filled(arrays)

    return call


def remembered(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Return `function` with its results kept by `use_cache`. They must hold no JAX array."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        if store.folder and runs_eagerly(args, kwargs):
            return store.value(function, args, kwargs)
        return function(*args, **kwargs)

    return call
