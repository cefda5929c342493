"""Scans of a function on the whole line, for the places at which it jumps, peaks or bends.

`jumps` and `peaks` run in NumPy on the host, and `sharpest_bends` runs under `jit`.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

Function = Callable[[np.ndarray], np.ndarray]

# A scan looks at these distances from each of its centres. They lie 1.2% apart.
_DISTANCES = np.logspace(-12, 12, 4801)
# This many cells of a scan are looked at more closely. Each zoom cuts a cell into `_PARTS` parts.
_SUSPECTS, _PARTS = 64, 16
# A cell is no longer narrowed once its width is this fraction of its distance from 0.
_NARROWEST = 1e-11
# A jump or a peak counts if it is at least this high. The function is the log of a weight.
_LEAST_HEIGHT = 1e-3
# `sharpest_bends` makes `_SCANS` scans, with `_POINTS` points for each bend. Each scan but the
# first narrows a bracket 8-fold.
_POINTS, _SCANS = 33, 6


def points_around(centres: Iterable[float], lower: float, upper: float) -> np.ndarray:
    """Return increasing points between the bounds, which are dense near each centre."""
    offsets = np.concatenate([-_DISTANCES, [0.0], _DISTANCES])
    points = np.concatenate([centre + offsets for centre in centres])
    return np.unique(np.clip(points, lower, upper))


def _zoomed(
    function: Function, cells: np.ndarray, choose: Callable[[np.ndarray], np.ndarray], span: int
) -> tuple[np.ndarray, np.ndarray]:
    """Narrow each cell down, and return the points and the values that are left of it.

    `cells` has a row for each cell, with its two ends. `choose` takes the values in the cells, and
    gives the first of the `span` parts that each is narrowed to.
    """
    rows = np.arange(len(cells))[:, None]
    for _ in range(12):
        points = np.linspace(cells[:, 0], cells[:, 1], _PARTS + 1, axis=1)
        values = function(points.ravel()).reshape(points.shape)
        first = np.clip(choose(values), 0, _PARTS - span)[:, None]
        narrowed = points[rows, first + np.array([0, span])]
        wide = np.diff(narrowed) > _NARROWEST * np.abs(narrowed).max(axis=1, keepdims=True)
        cells = np.where(wide, narrowed, cells)
    return points, values


def _odd_steps(values: np.ndarray) -> np.ndarray:
    """Return by how much each step along a row differs from the row's usual step."""
    steps = np.diff(values, axis=1)
    return np.nan_to_num(np.abs(steps - np.median(steps, axis=1, keepdims=True)), posinf=0)


def jumps(function: Function, grid: np.ndarray, floor: float) -> np.ndarray:
    """Return the places where a function jumps, the highest jump first.

    A jump is a step that keeps its height however closely it is looked at. Those that lie wholly
    below `floor` are left out, since rounding makes such steps where a weight underflows.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        values, widths = function(grid), np.diff(grid)
        slopes = np.nan_to_num(np.diff(values) / widths, posinf=0, neginf=0)
        odd = np.abs(slopes - scipy.ndimage.median_filter(slopes, 5, mode="nearest")) * widths
        odd = np.where(np.maximum(values[1:], values[:-1]) > floor, odd, 0)
        suspects = np.argsort(-odd)[:_SUSPECTS]
        cells = np.column_stack([grid[suspects], grid[suspects + 1]])
        points, values = _zoomed(function, cells, lambda x: _odd_steps(x).argmax(axis=1), 1)
        steps = np.sort(_odd_steps(values), axis=1)
        heights = steps[:, -1]
        real = heights > _LEAST_HEIGHT + 1e-6 * np.abs(values).max(axis=1)
        real &= heights > 100 * steps[:, _PARTS // 2]  # or it is a wave, too fine to follow there
        real &= values.max(axis=1) > floor
    return points[real, _PARTS // 2][np.argsort(-heights[real])]


def peaks(function: Function, grid: np.ndarray) -> np.ndarray:
    """Return the places of a function's local maxima, the highest first. An end may be one."""
    lowest = -np.finfo(float).max / 4

    def finite(points: np.ndarray) -> np.ndarray:
        return np.nan_to_num(function(points), nan=lowest, neginf=lowest, posinf=lowest)

    values = np.pad(finite(grid), 1, constant_values=2 * lowest)
    found = scipy.signal.find_peaks(values, prominence=_LEAST_HEIGHT)[0] - 1
    found = found[np.argsort(-values[found + 1])][:_SUSPECTS]
    cells = grid[np.clip(found[:, None] + [-1, 1], 0, len(grid) - 1)]
    points, values = _zoomed(finite, cells, lambda x: x.argmax(axis=1) - 1, 2)
    return points[:, _PARTS // 2][np.argsort(-values[:, _PARTS // 2])]


def _slope_changes(x: Array, y: Array) -> Array:
    """Return the size of the change of slope at each inner point."""
    return jnp.nan_to_num(jnp.abs(jnp.diff(jnp.diff(y) / jnp.diff(x))), posinf=0)


def sharpest_bends(
    f: Callable[[Array], Array], unit: Array, lower: Array, upper: Array, count: int
) -> tuple[Float[Array, " count"], Float[Array, " count"]]:
    """Return the `count` places where a rising f bends most, in order, and its slopes there.

    One such f is the mean of a weight as its field grows. The first scan is even within `unit` of
    0, and geometric beyond. If f has fewer bends, the other places are wherever rounding puts them.
    Both results are constants under differentiation. f is traced only once, since it may be long to
    compile.
    """
    rows, fractions = jnp.arange(count), jnp.linspace(0, 1, _POINTS, dtype=unit.dtype)

    def separate(x: Array, y: Array) -> Array:
        changes, found = _slope_changes(x, y), []
        for _ in range(count):
            found.append(jnp.argmax(changes))
            changes = jnp.where(jnp.abs(jnp.arange(changes.size) - found[-1]) > 2, changes, -1)
        return jnp.stack(found) + 1

    def scan(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x = state[0]
        flat, y = x.ravel(), f(x.ravel())
        own = jnp.argmax(_slope_changes(x, y.reshape(x.shape)), axis=1) + 1
        best = jnp.where(index == 0, separate(flat, y), rows * _POINTS + own)
        slopes = (y[best + 1] - y[best - 1]) / (flat[best + 1] - flat[best - 1])
        reach = flat[best + 1] - flat[best - 1]
        # Finer than a fraction of the bend's own width, the changes would be lost in rounding.
        reach = jnp.maximum(reach, jnp.minimum(jax.lax.rsqrt(jnp.abs(slopes)), 8 * reach))
        return flat[best, None] + reach[:, None] * (2 * fractions[None] - 1), slopes

    ends = jnp.arcsinh(lower / unit), jnp.arcsinh(upper / unit)
    first = unit * jnp.sinh(jnp.linspace(*ends, count * _POINTS)).reshape(count, _POINTS)
    x, slopes = jax.lax.fori_loop(0, _SCANS, scan, (first, first[:, 0]))
    order = jnp.argsort(x[:, _POINTS // 2])
    return jax.lax.stop_gradient((x[order, _POINTS // 2], slopes[order]))
