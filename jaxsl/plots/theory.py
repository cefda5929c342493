"""Figures of the replica theory's predictions.

They show the replica-symmetric branches, replica symmetry breaking, and the tilted free entropy of
stochastic localization. The last four functions draw figures 2 to 5 of Lage-Castellanos et al.,
arXiv 1209.5941, with AMP beside them.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from scipy.interpolate import CubicHermiteSpline

from jaxsl import theory
from jaxsl.inference.fixed_point import Variances, amp
from jaxsl.models.factors import Margin
from jaxsl.models.instance import Covariance, Instance, Teacher
from jaxsl.models.model import Model
from jaxsl.models.priors import Diluted, Sparse
from jaxsl.plots.style import COLOURS, axes, line, logarithmic
from jaxsl.theory.broken.search import Breaking
from jaxsl.theory.dilution import DilutionBoundary
from jaxsl.theory.landscape import phases as sl_phases
from jaxsl.theory.solution import STABILITIES, along_loads
from jaxsl.theory.symmetric.saddle import SaddlePoint
from jaxsl.theory.thresholds.boundary import Boundary

# Dominant, metastable and unstable branches are drawn in these styles.
_DASHES: tuple[Literal["-", "--", ":"], ...] = "-", "--", ":"
# `phases` shades its regions in these colours, from the lowest load to the highest.
_SHADES = {
    "replica symmetric": "#CFE8F7",
    "clustered": "#BFE3D0",
    "one step": "#F0E442",
    "full breaking": "#F2A477",
    "no solutions": "#DDDDDD",
}
# `phases` draws the lines of these kinds of threshold.
_LINES = "sl", "dat", "gardner", "capacity"
# `time_diagram` colours the plane by the maxima of φ_t.
_PHASES = {
    "one maximum": "#CFE8F7",
    "two, and AMP's is the higher": "#F0E442",
    "two, and AMP's is the lower": "#D55E00",
}
# A legend names a kind of threshold by its key, unless it is one of these.
_NAMES = {"sl": "SL", "dat": "dAT", "kauzmann": "Kauzmann", "gardner": "Gardner"}
_LABELS = {
    "overlap": "overlap $q$",
    "replicon": r"replicon $1 - \gamma_1\gamma_2$",
    "nonzero_fraction": "share of non-zero weights",
}


def branches(
    model: Model,
    alphas: Sequence[float] | np.ndarray,
    teacher: Teacher | None = None,
    ax: Axes | None = None,
    *,
    covariance: Covariance = None,
) -> tuple[Axes, Axes]:
    """Draw φ above the overlap against α, with each branch as dominant, metastable or unstable.

    The two panels take the place of `ax`, and both are returned. A few hundred loads draw the
    folds well.
    """
    loads = np.sort(np.ravel(np.asarray(alphas, float)))
    found = along_loads(model, loads, teacher, covariance)
    if not found.stability.size:
        raise ValueError("The model has no saddle point at these loads. Try smaller ones.")
    ax = ax or plt.subplots(figsize=(5.5, 6), layout="constrained")[1]
    place = ax.get_subplotspec()
    if place is None:
        raise ValueError("ax must be a subplot, so that it can be split into two panels.")
    cells = place.subgridspec(2, 1)
    ax.set_subplotspec(cells[0])
    panels = ax, ax.figure.add_subplot(cells[1], sharex=ax)
    for panel, values in zip(panels, (found.free_entropy, found.overlap), strict=True):
        for k, name in enumerate(STABILITIES):
            own = found.stability == k
            # Each stretch reaches one load further, so that it joins the next one of its branch.
            shown = np.where(own | np.pad(own[:, :-1], ((0, 0), (1, 0))), values, np.nan)
            lines = panel.plot(loads, shown.T, color=COLOURS[k], linestyle=_DASHES[k])
            lines[0].set_label(name if own.any() else None)
    panels[0].set(ylabel=r"free entropy $\varphi$")
    panels[0].tick_params(labelbottom=False)
    panels[0].legend()
    panels[1].set(xlabel=r"load $\alpha$", ylabel="overlap $q$")
    return panels


def state_evolution(
    model: Model, instances: Sequence[Instance], iterations: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw q and m after each iteration: `theory.state_evolution` as lines, and AMP as dots.

    AMP runs without damping on each of the instances, which come from `random_instance` with one
    load, teacher and covariance. Where the theory stops short, the title says why.
    """
    first, steps = instances[0], np.arange(1, iterations + 1)
    if np.ndim(covariance := first.covariance) == 2:
        raise ValueError("AMP follows state evolution only if the covariance is diagonal.")
    found = theory.state_evolution(
        model, first.alpha, first.teacher, iterations, covariance=covariance
    )
    variances: Variances = "scalar" if covariance is None else "site"
    run = functools.partial(amp, damping=0, max_iterations=iterations, variances=variances)
    histories = [run(model, instance, history=True).history for instance in instances]
    ax = axes(ax, "iteration", "overlap")
    for k, (name, symbol) in enumerate({"overlap": "$q$", "teacher_overlap": "$m$"}.items()):
        if getattr(found, name) is not None:
            ax.plot(steps, getattr(found, name), label=f"{symbol}, state evolution", **line(k))
            measured = np.transpose([getattr(history, name) for history in histories])
            dots = ax.plot(steps, measured, ".", color=COLOURS[k], alpha=0.5)
            dots[0].set_label(f"{symbol}, AMP")
    ax.set_title("" if found.converged else found.reason, fontsize="small", wrap=True)
    ax.legend()
    return ax


def overlap_function(points: Mapping[str, SaddlePoint], ax: Axes | None = None) -> Axes:
    """Draw Parisi's q(x) for named results of `theory.solve`, where P(overlap ≤ q(x)) = x."""
    ax = axes(ax, "$x$", "overlap $q(x)$")
    for k, (name, point) in enumerate(points.items()):
        if not point.converged or point.overlaps is None or point.sizes is None:
            raise ValueError(f"{name} has no overlaps: {point.reason}.")
        edges = [0, *point.sizes, 1]
        ax.stairs(point.overlaps, edges, baseline=None, label=name, lw=1.5, **line(k))
    ax.legend()
    return ax


def _along(found: Boundary, grid: np.ndarray) -> np.ndarray:
    """Return a line's α on a grid, interpolated in log α, and NaN where the line does not exist."""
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
    """Draw the plane of a parameter and α for random labels, with each phase shaded and named.

    `rsb` is the number of steps for the capacity, which two steps give to about 0.2%. With
    `relative`, α is divided by the capacity, which opens up the narrow phases.
    """
    grid, at = np.linspace(min(start, stop), max(start, stop), 400), {}
    for kind in ("sl", "dynamical", "kauzmann", "dat", "gardner", "capacity"):
        steps = rsb if kind == "capacity" else 0
        found = theory.phase_boundary(model_of, kind, start, stop, points=points, rsb=steps)
        at[kind] = _along(found, grid)
    if np.isnan(top := at["capacity"]).all():
        raise ValueError(f"There is no capacity to bound the phases: {found.reason}.")
    onset = np.fmin(np.fmin(at["kauzmann"], at["dat"]), top)
    # The dAT line has no meaning once the symmetric phase has ended in another way.
    at["dat"] = np.where(at["dat"] <= onset, at["dat"], np.nan)
    floor, ceiling = 0.5 * np.nanmin(onset / top) * top, 1.15 * top
    if not relative:
        floor, ceiling = 0 * top + np.nanmin(onset) / 2, 0 * top + 2 * np.nanmax(top)
    clustered, full = np.fmin(at["dynamical"], onset), np.fmax(at["gardner"], onset)
    edges = floor, clustered, onset, full, top, ceiling
    unit = top if relative else 1.0
    ax = axes(ax, parameter, r"load $\alpha$, over the capacity" if relative else r"load $\alpha$")
    for (name, colour), low, high in zip(_SHADES.items(), edges, edges[1:], strict=False):
        if np.any(high > low):
            ax.fill_between(grid, low / unit, high / unit, color=colour, lw=0, label=name)
    for k, kind in enumerate(_LINES):
        if not np.isnan(at[kind]).all():
            ax.plot(grid, at[kind] / unit, label=_NAMES.get(kind, kind), lw=1, **line(k))
    ax.margins(0)
    if not relative:
        logarithmic(ax, "y")
    ax.legend(ncols=2, fontsize="small")
    return ax


def free_entropy(
    model: Model,
    alpha: float,
    times: Sequence[float],
    ax: Axes | None = None,
    *,
    teacher: Teacher | None = None,
    covariance: Covariance = None,
) -> Axes:
    """Draw the tilted free entropy φ_t(q) at each time, with its maxima marked."""
    found = theory.sl_landscape(
        model, alpha, np.asarray(times, float), teacher, covariance=covariance
    )
    if not found.converged.all():
        raise ValueError(
            f"There is no φ_t at α = {alpha}: {found.reason[np.argmin(found.converged)]}."
        )
    ax = axes(ax, "overlap $q$", r"$\varphi_t(q) - \varphi_t(r)$")
    point = theory.solve(model, alpha, teacher, covariance=covariance)
    last = np.nanmax(found.overlaps)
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
    covariance: Covariance = None,
) -> Axes:
    """Draw the (α, t) plane, coloured by the maxima of φ_t. It is blank where there is no φ_t."""
    ax = axes(ax, r"load $\alpha$", "time $t$")
    regions = np.array(
        [sl_phases(model, alpha, np.asarray(times, float), teacher, covariance) for alpha in alphas]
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
    """Draw named lines from `theory.phase_boundary`. A dot marks where each begins and ends.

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
    """Shade the region above the first line and below the last, in which SL fails."""
    places = np.union1d(first.parameter, last.parameter)
    if min(first.alpha.size, last.alpha.size) > 1:
        lower, upper = _load_at(first, places), _load_at(last, places)
        ax.fill_between(places, lower, upper, lower < upper, color="0.85", lw=0, label="SL fails")


def _load_at(boundary: Boundary, parameter: np.ndarray) -> np.ndarray:
    """Interpolate α on a line that does not turn back, using its slopes. It is NaN off the ends."""
    points, order = np.unique(boundary.parameter, return_index=True)
    values, slopes = boundary.alpha[order], boundary.slope[order]
    return CubicHermiteSpline(points, values, slopes, extrapolate=False)(parameter)


def against_load(
    quantity: Literal["overlap", "replicon", "nonzero_fraction"],
    model: Model,
    alphas: Sequence[float],
    teachers: Mapping[str, Teacher | None],
    ax: Axes | None = None,
) -> Axes:
    """Draw a field of `theory.solve` against α, for each named source of labels.

    Figures 2 and 3 of Lage-Castellanos et al. show the replicon, with the opposite sign.
    """
    ax = axes(ax, r"load $\alpha$", _LABELS[quantity])
    for k, (name, teacher) in enumerate(teachers.items()):
        values = getattr(theory.solve(model, np.asarray(alphas, float), teacher), quantity)
        if values is None:
            raise ValueError(f"{model!r} has no {quantity}.")
        label = rf"{name} ($-\infty$)" if np.isinf(values).any() else name
        ax.plot(alphas, values, label=label, **line(k))
    if quantity == "replicon":
        ax.axhline(0, color="grey", lw=0.5)
    ax.legend()
    return ax


def critical_dilution(boundaries: Mapping[str, DilutionBoundary], ax: Axes | None = None) -> Axes:
    """Draw named lines from `theory.dilution_boundary`. Replica symmetry is stable below each."""
    ax = axes(ax, r"load $\alpha$", "dilution $h$")
    for k, (name, found) in enumerate(boundaries.items()):
        ax.plot(found.alpha, found.h, label=f"$h_c$, {name}", **line(k))
    logarithmic(ax, "y")
    ax.legend()
    return ax


def generalization(
    p: float, alphas: Sequence[float], teacher: Teacher, ax: Axes | None = None
) -> Axes:
    """Draw the generalization error at h = 0, h_c and ∞. For p < 1, the last is that of p = 0.

    A further curve shows `Sparse` with the teacher's density, or else the teacher's `prior`.
    """
    ax = axes(ax, r"load $\alpha$", r"generalization error $\varepsilon$")
    loads = np.asarray(alphas, float)
    curves = {
        "$h = 0$": theory.solve(Model(Diluted(0, p), Margin(0)), loads, teacher),
        f"$h = h_c$, $p = {p:g}$": theory.critical_dilution(p, loads, teacher),
    }
    if p <= 1:
        limit = Model(Diluted(math.inf, int(p)), Margin(0))
        curves[rf"$h = \infty$, $p = {int(p)}$"] = theory.solve(limit, loads, teacher)
    own = "the teacher's prior" if teacher.prior else "sparse prior"
    curves[own] = theory.solve(
        Model(teacher.prior or Sparse(teacher.density), Margin(0)), loads, teacher
    )
    for k, (name, found) in enumerate(curves.items()):
        ax.plot(loads, found.generalization_error, label=name, **line(k))  # type: ignore[attr-defined]
    ax.legend()
    return ax


def convergence(
    alphas: Sequence[float],
    fields: Sequence[float],
    shares: np.ndarray,
    boundary: DilutionBoundary,
    ax: Axes | None = None,
) -> Axes:
    """Draw the fractions `shares` of AMP runs that converged, with the line h_c(α) on top.

    `shares` has a row for each of the `alphas`, and a column for each dilution h in `fields`.
    """
    ax = axes(ax, r"load $\alpha$", "dilution $h$")
    loads, heights = np.meshgrid(alphas, fields, indexing="ij")
    dots = ax.scatter(loads, heights, c=shares, s=160, marker="s", cmap="cividis", vmin=0, vmax=1)
    ax.figure.colorbar(dots, ax=ax, label="share of AMP runs that converged")
    ax.plot(boundary.alpha, boundary.h, color="#D55E00", lw=2.5, label="$h_c$, replica theory")
    logarithmic(ax, "y")
    ax.legend(loc="upper left", bbox_to_anchor=(0, 1.12), frameon=False)
    return ax
