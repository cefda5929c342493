"""A figure of every branch of the replica-symmetric solution."""

from collections.abc import Sequence
from typing import Literal

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxsl.models.covariance import Covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.plots.style import COLOURS
from jaxsl.theory.symmetric.listing import STABILITIES, along_loads

_DASHES: tuple[Literal["-", "--", ":"], ...] = "-", "--", ":"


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
