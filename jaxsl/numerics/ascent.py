"""The maximum, within a box, of a function of a few coordinates whose gradient is costly.

Only the gradient is used, so it may be an approximate one. The loop runs on the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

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
