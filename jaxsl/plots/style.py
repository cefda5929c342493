"""What the figures share."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# The palette of Okabe and Ito, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")


def axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """The given axes or new ones, labelled."""
    if ax is None:
        ax = plt.subplots(figsize=(5.5, 4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def line(index: int) -> dict[str, Any]:
    """A colour and a dash pattern, so that lines also differ in grey."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}
