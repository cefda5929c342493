"""Figures of replica symmetry breaking."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxsl import theory
from jaxsl.models.model import Model
from jaxsl.plots.style import axes, line, logarithmic
from jaxsl.theory.broken.search import Breaking
from jaxsl.theory.thresholds.boundary import Boundary

_SHADES = {
    "replica symmetric": "#CFE8F7",
    "clustered": "#BFE3D0",
    "one step": "#F0E442",
    "full breaking": "#F2A477",
    "no solutions": "#DDDDDD",
}
_LINES = {"sl": "SL", "dat": "dAT", "gardner": "Gardner", "capacity": "capacity"}


def overlap_function(points: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Parisi's q(x) of results from `theory.solve`, by name: P(overlap ≤ q(x)) = x."""
    ax = axes(ax, "$x$", "overlap $q(x)$")
    for k, (name, point) in enumerate(points.items()):
        if not point.converged:
            raise ValueError(f"{name} has no overlaps: {point.reason}.")
        ax.stairs(
            point.overlaps, [0, *point.sizes, 1], baseline=None, label=name, lw=1.5, **line(k)
        )
    ax.legend()
    return ax


def _along(found: Boundary, grid: np.ndarray) -> np.ndarray:
    """A line on the grid, and NaN where it does not exist."""
    order = np.argsort(found.parameter)
    if order.size < 2:
        return np.full(grid.shape, np.nan)
    logs = np.log(np.maximum(found.alpha[order], 1e-300))
    return np.exp(np.interp(grid, found.parameter[order], logs, np.nan, np.nan))


def phases(
    model_of: Callable[[Any], Model],
    start: float,
    stop: float,
    parameter: str = r"margin $\kappa$",
    ax: Axes | None = None,
    *,
    rsb: Breaking = 2,
    points: int = 20,
    relative: bool = False,
) -> Axes:
    """The plane of a parameter and α for random labels, with each phase shaded and named.

    `rsb` is that of the capacity, which two steps give to about 0.2%. With `relative`, α is divided
    by the capacity, which opens up the narrow phases.
    """
    grid, at = np.linspace(min(start, stop), max(start, stop), 400), {}
    for kind in ("sl", "dynamical", "kauzmann", "dat", "gardner", "capacity"):
        steps = rsb if kind == "capacity" else 0
        found = theory.phase_boundary(model_of, kind, start, stop, points=points, rsb=steps)
        at[kind] = _along(found, grid)
    if np.isnan(top := at["capacity"]).all():
        raise ValueError(f"There is no capacity to bound the phases: {found.reason}.")
    onset = np.fmin(np.fmin(at["kauzmann"], at["dat"]), top)
    at["dat"] = np.where(at["dat"] <= onset, at["dat"], np.nan)  # above it, it means nothing
    floor, ceiling = 0.5 * np.nanmin(onset / top) * top, 1.15 * top
    if not relative:
        floor, ceiling = 0 * top + np.nanmin(onset) / 2, 0 * top + 2 * np.nanmax(top)
    edges = (
        floor,
        np.fmin(at["dynamical"], onset),
        onset,
        np.fmax(at["gardner"], onset),
        top,
        ceiling,
    )
    unit = top if relative else 1.0
    ax = axes(ax, parameter, r"load $\alpha$" + ", over the capacity" * relative)
    for (name, colour), low, high in zip(_SHADES.items(), edges, edges[1:], strict=False):
        if np.any(high > low):
            ax.fill_between(grid, low / unit, high / unit, color=colour, lw=0, label=name)
    for k, (kind, name) in enumerate(_LINES.items()):
        if not np.isnan(at[kind]).all():
            ax.plot(grid, at[kind] / unit, label=name, lw=1, **line(k))
    ax.margins(0)
    if not relative:
        logarithmic(ax, "y")
    ax.legend(ncols=2, fontsize="small")
    return ax
