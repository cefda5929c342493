"""The minimum over some coordinates of a function that is stationary in the others.

Newton's steps are kept in a trust region, and taken downhill along negative curvature too. So they
end in a minimum, where a root finder would as soon end in a saddle. The loop runs on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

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
