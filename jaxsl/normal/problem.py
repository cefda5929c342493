"""What the caller gave, checked and laid out as a flat batch.

One problem as walls about a standard normal, each at its distance in standard deviations.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxsl.backend.compiling import concrete, is_traced
from jaxsl.backend.hardware import platform
from jaxsl.numerics.tails import far
from jaxsl.patterns.linear_map import product
from jaxsl.status import first_of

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


def _precision(problem: Problem) -> Any:
    """Return float32 if no finer array was given or x64 is off, and else float64."""
    floats = [x for x in problem if x is not None and jnp.issubdtype(x.dtype, jnp.floating)]
    finest = max((x.dtype.itemsize for x in floats if x.ndim), default=8)
    return np.dtype(np.float32) if finest < 8 else jnp.result_type(float)


def _difference(first: Any, second: Any) -> Any:
    """Return first − second in float32. An array in NumPy keeps its digits until after that."""
    if not is_traced(first, second):
        return np.asarray(first, float) - np.asarray(second, float)

    def split(x: Any) -> tuple[Any, Any]:
        if is_traced(x):
            return x.astype(np.float32), np.float32(0)
        rounded = np.asarray(x, np.float32)
        return rounded, np.nan_to_num(x - rounded, posinf=0, neginf=0).astype(np.float32)

    (first, first_rest), (second, second_rest) = split(first), split(second)
    first, second, rest = jnp.broadcast_arrays(first, second, first_rest - second_rest)
    return jax.lax.optimization_barrier(first - second) + rest


def centred(problem: Problem) -> Problem:
    """Return the same problem about the mean 0, if it is to be solved in float32.

    Limits that lie close to a large mean would otherwise lose their distance from it.
    """
    lower, upper, mean, cov, a = problem
    if _precision(problem) != np.float32 or (a is not None and is_traced(a, mean)):
        return problem
    with np.errstate(invalid="ignore", over="ignore"):
        if is_traced(mean) or np.isfinite(mean).all():
            centre = mean
            if a is not None:
                means = np.atleast_1d(np.asarray(mean, float))[..., None, :]
                centre = np.sum(np.asarray(a, float) * means, axis=-1)
            lower, upper = (_difference(limit, centre) for limit in (lower, upper))
            mean = mean - mean if is_traced(mean) else np.zeros(mean.shape, np.float32)
        if not is_traced(lower, upper):
            rounded = [np.asarray(x, np.float32) for x in (lower, upper)]
            if np.any((np.asarray(lower) < np.asarray(upper)) & (rounded[0] == rounded[1])):
                raise ValueError(
                    "Two limits are so close that float32 cannot tell them apart. Give float64 "
                    'arrays, after jax.config.update("jax_enable_x64", True).'
                )
        lower, upper, mean, cov = (x.astype(np.float32) for x in (lower, upper, mean, cov))
    return Problem(lower, upper, mean, cov, a)


def flat(problem: Problem, batch: tuple[int, ...]) -> Problem:
    """Return the problem with one leading axis, in the precision that it is solved in."""
    arrays, dtype = [jnp.asarray(x) for x in problem if x is not None], _precision(problem)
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


# Of the largest eigenvalue, in units of the rounding: what counts as 0.
_ZERO = 4
# What a covariance may be off by, as a share of its scale, in float32 and in float64.
_ASYMMETRY, _NEGATIVE = {4: 1e-3, 8: 1e-7}, {4: 1e-5, 8: 1e-10}


def rounding(like: Array) -> float:
    """The gap between 1 and the next number of this precision."""
    return float(jnp.finfo(like.dtype).eps)


class Walls(NamedTuple):
    """lower ≤ a·x ≤ upper, where x has the mean 0 and this covariance, and a·x the variances 1.

    A row of no variance is 0, and has no limits. Nor has any row if the region is empty.

    Attributes:
        offsets: the size of the mean that was taken off the limits, which sets their rounding.
    """

    lower: Float[Array, "*batch m"]
    upper: Float[Array, "*batch m"]
    cov: Float[Array, "*batch n n"]
    a: Float[Array, "*batch m n"]
    offsets: Float[Array, "*batch m"]
    fault: Array


class Root(NamedTuple):
    """cov = root·rootᵀ.

    Attributes:
        largest: the largest eigenvalue of the correlations.
        dropped: the deviation that may be lost where an eigenvalue was taken for 0.
    """

    root: Float[Array, "n n"]
    largest: Array
    dropped: Array
    indefinite: Array


def deviations(cov: Float[Array, "n n"]) -> Array:
    """Of each coordinate, with no derivative."""
    return jnp.sqrt(jnp.abs(jnp.diag(stop_gradient(cov))))


def _fault(problem: Problem, empty: Array) -> Array:
    lower, upper, mean, cov, a = problem
    scales = jnp.outer(deviations(cov), deviations(cov))
    return first_of(
        (jnp.isnan(lower).any() | jnp.isnan(upper).any(), Fault.LIMITS),
        (~jnp.isfinite(mean).all(), Fault.MEAN),
        (~jnp.isfinite(cov).all(), Fault.COV),
        (~jnp.isfinite(a).all(), Fault.A),
        ((jnp.abs(cov - cov.T) > _ASYMMETRY[cov.dtype.itemsize] * scales).any(), Fault.ASYMMETRIC),
        (((scales == 0) & (cov != 0)).any(), Fault.INDEFINITE),
        (empty, Fault.EMPTY),
        otherwise=Fault.NONE,
    )


def walls_of(problem: Problem) -> Walls:
    """It has derivatives, which are 0 at an infinite limit."""
    lower, upper, mean, cov, a = problem
    cov, centre, reach = (cov + cov.T) / 2, product(a, mean), far(mean)
    variance = jnp.sum(product(a, cov) * a, axis=1)
    fixed = variance <= _ZERO * rounding(a) * product(a**2, deviations(cov) ** 2)
    empty = jnp.where(fixed, (centre < lower) | (centre > upper), lower >= upper).any()
    scale = jnp.sqrt(jnp.where(fixed, 1, variance))

    def distance(limit: Array, side: int) -> Array:
        absent = fixed | empty | (side * limit > reach**2)
        found = (jnp.where(absent, 0, limit) - centre) / scale
        return jnp.where(absent, side * reach, jnp.clip(found, -reach, reach))

    a = jnp.where(fixed[:, None], 0, a / scale[:, None])
    offsets = stop_gradient(product(jnp.abs(a), jnp.abs(mean)))
    return Walls(distance(lower, -1), distance(upper, 1), cov, a, offsets, _fault(problem, empty))


def root_of(cov: Float[Array, "n n"]) -> Root:
    """From the eigenvalues of the correlations, so that no unit of a coordinate hides another."""
    scales = deviations(cov)
    units = jnp.where(scales > 0, scales, 1)
    values, axes = jnp.linalg.eigh(
        cov / jnp.outer(units, units) + jnp.diag(jnp.where(scales > 0, 0, 1)).astype(cov.dtype)
    )
    zero = _ZERO * rounding(cov) * values[-1]
    kept = values > zero
    return Root(
        scales[:, None] * axes * jnp.sqrt(jnp.where(kept, values, 0))[None],
        values[-1],
        jnp.where(kept[0], 0, jnp.sqrt(jnp.maximum(zero, -values[0]))),
        values[0] < -_NEGATIVE[cov.dtype.itemsize] * values[-1],
    )
