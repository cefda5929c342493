"""How models store their numbers, check them, and change precision."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsl.backend.compiling import Template, compiled, flattened, is_traced
from jaxsl.backend.hardware import float64_on_host

Tree = TypeVar("Tree")
Value = TypeVar("Value")
# A NumPy float64 0-d array when concrete, and a JAX array under a transformation.
Parameter = Any


def parameter(
    name: str,
    value: Any,
    expected: str = "a finite number",
    accept: Callable[[float], bool] = math.isfinite,
) -> Parameter:
    """Check a scalar parameter, and store it as a float64 leaf.

    Equinox would treat a Python float as static, and `jnp.asarray` would round it to float32.
    """
    if np.ndim(value) != 0:
        raise ValueError(
            f"{name} must be one number, not an array of shape {np.shape(value)}. "
            "For several values, build the model inside jax.vmap."
        )
    if is_traced(value):
        return value.astype(jnp.result_type(value, float))
    if np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be {expected}, not {value!r}.")
    if not accept(float(value)):
        raise ValueError(f"{name} must be {expected}, not {float(value)}.")
    return np.array(value, dtype=np.float64)


def positive(name: str, value: Any) -> Parameter:
    """A parameter in (0, ∞)."""
    return parameter(name, value, "positive and finite", lambda x: 0 < x < math.inf)


def non_negative(name: str, value: Any) -> Parameter:
    """A parameter in [0, ∞)."""
    return parameter(name, value, "zero or positive, and finite", lambda x: 0 <= x < math.inf)


def tail_share(level: Any) -> float:
    """What a central interval that holds this level leaves on each side."""
    return (1 - float(parameter("level", level, "between 0 and 1", lambda x: 0 < x < 1))) / 2


def finite_or_none(end: Parameter) -> Parameter | None:
    """The end of a support, or None if it is open."""
    return None if end is None or (isinstance(end, float) and math.isinf(end)) else end


def numbers(name: str, values: Any, expected: str, accept: Callable[[Any], Any]) -> Parameter:
    """Check a list of numbers, and store it as one float64 leaf."""
    if is_traced(values):
        return jnp.asarray(values, jnp.result_type(float))
    given = np.asarray(values)
    if given.ndim != 1 or given.size == 0 or given.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a list of numbers, not {values!r}.")
    if not np.all(accept(given)):
        raise ValueError(f"{name} must be {expected}, not {given.tolist()}.")
    return given.astype(np.float64)


def count(name: str, value: Any, least: int = 1) -> int:
    """Check a whole number, such as a size."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """The same tree with every floating-point array as a JAX array of `dtype`."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if eqx.is_inexact_array(x) else x, tree)


def computed_once(function: Callable[[Tree], Value]) -> Callable[[Tree], Value]:
    """A function of parts of a model that runs in float64, outside any trace, and is remembered.

    A traced argument is passed on as it is.
    """

    @functools.lru_cache(256)
    def of(
        template: Template, arrays: tuple[tuple[bytes, np.dtype, tuple[int, ...]], ...]
    ) -> Value:
        leaves = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in arrays]
        with float64_on_host(), jax.core.eval_context():
            return function(template.filled(leaves))

    @functools.wraps(function)
    def call(part: Tree) -> Value:
        template, arrays = flattened(part)
        if is_traced(arrays):
            return function(part)
        return of(template, tuple((x.tobytes(), x.dtype, x.shape) for x in map(np.asarray, arrays)))

    return call


@compiled
def _log_weight(part: Any, x: np.ndarray) -> jax.Array:
    return cast(part, jnp.float64).log_weight(x)


def log_weights(part: eqx.Module, x: np.ndarray) -> np.ndarray:
    """Those of a prior or a factor, in float64."""
    with float64_on_host():
        return np.asarray(_log_weight(part, np.asarray(x, float)))


def describe(module: eqx.Module) -> str:
    """A module as the call that would build it, such as `Margin(kappa=-2.1)`."""
    shown = []
    for name, value in vars(module).items():
        if eqx.is_array(value) and value.ndim == 0 and not is_traced(value):
            shown.append(f"{name}={float(value):.12g}")
        elif eqx.is_array(value) and value.ndim == 1 and not is_traced(value):
            shown.append(f"{name}=[{', '.join(f'{x:.12g}' for x in np.asarray(value))}]")
        elif value is None or name.startswith("_"):
            continue
        elif isinstance(value, bool | int | float | str) or name == "channel":
            shown.append(f"{name}={value!r}")
        elif not isinstance(value, tuple):
            shown.append(f"{name}={getattr(value, '__name__', type(value).__name__)}")
    return f"{type(module).__name__}({', '.join(shown)})"
