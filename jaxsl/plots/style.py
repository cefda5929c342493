"""The colours, dashes and axes that all figures share."""

from typing import Any, Literal

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

# This is the palette of Okabe and Ito, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")


def axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Label the given axes, or those of a new figure if none are given, and return them."""
    if ax is None:
        ax = plt.subplots(figsize=(5.5, 4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def line(index: int) -> dict[str, Any]:
    """Return the colour and the dashes of the line with this index, which also differ in grey."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def logarithmic(ax: Axes, axis: Literal["x", "y"]) -> None:
    """Give an axis a log scale, with a few plain numbers for ticks over a short range."""
    ax.set(**{f"{axis}scale": "log"})
    low, high = ax.get_xlim() if axis == "x" else ax.get_ylim()
    ticks = ax.xaxis if axis == "x" else ax.yaxis
    ticks.set_minor_formatter(NullFormatter())
    if high < 100 * low:
        ticks.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(5))
        ticks.set_major_formatter("{x:g}")
