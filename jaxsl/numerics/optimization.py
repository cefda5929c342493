"""The minimum over some coordinates of a function that is stationary in the others.

Newton's steps are kept in a trust region, and taken downhill along negative curvature too. So they
end in a minimum, where a root finder would as soon end in a saddle. The loop runs on the host.

The maximum, within a box, of a function of a few coordinates whose gradient is costly.

Only the gradient is used, so it may be an approximate one. The loop runs on the host.

The maximum of an expensive smooth function that may have several almost equal peaks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# The value, the gradient, and the first rows of the Hessian, as many as are asked for.
Derivatives = Callable[[np.ndarray, int], tuple[float, np.ndarray, np.ndarray]]
# Coordinates are logarithms or log-odds. At this size they have reached the end of their range.
FARTHEST = 16.0
# Changes below this share of the value are read off the gradients, which rounding disturbs less.
_SLIGHT = 1e-7
_LONGEST_STEP, _SHORTEST_STEP = 2.0, 1e-6


class Minimum(NamedTuple):
    """Where a descent stopped."""

    point: np.ndarray
    value: float
    converged: bool


class _Reduced(NamedTuple):
    """A point, with the value and the gradient once the stationary coordinates have followed."""

    point: np.ndarray
    value: float
    slope: np.ndarray


def _solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """With rows and columns balanced, as they differ by many orders of magnitude."""
    scale = 1 / np.sqrt(np.abs(matrix).max(axis=1) + 1e-300)
    balanced = matrix * np.outer(scale, scale)
    return (scale * np.linalg.lstsq(balanced, (scale * right.T).T, rcond=1e-14)[0].T).T


def last_curvature(hessian: np.ndarray) -> float:
    """That along the last coordinate, when the others stay stationary. NaN if there is none."""
    if not np.isfinite(hessian).all():
        return np.nan
    return float(hessian[-1, -1] - hessian[-1, :-1] @ _solved(hessian[:-1, :-1], hessian[:-1, -1]))


def settle(
    f: Derivatives, x: np.ndarray, logs: np.ndarray, rows: np.ndarray | None = None
) -> _Reduced | None:
    """Make f stationary in its first coordinates, of which `logs` marks those that are logarithms.

    Those are stepped in their exponentials, since a logarithm has a false root at −∞. `rows` of
    the Hessian from a point nearby are used for as long as they serve.
    """
    inner, x, last = len(logs), x.copy(), np.inf
    for _ in range(25):
        value, slope, fresh = f(x, inner if rows is None else 0)
        if rows is None:
            rows = fresh.copy()
            rows[:, :inner] -= np.diag(logs * slope[:inner])
        if not (np.isfinite(value) and np.isfinite(slope).all() and np.isfinite(rows).all()):
            return None
        step = -_solved(rows[:inner, :inner], slope[:inner])
        size = np.abs(step * slope[:inner]).sum()
        step /= max(1.0, np.abs(step).max() / 0.7)
        x[:inner] += np.where(logs, np.log1p(step), step)
        if size < 1e-11 * (1 + abs(value)) and (np.abs(step).max() < 1e-3 or size > last / 4):
            value += slope[:inner] @ step / 2
            return _Reduced(x, value, slope[inner:] + step @ rows[:inner, inner:])
        rows, last = (rows if size < last / 10 and np.abs(step).max() < 0.2 else None), size
    return None


def _within(curvature: np.ndarray, slope: np.ndarray, radius: float) -> np.ndarray:
    """The step of that length or less, with every curvature taken as positive."""
    values, vectors = np.linalg.eigh(curvature)
    parts, shift = vectors.T @ slope, 1e-300
    while np.abs(step := -vectors @ (parts / (np.abs(values) + shift))).max() > radius:
        shift = max(1.5 * shift, 0.1 * np.abs(values).min())
    return step


def _change(old: _Reduced, new: _Reduced | None) -> float:
    if new is None:
        return np.inf
    by_slopes = (old.slope + new.slope) @ (new.point - old.point)[-len(old.slope) :] / 2
    slight = max(abs(by_slopes), abs(new.value - old.value)) < _SLIGHT * (1 + abs(old.value))
    return float(by_slopes if slight else new.value - old.value)


def descend(
    f: Derivatives,
    start: np.ndarray,
    logs: np.ndarray,
    held: int = 0,
    tolerance: float = 1e-13,
    give_up: Callable[[np.ndarray], bool] = lambda _: False,
) -> Minimum:
    """Descend from `start`, with its first coordinates as for `settle`, and the last `held`.

    It ends once the gain that is left is within `tolerance`, as a share of the value.
    """
    inner, here, radius = len(logs), settle(f, start, logs), 1.0
    if here is None:
        return Minimum(start, np.inf, False)
    left = np.inf
    for _ in range(120):
        _, slope, hessian = f(here.point, len(start) - held)
        if not np.isfinite(hessian).all():
            break
        hessian[:inner, :inner] -= np.diag(logs * slope[:inner])
        follow = -_solved(hessian[:inner, :inner], hessian[:inner, inner:])
        outer = here.point[inner:]
        free = np.flatnonzero((np.abs(outer) < FARTHEST) | (outer * here.slope > 0))
        free = free[free < len(outer) - held]
        curvature = hessian[inner + free][:, inner + free]
        curvature = curvature + hessian[inner + free, :inner] @ follow[:, free]
        curvature = (curvature + curvature.T) / 2

        def tried(old: _Reduced, radius: float) -> _Reduced | None:
            step = _within(curvature, old.slope[free], radius)  # noqa: B023
            x = old.point.copy()
            x[inner + free] += step  # noqa: B023
            x[:inner] += np.clip(follow[:, free] @ step, -1, 1)  # noqa: B023
            return settle(f, x, logs, hessian[:inner])  # noqa: B023

        whole = _within(curvature, here.slope[free], _LONGEST_STEP)
        left = abs(whole @ here.slope[free]) / (1 + abs(here.value))
        if left < tolerance or np.abs(whole).max() < _SHORTEST_STEP or give_up(here.point):
            break
        while radius > _SHORTEST_STEP:
            new = tried(here, radius)
            # A valley bends, and a second step with the same curvature leads back into it.
            if new is not None and _change(new, again := tried(new, radius / 2)) < 0:
                new = again
            if new is not None and _change(here, new) < 0:
                here, radius = new, min(_LONGEST_STEP, 1.5 * radius)
                break
            radius = min(radius, np.abs(whole).max()) / 3
        else:
            break
    return Minimum(here.point, here.value, bool(left < max(1e-9, tolerance)))


# The step of the differences that give the curvature, and the longest of Newton's.
_DIFFERENCE, _LONGEST, _MOST_STEPS = 0.02, 1.5, 40


class Top(NamedTuple):
    """Where an ascent stopped.

    Attributes:
        extra: what the function returned there beside its gradient.
        moved: which coordinates were free to move.
        curvature: minus the Hessian, among those.
        beside: the extras one `step` further along each of those.
    """

    point: np.ndarray
    converged: bool
    extra: Any
    moved: np.ndarray
    curvature: np.ndarray
    beside: list[Any]
    step: float = _DIFFERENCE


def ascend(
    gradient: Callable[[np.ndarray], tuple[np.ndarray, Any]],
    start: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    tolerance: float = 0.05,
) -> Top:
    """Climb to a function's maximum between bounds by Newton's method, given its gradient.

    Each step goes uphill whatever the curvature, and is cut short if it reverses the last. The
    climb stops when the next step is within `tolerance` standard deviations, by that curvature.
    """
    point, last, reach = start, 0 * start, _LONGEST
    for _ in range(_MOST_STEPS):
        slope, extra = gradient(point)
        moved = ~(((point <= lower) & ~(slope > 0)) | ((point >= upper) & ~(slope < 0)))
        near = [gradient(point + _DIFFERENCE * axis) for axis in np.eye(len(point))[moved]]
        rows = np.reshape([(slope - x[0])[moved] for x in near], (len(near),) * 2) / _DIFFERENCE
        if not np.isfinite(np.append(rows, slope[moved])).all():
            return Top(point, False, extra, moved & False, rows[:0, :0], [])
        top = Top(point, False, extra, moved, (rows + rows.T) / 2, [x[1] for x in near])
        values, axes = np.linalg.eigh(top.curvature)
        step = 0 * point
        step[moved] = axes @ (slope[moved] @ axes / np.maximum(np.abs(values), 1e-6))
        if step[moved] @ slope[moved] < tolerance**2:
            return top._replace(converged=True)
        reach = np.abs(last).max() / 2 if step @ last < 0 else min(2 * reach, _LONGEST)
        last = step * min(1, reach / np.abs(step).max())
        point = np.clip(point + last, lower, upper)
    return top


_PEAKS = 5
# Each round fits a parabola around each peak, this much narrower than the one before.
_ROUNDS, _NARROWING = 2, 8.0


def _vertex(
    x: Float[Array, "peaks 3"], y: Float[Array, "peaks 3"], bounds: Array
) -> tuple[Array, Array]:
    """The highest point, between the bounds, of the parabola through each row of three points."""
    slopes = jnp.diff(y) / jnp.diff(x)
    bend = jnp.minimum((slopes[:, 1] - slopes[:, 0]) / (x[:, 2] - x[:, 0]), -1e-300)
    top = jnp.clip((x[:, 0] + x[:, 1] - slopes[:, 0] / bend) / 2, bounds[:, 0], bounds[:, 1])
    return top, y[:, 0] + (top - x[:, 0]) * (slopes[:, 0] + bend * (top - x[:, 1]))


def highest_peak(
    f: Callable[[Array], Array], grid: Float[Array, " points"], first: Array, contender: float
) -> tuple[Array, Array]:
    """The greatest value of f over the range of the grid, and where it is. NaN if f gives one.

    `first` is f at the first point, where f itself is not called. Only peaks of the grid above
    `contender` are refined. f is traced once, since it is long to compile.
    """

    def evaluate(stage: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        points, count, scan, *_ = state
        values = jax.lax.fori_loop(
            0, count, lambda k, values: values.at[k].set(f(points[k])), jnp.zeros_like(points)
        )
        scan = jnp.where(stage == 0, jnp.append(first, values), scan)
        inner = scan[1:-1]
        is_peak = (inner >= scan[:-2]) & (inner >= scan[2:]) & (inner > contender)
        heights, peaks = jax.lax.top_k(jnp.where(is_peak, inner, -jnp.inf), _PEAKS)
        around = peaks[:, None] + jnp.arange(3, dtype=peaks.dtype)[None]
        x = jnp.where(stage == 0, grid[around], points[: 3 * _PEAKS].reshape(-1, 3))
        y = jnp.where(stage == 0, scan[around], values[: 3 * _PEAKS].reshape(-1, 3))
        margin = jnp.diff(grid[around]) / _NARROWING
        tops, best = _vertex(x, y, grid[around][:, ::2] + 2 * margin * jnp.array([[1.0, -1.0]]))
        width = jnp.minimum(x[:, 1] - x[:, 0], x[:, 2] - x[:, 1]) / _NARROWING
        stencils = tops[:, None] + width[:, None] * jnp.array([[-1.0, 0.0, 1.0]])
        real = heights > -jnp.inf
        count = 3 * jnp.sum(real).astype(jnp.int32)
        points = points.at[: 3 * _PEAKS].set(stencils.ravel())
        return points, count, scan, tops, jnp.where(real, best, -jnp.inf)

    blank = jnp.zeros(_PEAKS, grid.dtype)
    state = grid[1:], jnp.int32(grid.size - 1), jnp.zeros_like(grid), blank, blank
    *_, scan, tops, best = jax.lax.fori_loop(0, _ROUNDS + 1, evaluate, state)
    values, places = jnp.append(scan, best), jnp.append(grid, tops)
    return jnp.max(values), places[jnp.argmax(values)]
