"""Draw a column of a study's frame, beside the theory."""

import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from matplotlib.axes import Axes

from jaxsl import theory
from jaxsl.io.records import NeedsCodeError, from_record
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.plots.style import COLOURS, axes, line
from jaxsl.status import Status

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_LABELS = {
    "alpha": r"load $\alpha$",
    "n": "$N$",
    "1/n": "$1/N$",
    "solved_share": "share of chains solved",
}
_SYMBOLS = {"alpha": r"$\alpha$", "n": "$N$"}
_THRESHOLDS = {"sl": "SL threshold", "dat": "dAT point"}
_CURVE_POINTS = 60


class _TheoryArguments(TypedDict):
    """The arguments of `theory.solve` and `theory.threshold` that describe one point of a study."""

    model: Model
    teacher: Teacher | None
    covariance: list[float] | None


def _in_words(name: str) -> str:
    """Return a column's name as a label, which Matplotlib will not take for mathematics."""
    return name.replace("_", " ").replace("$", r"\$")


def _theory_arguments(
    frame: "DataFrame", row: "Series", swept: list[str]
) -> _TheoryArguments | None:
    """Return the model, the teacher and the covariance of a row, as arguments of the theory.

    Return None if the frame has lost its attributes, or if the model holds a user's code.
    """
    try:
        described = json.loads(frame.attrs["jaxsl"])
        records = described["models"][json.dumps({name: float(row[name]) for name in swept})]
        model, teacher = map(from_record, records)
        covariance = described["spectra"][str(int(row["n"]))]
        return {"model": model, "teacher": teacher, "covariance": covariance}
    except (KeyError, NeedsCodeError):
        return None


def _is_of_modes(rows: "DataFrame") -> bool:
    """Return whether the rows are of modes, whose theory is exact and has no thresholds."""
    return "predicted_training_loss" in rows


def _draw_theory(
    ax: Axes,
    rows: "DataFrame",
    x: str,
    y: str,
    problem: _TheoryArguments | None,
    colour: str,
    label: str | None,
) -> None:
    """Draw the prediction of y against x, dotted where it is only an estimate.

    Against α it is solved for again on a fine grid. Otherwise it joins the rows' predictions.
    """
    known = rows.groupby(x)[f"predicted_{y}"].mean().dropna()
    places, values = known.index.to_numpy(), known.to_numpy()
    estimate = np.zeros(len(places), bool)
    if x == "alpha" and problem and len(places) > 1:
        places = np.linspace(places[0], places[-1], _CURVE_POINTS)
        if _is_of_modes(rows):
            values, estimate = getattr(theory.mode(alpha=places, **problem), y), places < 0
        else:
            points = theory.solve(alpha=places, **problem)
            values, estimate = getattr(points, y), points.converged & ~points.is_exact
    elif len(places) and "estimate" in rows:
        estimate = rows.groupby(x)["estimate"].any()[known.index].to_numpy()
    if x == "1/n" and len(places):  # Extend the line to N → ∞.
        places, values, estimate = np.r_[0, places], *(np.r_[z[0], z] for z in (values, estimate))
    marker = "_" if len(places) == 1 else None
    plot = functools.partial(ax.plot, places, lw=1, marker=marker, color=colour)
    if not estimate.all():
        plot(np.where(estimate, np.nan, values), label=label)
    if estimate.any():
        # The dotted part takes one more point at each end, so that it meets the solid part.
        joined = estimate | np.r_[estimate[1:], False] | np.r_[False, estimate[:-1]]
        label = _once(ax, "theory where it is only an estimate")
        plot(np.where(joined, values, np.nan), label=label, ls=":", alpha=0.7)


def _once(ax: Axes, label: str) -> str | None:
    """Return the label, or None if the legend has it already."""
    return None if label in ax.get_legend_handles_labels()[1] else label


def _estimates(frame: "DataFrame", rows: "DataFrame", swept: list[str]) -> "Series":
    """Return for each row whether its prediction is only an estimate, as past the dAT point."""
    flags = rows.alpha < 0  # This is False for every row.
    for _, own in rows[rows.predicted_overlap.notna()].groupby(["n", "alpha", *swept]):
        if problem := _theory_arguments(frame, own.iloc[0], swept):
            flags[own.index] = not theory.solve(alpha=own.alpha.iloc[0], **problem).is_exact
    return flags


def _mark_thresholds(
    ax: Axes, problem: _TheoryArguments, kinds: Sequence[str], colour: str
) -> None:
    """Draw a vertical line at each threshold that lies in or near the range of α."""
    low, high = ax.get_xlim()
    for k, kind in enumerate(kinds):
        if kind == "capacity" and problem["model"].channel is not None:
            continue
        found = theory.threshold(kind=kind, **problem)
        if 0 < (alpha := float(found.alpha)) < high + (high - low) / 2:
            bound = kind == "capacity" and found._status in (Status.UPPER_BOUND, Status.UNSTABLE)
            name = "upper bound on the capacity" if bound else _THRESHOLDS.get(kind, kind)
            dashes = line(k + 1)["linestyle"]
            ax.axvline(alpha, color=colour, lw=1, linestyle=dashes, label=_once(ax, name))


def _chosen_axes(frame: "DataFrame", y: str, x: str | None) -> tuple[str, list[str], list[str]]:
    """Check x and y. Return x or its default, the other axes that vary, and the swept ones."""
    if not {"n", "alpha", "instance"} <= set(getattr(frame, "columns", ())) or frame.empty:
        raise ValueError("This figure needs a frame from jaxsl.study, with at least one row.")
    numbers = [*frame.select_dtypes(["number", "bool"])]
    if y not in numbers:
        raise ValueError(f"y must be one of {', '.join(numbers)}, not {y!r}.")
    columns = [*frame.columns]
    swept = columns[columns.index("alpha") + 1 : columns.index("instance")]
    varying = [name for name in ("alpha", *swept, "n") if frame[name].nunique() > 1]
    x = (x or (*varying, "alpha")[0]).replace("1/N", "1/n")
    if x not in (choices := ("alpha", *swept, "n", "1/n")):
        raise ValueError(f"x must be one of {', '.join(choices)}, not {x!r}.")
    return x, [name for name in varying if name != x.removeprefix("1/")], swept


def _legend(label: str | None, place: dict[str, float]) -> str:
    """Return the legend's entry for the runs at these values of the other axes."""
    words = [f"{_SYMBOLS.get(name, _in_words(name))} = {value:g}" for name, value in place.items()]
    return ", ".join(filter(None, [label, *words])) or "runs"


def _draw_runs(ax: Axes, rows: "DataFrame", x: str, y: str, label: str) -> str:
    """Draw the mean of y against x in the next free colour, and return that colour."""
    mean, error = rows.groupby(x)[y].mean(), rows.groupby(x)[y].sem()
    colour = COLOURS[len(ax.containers) % len(COLOURS)]
    marks = "o" if f"predicted_{y}" in rows else "o-"
    ax.errorbar(mean.index, mean, error, fmt=marks, ms=3, capsize=2, color=colour, label=label)
    if not (settled := rows.groupby(x)["converged"].all()).all():
        note = _once(ax, "not every run converged")
        ax.plot(mean[~settled], "o", label=note, mfc="white", color=colour, ms=6, zorder=3)
    return colour


def study(
    frame: Any,
    y: str = "overlap",
    x: str | None = None,
    ax: Axes | None = None,
    *,
    thresholds: Sequence[str] = ("sl", "capacity"),
    label: str | None = None,
) -> Axes:
    """Draw a study's column `y`, as its mean over the instances with a standard error.

    The theory is drawn beside it, and is dotted where it is only an estimate: past its dAT point,
    at a negative entropy, or on a metastable branch. A marker is open where some run did not
    converge.

    Args:
        x: "alpha", a swept parameter, "n" or "1/n". By default it is the first of these that
            varies. Each value of the other axes has its own colour.
        thresholds: the kinds of threshold to mark against α, if they are in or near its range.
        label: the study's name in the legend, where several share the axes.
    """
    x, others, swept = _chosen_axes(frame, y, x)
    ax = axes(ax, _LABELS.get(x, _in_words(x)), _LABELS.get(y, _in_words(y)))
    rows = frame.assign(**{"1/n": 1 / frame.n, y: frame[y].astype(float)})
    rows = rows[rows.error.fillna("") == ""] if "error" in rows else rows
    curves = {}
    for values, own in rows.groupby(others) if others else [((), rows)]:
        place, problem = (
            dict(zip(others, values, strict=True)),
            _theory_arguments(frame, own.iloc[0], swept),
        )
        colour = _draw_runs(ax, own, x, y, _legend(label, place))
        # Sizes share their theory, unless the spectrum changes with N.
        spectrum = problem and problem["covariance"] and np.unique(problem["covariance"]).tolist()
        curves[repr([spectrum, place | {"n": None}])] = own, problem, colour
    for k, (own, problem, colour) in enumerate(curves.values()):
        colour, named = colour if len(curves) > 1 or label else "black", not (k or label)
        if f"predicted_{y}" in rows:
            if not _is_of_modes(own) and (x != "alpha" or own.alpha.nunique() == 1 or not problem):
                own = own.assign(estimate=_estimates(frame, own, swept))
            _draw_theory(ax, own, x, y, problem, colour, "theory" if named else None)
        if (
            x == "alpha"
            and problem
            and not _is_of_modes(own)
            and own.predicted_overlap.notna().any()
        ):
            _mark_thresholds(ax, problem, thresholds, colour)
    ax.legend()
    return ax
