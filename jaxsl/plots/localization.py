"""Figures of the theory of stochastic localization."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from scipy.interpolate import CubicHermiteSpline

from jaxsl import theory
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.plots.style import axes, line, logarithmic
from jaxsl.theory.thresholds.boundary import Boundary
from jaxsl.theory.tilted.landscape import phases

_PHASES = {
    "one maximum": "#CFE8F7",
    "two, and AMP's is the higher": "#F0E442",
    "two, and AMP's is the lower": "#D55E00",
}
_NAMES = {"sl": "SL", "dat": "dAT", "kauzmann": "Kauzmann", "gardner": "Gardner"}


def free_entropy(
    model: Model,
    alpha: float,
    times: Sequence[float],
    ax: Axes | None = None,
    *,
    teacher: Teacher | None = None,
    covariance: Any = None,
) -> Axes:
    """φ_t(q) at each time, with its maxima marked."""
    found = theory.sl_landscape(
        model, alpha, np.asarray(times, float), teacher, covariance=covariance
    )
    if not found.converged.all():
        raise ValueError(
            f"There is no φ_t at α = {alpha}: {found.reason[np.argmin(found.converged)]}."
        )
    ax = axes(ax, "overlap $q$", r"$\varphi_t(q) - \varphi_t(r)$")
    point, last = (
        theory.solve(model, alpha, teacher, covariance=covariance),
        np.nanmax(found.overlaps),
    )
    start, square = float(point.overlap), float(point.self_overlap)
    stop = square if model.prior.discrete else last + 0.45 * (square - last)
    q = start + (stop - start) * np.sin(np.linspace(0, np.pi / 2, 80))
    for k, time in enumerate(times):
        style = line(k)
        values = theory.sl_free_entropy(model, alpha, time, q, teacher, covariance=covariance)
        ax.plot(q, values, label=f"$t = {time:g}$", **style)
        ax.plot(found.overlaps[k], found.free_entropies[k], "o", color=style["color"], ms=4)
    ax.legend(title=rf"$\alpha = {alpha:g}$")
    return ax


def time_diagram(
    model: Model,
    alphas: Sequence[float],
    times: Sequence[float],
    ax: Axes | None = None,
    *,
    teacher: Teacher | None = None,
    covariance: Any = None,
) -> Axes:
    """The (α, t) plane, coloured by the maxima of φ_t. It is blank where there is no φ_t."""
    ax = axes(ax, r"load $\alpha$", "time $t$")
    regions = np.array(
        [phases(model, alpha, np.asarray(times, float), teacher, covariance) for alpha in alphas]
    )
    colours = ListedColormap(list(_PHASES.values()))
    ax.pcolormesh(alphas, times, regions.T, cmap=colours, vmin=-0.5, vmax=2.5, rasterized=True)
    ax.legend(handles=[Patch(color=colour, label=name) for name, colour in _PHASES.items()])
    return ax


def phase_diagram(
    boundaries: Mapping[str, Boundary],
    parameter: str = r"margin $\kappa$",
    ax: Axes | None = None,
    *,
    relative: bool = False,
) -> Axes:
    """Lines from `theory.phase_boundary`, by name. A dot marks where each begins and ends.

    With `relative`, each is divided by the first, which tells apart lines that are close. If there
    are both an "sl" and a "spinodal" line, the window between them, in which SL fails, is shaded.
    """
    drawn = {
        _NAMES.get(name, name): found for name, found in boundaries.items() if found.alpha.size
    }
    ax = axes(ax, parameter, r"load $\alpha$")
    if not drawn:
        return ax
    first, base = next(iter(drawn.items()))
    for k, (name, found) in enumerate(drawn.items()):
        loads = found.alpha / _load_at(base, found.parameter) if relative else found.alpha
        ax.plot(found.parameter, loads, label=name, marker="o", ms=3, markevery=[0, -1], **line(k))
    if {"SL", "spinodal"} <= drawn.keys() and not relative:
        _shade_window(ax, drawn["SL"], drawn["spinodal"])
    loads = np.concatenate([found.alpha for found in drawn.values()])
    if relative:
        ax.set_ylabel(rf"load $\alpha$, over that of the {first} line")
    elif 0 < 20 * loads.min() < loads.max():
        logarithmic(ax, "y")
    ax.legend()
    return ax


def _shade_window(ax: Axes, first: Boundary, last: Boundary) -> None:
    places = np.union1d(first.parameter, last.parameter)
    if min(first.alpha.size, last.alpha.size) > 1:
        lower, upper = _load_at(first, places), _load_at(last, places)
        ax.fill_between(places, lower, upper, lower < upper, color="0.85", lw=0, label="SL fails")


def _load_at(boundary: Boundary, parameter: np.ndarray) -> np.ndarray:
    """A line that does not turn back, interpolated with its slopes. NaN beyond its ends."""
    points, order = np.unique(boundary.parameter, return_index=True)
    values, slopes = boundary.alpha[order], boundary.slope[order]
    return CubicHermiteSpline(points, values, slopes, extrapolate=False)(parameter)
