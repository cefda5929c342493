"""Figures 2 to 5 of Lage-Castellanos et al., arXiv 1209.5941, and AMP beside them."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from jaxsl import theory
from jaxsl.models.diluted import Diluted
from jaxsl.models.factors import Margin
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.models.priors import Sparse
from jaxsl.plots.style import axes, line, logarithmic
from jaxsl.theory.dilution.critical import DilutionBoundary

_LABELS = {
    "overlap": "overlap $q$",
    "replicon": r"replicon $1 - \gamma_1\gamma_2$",
    "nonzero_fraction": "share of non-zero weights",
}


def against_load(
    quantity: Literal["overlap", "replicon", "nonzero_fraction"],
    model: Model,
    alphas: Sequence[float],
    teachers: Mapping[str, Teacher | None],
    ax: Axes | None = None,
) -> Axes:
    """A field of `theory.solve` against α, for each named source of labels.

    The paper's figures 2 and 3 are of the replicon, with the opposite sign.
    """
    ax = axes(ax, r"load $\alpha$", _LABELS[quantity])
    for k, (name, teacher) in enumerate(teachers.items()):
        values = getattr(theory.solve(model, np.asarray(alphas, float), teacher), quantity)
        if values is None:
            raise ValueError(f"{model!r} has no {quantity}.")
        ax.plot(
            alphas,
            values,
            label=name + (r" ($-\infty$)" if np.isinf(values).any() else ""),
            **line(k),
        )
    if quantity == "replicon":
        ax.axhline(0, color="grey", lw=0.5)
    ax.legend()
    return ax


def critical_dilution(boundaries: Mapping[str, DilutionBoundary], ax: Axes | None = None) -> Axes:
    """Lines from `theory.dilution_boundary`, by name. Replica symmetry is stable below each."""
    ax = axes(ax, r"load $\alpha$", "dilution $h$")
    for k, (name, found) in enumerate(boundaries.items()):
        ax.plot(found.alpha, found.h, label=f"$h_c$, {name}", **line(k))
    logarithmic(ax, "y")
    ax.legend()
    return ax


def generalization(
    p: float, alphas: Sequence[float], teacher: Teacher, ax: Axes | None = None
) -> Axes:
    """The generalization error at h = 0, h_c and ∞. For p < 1, the last is that of p = 0.

    `Sparse` with the teacher's density stands beside them. It is the teacher's own posterior.
    """
    ax, loads = (
        axes(ax, r"load $\alpha$", r"generalization error $\varepsilon$"),
        np.asarray(alphas, float),
    )
    curves = {
        "$h = 0$": theory.solve(Model(Diluted(0, p), Margin(0)), loads, teacher),
        f"$h = h_c$, $p = {p:g}$": theory.critical_dilution(p, loads, teacher),
    }
    if p <= 1:
        limit = Model(Diluted(math.inf, int(p)), Margin(0))
        curves[rf"$h = \infty$, $p = {int(p)}$"] = theory.solve(limit, loads, teacher)
    curves["sparse prior"] = theory.solve(Model(Sparse(teacher.density), Margin(0)), loads, teacher)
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
    """The share of AMP runs that converged, of shape (alphas, fields), with h_c(α) on top."""
    ax = axes(ax, r"load $\alpha$", "dilution $h$")
    loads, heights = np.meshgrid(alphas, fields, indexing="ij")
    dots = ax.scatter(loads, heights, c=shares, s=160, marker="s", cmap="cividis", vmin=0, vmax=1)
    ax.figure.colorbar(dots, ax=ax, label="share of AMP runs that converged")
    ax.plot(boundary.alpha, boundary.h, color="#D55E00", lw=2.5, label="$h_c$, replica theory")
    logarithmic(ax, "y")
    ax.legend(loc="upper left", bbox_to_anchor=(0, 1.12), frameon=False)
    return ax
