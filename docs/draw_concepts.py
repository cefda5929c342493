"""Draw the picture of the page of concepts: `python docs/draw_concepts.py`."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxsl
from jaxsl.plots.style import COLOURS

PATTERNS = np.array([[1.0, 0.1, 0.55], [-0.6, 0.9, 0.6], [-0.45, -0.9, 0.5], [-1.0, 0.15, 0.8]])
# The half of the sphere ‖w‖² = 3 that faces the reader.
X, Y = np.meshgrid(*[np.linspace(-(3**0.5), 3**0.5, 500)] * 2)
SPHERE = np.stack([X, Y, np.sqrt(np.where(X**2 + Y**2 < 3, 3 - X**2 - Y**2, np.nan))], axis=-1)
SOLVED = (SPHERE @ PATTERNS.T >= 0).all(axis=-1)


def walls(ax: Axes, title: str) -> None:
    ax.contourf(X, Y, SOLVED, [0.5, 1.5], colors="#CFE8F7")
    for pattern in PATTERNS:
        ax.contour(X, Y, SPHERE @ pattern, [0], colors="grey", linewidths=0.8)
    angles = np.linspace(0, 2 * np.pi, 200)
    ax.plot(3**0.5 * np.cos(angles), 3**0.5 * np.sin(angles), color="black", lw=1)
    ax.set(title=title, aspect=1, xlim=(-1.8, 1.8), ylim=(-1.8, 1.8))
    ax.axis("off")


def samples(ax: Axes) -> None:
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0))
    result = jaxsl.sample(jax.random.key(0), model, jaxsl.Instance(PATTERNS), 100)
    walls(ax, "Four walls, and 100 samples")
    ax.plot(*result.weights[result.ok, :2].T, ".", color=COLOURS[0], ms=4)


def localization(ax: Axes) -> None:
    """One run of SL, with its mean computed exactly on the grid."""
    rng, field, points = np.random.default_rng(1), np.zeros(3), SPHERE[SOLVED]
    times, shown = np.geomspace(0.01, 300, 600), {2: COLOURS[4], 20: COLOURS[1], 300: "black"}
    walls(ax, "SL: half of the tilted measure")
    for time, step in zip(times, np.diff(times, prepend=0), strict=True):
        density = np.exp(points @ field - np.max(points @ field))
        mass = density / points[:, 2] / np.sum(density / points[:, 2])
        field += step * mass @ points + step**0.5 * rng.standard_normal(3)
        if shown and time >= 0.999 * min(shown):
            order, image = np.argsort(-density), np.zeros(SOLVED.shape)
            image[SOLVED] = density >= density[order][np.searchsorted(mass[order].cumsum(), 0.5)]
            ax.contour(X, Y, image, [0.5], colors=shown[min(shown)])
            ax.plot([], [], label=f"$t = {min(shown)}$", color=shown.pop(min(shown)))
    ax.legend(loc="lower right", frameon=False, bbox_to_anchor=(1.15, -0.1))


def thresholds(ax: Axes) -> None:
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(-3))
    names = {"sl": "SL", "dynamical": "dynamical", "kauzmann": "Kauzmann", "dat": "dAT"}
    found = {}
    for kind, name in (names | {"capacity": "capacity (a bound)"}).items():
        alpha = found[kind] = float(jaxsl.theory.threshold(model, kind).alpha)
        ax.axvline(alpha, color="grey", lw=0.8)
        ax.text(alpha - 5, 0.7, name, rotation=90, ha="right", va="top", fontsize=7.5)
    loads = np.linspace(0, 0.999 * alpha, 120)
    overlaps, holds = jaxsl.theory.solve(model, loads).overlap, loads < found["kauzmann"]
    ax.plot(loads[holds], overlaps[holds], color=COLOURS[0], label="replica symmetric")
    ax.plot(loads[~holds], overlaps[~holds], ":", color=COLOURS[0], label="where that is wrong")
    ax.legend(loc="upper left", framealpha=1)
    ax.set(xlabel=r"load $\alpha$", ylabel="overlap $q$", title=r"The theory at $\kappa = -3$")


if __name__ == "__main__":
    figure = Figure(figsize=(12.5, 3.9), layout="constrained")
    panels = figure.subplots(1, 3, width_ratios=(1, 1, 1.5))
    for draw, ax in zip((samples, localization, thresholds), panels, strict=True):
        draw(ax)
    figure.savefig(Path(__file__).with_name("figures") / "concepts.png", dpi=100)
