"""How a model stores its numbers, checks them, and changes their precision."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jaxsl.backend.compiling import Template, concrete, flattened, is_traced
from jaxsl.backend.hardware import float64_on_host

Tree = TypeVar("Tree")
Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")
# A parameter is a NumPy array in float64, or a JAX array under `jit`, `vmap` or `grad`. The end of
# a support may also be a Python float.
Parameter = Any
# Some functions serve the host and the device alike, and return the kind of array that they get.
Values = Array | np.ndarray


def input_check(check: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Make a check of input run wherever the numbers are known, which includes under `grad`.

    Under `jit` and `vmap` they are not, and the check is skipped.
    """

    @functools.wraps(check)
    def where_known(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if not is_traced(args := concrete(args)):
            check(*args, **kwargs)

    return where_known


def stored(value: Any) -> Parameter:
    """Return numbers as a model holds them: a NumPy copy in float64, or traced floats.

    Equinox would treat a Python float as static, and `jnp.asarray` would round it to float32.
    """
    if is_traced(value):
        return jnp.asarray(value).astype(jnp.result_type(*jax.tree.leaves(value), float))
    return np.array(value, np.float64)


def known_value(value: Parameter) -> float | None:
    """Return a stored scalar as a Python float, or None if it is traced."""
    return float(value) if isinstance(value, np.ndarray) else None


def array_module(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any of these is a JAX array, and else NumPy, which compiles nothing."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


@input_check
def _check_scalar(
    value: object, *, name: str, expected: str, accept: Callable[[float], bool]
) -> None:
    given = np.asarray(value)
    if given.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be {expected}, not {value!r}.")
    if not accept(float(given)):
        raise ValueError(f"{name} must be {expected}, not {float(given)}.")


def parameter(
    name: str,
    value: ArrayLike,
    expected: str = "a finite number",
    accept: Callable[[float], bool] = math.isfinite,
) -> Parameter:
    """Check a scalar parameter with `accept`, and store it. `expected` words the refusal."""
    if np.ndim(value) != 0:
        raise ValueError(
            f"{name} must be one number, not an array of shape {np.shape(value)}. "
            "For several values, build the model inside jax.vmap."
        )
    _check_scalar(value, name=name, expected=expected, accept=accept)
    return stored(value)


def positive(name: str, value: ArrayLike) -> Parameter:
    """Check and store a parameter that lies in (0, ∞)."""
    return parameter(name, value, "positive and finite", lambda x: 0 < x < math.inf)


def non_negative(name: str, value: ArrayLike) -> Parameter:
    """Check and store a parameter that lies in [0, ∞)."""
    return parameter(name, value, "zero or positive, and finite", lambda x: 0 <= x < math.inf)


def tail_share(level: ArrayLike) -> float:
    """Return the probability on each side of a central interval that holds `level`."""
    return (1 - float(parameter("level", level, "between 0 and 1", lambda x: 0 < x < 1))) / 2


def finite_or_none(end: Parameter) -> Parameter | None:
    """Return the end of a support, or None if the support is unbounded on that side."""
    return None if end is None or (isinstance(end, float) and math.isinf(end)) else end


@input_check
def _check_list(
    values: object, *, name: str, expected: str, accept: Callable[[np.ndarray], ArrayLike]
) -> None:
    given = np.asarray(values)
    if given.ndim != 1 or given.size == 0 or given.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a list of numbers, not {values!r}.")
    if not np.all(accept(given)):
        raise ValueError(f"{name} must be {expected}, not {given.tolist()}.")


def numbers(
    name: str, values: object, expected: str, accept: Callable[[np.ndarray], ArrayLike]
) -> Parameter:
    """Check a list of numbers with `accept`, and store it as one array."""
    _check_list(values, name=name, expected=expected, accept=accept)
    return stored(values)


def count(name: str, value: object, least: int = 1) -> int:
    """Check and return a whole number, such as a size."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Return the tree with every floating-point array as a JAX array of this `dtype`."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if eqx.is_inexact_array(x) else x, tree)


def computed_once(function: Callable[[Tree], Value]) -> Callable[[Tree], Value]:
    """Make a function of a prior or a likelihood run once for each value of its parameters.

    It runs on the host in float64, outside any trace. If the parameters themselves are traced, the
    function is simply called.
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
