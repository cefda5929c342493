"""The coefficients of a table, with their intervals."""

import numpy as np
from matplotlib.axes import Axes

from jaxsl.models.layout import Layout
from jaxsl.plots.style import COLOURS, axes
from jaxsl.runs.result import Result

# Of more coefficients than this, those furthest from 0 in their own deviations are drawn.
_MOST_ROWS = 100
_INCHES_A_ROW, _LONGEST_NAME = 0.18, 40


def coefficients(
    result: Result, level: float = 0.95, standardized: bool = False, ax: Axes | None = None
) -> Axes:
    """Each coefficient's mean, with the interval that holds this `level`.

    They are in the table's own units. If `standardized`, each is per deviation of its column, so
    that they can be compared, and the intercept is left out.
    """
    frame, layout = result.coefficients(level), result.instance.layout or Layout()
    if standardized:
        features = result.instance.n - layout.bias
        sizes = np.std(np.asarray(result.instance.patterns)[:, :features], axis=0, dtype=float)
        sizes *= np.nan_to_num(np.array(layout.scale or 1.0), posinf=0)
        frame = frame.iloc[:features].mul(sizes, axis=0)
    strengths = (frame["mean"].abs() / frame["sd"]).fillna(0).to_numpy()
    shown = frame.iloc[np.sort(np.argsort(-strengths)[:_MOST_ROWS])]
    unit = " per deviation of its column" if standardized else ""
    ax = axes(ax, f"coefficient{unit}, with its {100 * level:g}% interval", "")
    rows = np.arange(len(shown))
    ax.axvline(0, color="grey", lw=0.8)
    ax.hlines(rows, shown["low"], shown["high"], color=COLOURS[0])
    ax.plot(shown["mean"], rows, "o", ms=3, color=COLOURS[0])
    names = [x if len(x) <= _LONGEST_NAME else f"{x[: _LONGEST_NAME - 1]}…" for x in shown.index]
    ax.set_yticks(rows, names, parse_math=False, usetex=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    if len(shown) < len(frame):
        ax.set_title(f"the {len(shown)} clearest of {len(frame)}")
    if (figure := ax.figure.figure) and len(figure.axes) == 1:
        figure.set_figheight(max(figure.get_figheight(), 1 + _INCHES_A_ROW * len(rows)))
    return ax
