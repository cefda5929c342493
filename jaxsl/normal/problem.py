"""What the caller gave, checked and laid out as a flat batch."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.numerics.compiling import concrete, is_traced
from jaxsl.numerics.hardware import platform

MOST_DIMENSIONS = 5000
# A chunk of a batch has about so many points, which then stay in a CPU's cache.
_POINTS_AT_ONCE = {"cpu": 2**14, "gpu": 2**20, "tpu": 2**20}


class Problem(NamedTuple):
    """lower ≤ a·z ≤ upper, for z with this mean and covariance."""

    lower: Any
    upper: Any
    mean: Any
    cov: Any
    a: Any


class Fault(IntEnum):
    NONE, EMPTY, LIMITS, MEAN, COV, A, ASYMMETRIC, INDEFINITE = range(8)


_WORDS = {
    Fault.EMPTY: "No point lies between the limits, so there is nothing to draw",
    Fault.LIMITS: "lower or upper has a NaN. For no limit, give -inf or inf",
    Fault.MEAN: "mean has a NaN or an infinite entry",
    Fault.COV: "cov has a NaN or an infinite entry",
    Fault.A: "a has a NaN or an infinite entry",
    Fault.ASYMMETRIC: "cov is not symmetric. For a Cholesky factor L, give L @ L.T",
    Fault.INDEFINITE: "cov is not positive semidefinite",
}


def refuse(faults: Array, batch: tuple[int, ...], least: Fault) -> None:
    """Raise for the first fault of at least this rank, unless a trace hides the numbers."""
    if is_traced(faults := concrete(faults)):
        return
    found = np.asarray(faults).reshape(batch)
    if len(places := np.argwhere(found >= least)):
        where = f" (at index {places[0].tolist()} of the batch)" if batch else ""
        raise ValueError(f"{_WORDS[Fault(found[tuple(places[0])])]}{where}.")


def _real(name: str, value: Any) -> Any:
    array = (
        jnp.asarray(value)
        if isinstance(value, jax.Array) or is_traced(value)
        else np.asarray(value)
    )
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, not {value!r:.60}.")
    return array


def _check_matrices(cov: Any, a: Any) -> None:
    if cov.ndim < 2 or cov.shape[-1] != cov.shape[-2] or not cov.shape[-1]:
        raise ValueError(f"cov must have the shape (..., n, n) with n ≥ 1, not {cov.shape}.")
    if (n := cov.shape[-1]) > MOST_DIMENSIONS:
        raise ValueError(f"cov has {n:,} dimensions, and the limit is {MOST_DIMENSIONS:,}.")
    if a is not None and (a.ndim < 2 or a.shape[-1] != n or not a.shape[-2]):
        raise ValueError(f"a must have the shape (..., m, {n}) with m ≥ 1, not {a.shape}.")
    if a is not None and a.shape[-2] > MOST_DIMENSIONS:
        raise ValueError(f"a has {a.shape[-2]:,} rows, and the limit is {MOST_DIMENSIONS:,}.")


def checked(lower: Any, upper: Any, mean: Any, cov: Any, a: Any) -> tuple[Problem, tuple[int, ...]]:
    """The arguments as arrays whose shapes fit, and the shape of the batch."""
    given = Problem(lower, upper, mean, cov, a)._asdict()
    arrays = {name: _real(name, x) for name, x in given.items() if name != "a" or x is not None}
    problem = Problem(**{"a": None} | arrays)
    _check_matrices(problem.cov, problem.a)
    n = problem.cov.shape[-1]
    m, rows = (n, "cov") if a is None else (problem.a.shape[-2], "a")
    for name, size, source in (("lower", m, rows), ("upper", m, rows), ("mean", n, "cov")):
        if arrays[name].shape[-1:] not in ((), (1,), (size,)):
            raise ValueError(
                f"{name} has the shape {arrays[name].shape}, but its last axis must have "
                f"{size} entries, one for each row of {source}."
            )
    leading = {name: x.shape[: -2 if name in ("cov", "a") else -1] for name, x in arrays.items()}
    try:
        return problem, np.broadcast_shapes(*leading.values())
    except ValueError:
        raise ValueError(f"The leading axes do not broadcast to one batch: {leading}.") from None


def flat(problem: Problem, batch: tuple[int, ...]) -> Problem:
    """With one leading axis. It is in float32 if nothing finer was given, or x64 is off."""
    arrays = [jnp.asarray(x) for x in problem if x is not None]
    sizes = [x.dtype.itemsize for x in arrays if x.ndim and jnp.issubdtype(x.dtype, jnp.floating)]
    dtype = jnp.float32 if max(sizes, default=8) < 8 else jnp.result_type(float)
    n = problem.cov.shape[-1]
    arrays += [jnp.eye(n)] if problem.a is None else []
    m = arrays[-1].shape[-2]
    return Problem(
        *(
            jnp.broadcast_to(x.astype(dtype), batch + own).reshape(math.prod(batch), *own)
            for x, own in zip(arrays, [(m,), (m,), (n,), (n, n), (m, n)], strict=True)
        )
    )


def in_chunks(function: Callable[[Any], Any], tree: Any, order: Array, points: int) -> Any:
    """Apply a function of batches to equal chunks, in this order. An entry has so many points."""
    if not (size := len(order)):
        return function(tree)
    chunks = -(-size // max(_POINTS_AT_ONCE[platform()] // points, 1))
    padded = jnp.pad(order, (0, -size % chunks), "edge").reshape(chunks, -1)
    found = jax.lax.map(function, jax.tree.map(lambda x: x[padded], tree))
    places = jnp.argsort(order)
    return jax.tree.map(lambda x: x.reshape(padded.size, *x.shape[2:])[places], found)
