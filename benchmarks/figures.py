"""Draw the manual's figures of the theory into docs/figures."""

import math
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import jaxsl
from jaxsl import plots, theory

FOLDER = Path("docs/figures")


def sphere(kappa: Any) -> jaxsl.Model:
    return jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa))


def localization() -> None:
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
    kinds: Any = ("sl", "dynamical", "kauzmann", "dat", "capacity")
    lines = {kind: theory.phase_boundary(sphere, kind, -3, -0.05) for kind in kinds}
    for kind, line in lines.items():
        print(kind, len(line.alpha), line.reason)
    plots.phase_diagram(lines, ax=left)
    loads, times = list(np.linspace(265, 295, 90)), list(np.linspace(0, 0.1, 300))
    plots.time_diagram(sphere(-2.5), loads, times, middle).set_title(r"$\kappa = -2.5$")
    plots.free_entropy(sphere(-2.5), 278, [0, 0.025, 0.0363, 0.05], right).set_title(
        r"$\kappa = -2.5$"
    )
    figure.savefig(FOLDER / "localization.png", dpi=90)


def dilution() -> None:
    figure, axes = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
    loads, teacher = list(np.linspace(0.1, 1.9, 13)), jaxsl.Teacher(0.05)
    sources = {"random labels": None, "teacher": teacher}
    plots.against_load("replicon", sphere(0), loads, sources, axes[0, 0]).set_title("$h = 0$")
    limit = jaxsl.Model(jaxsl.Diluted(math.inf, 1), jaxsl.Margin(0))
    plots.against_load("replicon", limit, loads, sources, axes[1, 0]).set_title(
        r"$h = \infty$, $p = 1$"
    )
    for row, p in zip(axes, (1.0, 0.1), strict=True):
        lines = {name: theory.dilution_boundary(p, 0.1, 1.9, t) for name, t in sources.items()}
        for name, line in lines.items():
            print(p, name, line.h[[0, -1]], line.reason)
        plots.critical_dilution(lines, row[1]).set_title(f"$p = {p:g}$")
        plots.generalization(p, loads, teacher, row[2]).set_title(f"$p = {p:g}$")
    figure.savefig(FOLDER / "dilution.png", dpi=90)


def errors() -> None:
    """The generalization error at h = 0, h_c and ∞, for two laws of the teacher's weights."""
    loads = np.array([0.2, 0.5, 1.0])
    for teacher in (jaxsl.Teacher(0.05), jaxsl.Teacher(0.05, binary=True)):
        print(teacher)
        for p in (1.0, 0.1):
            found = theory.critical_dilution(p, loads, teacher)
            limit = jaxsl.Model(jaxsl.Diluted(math.inf, int(p)), jaxsl.Margin(0))
            infinite = theory.solve(limit, loads, teacher).generalization_error
            print(
                p,
                "h_c",
                found.h,
                "error",
                found.generalization_error,
                "at ∞",
                infinite,
                found.reason,
            )


if __name__ == "__main__":
    localization()
    dilution()
    errors()
