"""Figures of the theory of stochastic localization."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from jaxsl import theory
from jaxsl.models.model import Model
from jaxsl.plots.style import axes, line
from jaxsl.theory.boundary import Boundary
from jaxsl.theory.landscape import phases

_PHASES = {
    "one maximum": "#CFE8F7",
    "two, and AMP's is the higher": "#F0E442",
    "two, and AMP's is the lower": "#D55E00",
}
_NAMES = {"sl": "SL", "dat": "dAT", "kauzmann": "Kauzmann"}


def free_entropy(
    model: Model, alpha: float, times: Sequence[float], ax: Axes | None = None
) -> Axes:
    """φ_t(q) at each time, with its maxima marked."""
    found = theory.sl_landscape(model, alpha, np.asarray(times, float))
    if not found.converged.all():
        raise ValueError(
            f"There is no φ_t at α = {alpha}: {found.reason[np.argmin(found.converged)]}."
        )
    ax = axes(ax, "overlap $q$", r"$\varphi_t(q) - \varphi_t(r)$")
    start, last = theory.solve(model, alpha).overlap, np.nanmax(found.overlaps)
    stop = 1.0 if model.prior.discrete else last + 0.45 * (1 - last)
    q = start + (stop - start) * np.sin(np.linspace(0, np.pi / 2, 80))
    for k, time in enumerate(times):
        style = line(k)
        ax.plot(q, theory.sl_free_entropy(model, alpha, time, q), label=f"$t = {time:g}$", **style)
        ax.plot(found.overlaps[k], found.free_entropies[k], "o", color=style["color"], ms=4)
    ax.legend(title=rf"$\alpha = {alpha:g}$")
    return ax


def time_diagram(
    model: Model, alphas: Sequence[float], times: Sequence[float], ax: Axes | None = None
) -> Axes:
    """The (α, t) plane, coloured by the maxima of φ_t. It is blank where there is no φ_t."""
    ax = axes(ax, r"load $\alpha$", "time $t$")
    regions = np.array([phases(model, alpha, np.asarray(times, float)) for alpha in alphas])
    colours = ListedColormap(list(_PHASES.values()))
    ax.pcolormesh(alphas, times, regions.T, cmap=colours, vmin=-0.5, vmax=2.5, rasterized=True)
    ax.legend(handles=[Patch(color=colour, label=name) for name, colour in _PHASES.items()])
    return ax


def phase_diagram(
    boundaries: Mapping[str, Boundary], parameter: str = r"margin $\kappa$", ax: Axes | None = None
) -> Axes:
    """Lines from `theory.phase_boundary`, by name. A dot marks where each begins and ends."""
    ax = axes(ax, parameter, r"load $\alpha$")
    for k, (name, found) in enumerate(boundaries.items()):
        if found.alpha.size:
            style = line(k)
            style.update(marker="o", markersize=3, markevery=[0, -1])
            ax.plot(found.parameter, found.alpha, label=_NAMES.get(name, name), **style)
    loads = np.concatenate([found.alpha for found in boundaries.values()])
    if loads.size and 0 < 20 * loads.min() < loads.max():
        ax.set_yscale("log")
    if loads.size:
        ax.legend()
    return ax
