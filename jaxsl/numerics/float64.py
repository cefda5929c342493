"""Float64 for what needs it, without touching the caller's settings."""

import contextlib
from collections.abc import Iterator

import jax

from jaxsl.numerics.compiling import being_compiled, is_traced
from jaxsl.numerics.hardware import platform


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


def on_cpu() -> contextlib.AbstractContextManager[object]:
    """Make the CPU the default device, unless JAX_PLATFORMS leaves it out."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        return contextlib.nullcontext()


@contextlib.contextmanager
def float64(wanted: bool = True) -> Iterator[None]:
    """Turn x64 on, if that is `wanted`. A TPU has no such linear algebra, so the CPU stands in."""
    moved = on_cpu() if wanted and platform() == "tpu" else contextlib.nullcontext()
    with jax.enable_x64(wanted or has_float64()), moved:
        yield
