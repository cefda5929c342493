"""A study's columns, beside the theory."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxsl import theory
from jaxsl.io.records import NeedsCodeError, from_record
from jaxsl.plots.style import COLOURS, axes, line
from jaxsl.status import Status

_LABELS = {
    "alpha": r"load $\alpha$",
    "n": "$N$",
    "1/n": "$1/N$",
    "solved_share": "share of chains solved",
}
_SYMBOLS = {"alpha": r"$\alpha$", "n": "$N$"}
_THRESHOLDS = {"sl": "SL threshold", "dat": "dAT point"}
_CURVE_POINTS = 60


def _plain(name: str) -> str:
    return name.replace("_", " ").replace("$", r"\$")


def _problem(frame: Any, row: Any, swept: list[str]) -> dict[str, Any] | None:
    """The theory's arguments for a row, unless they are lost or hold a user's code."""
    try:
        described = json.loads(frame.attrs["jaxsl"])
        records = described["models"][json.dumps({name: float(row[name]) for name in swept})]
        model, teacher = map(from_record, records)
        return {
            "model": model,
            "teacher": teacher,
            "covariance": described["spectra"][str(int(row["n"]))],
        }
    except (KeyError, NeedsCodeError):
        return None


def _draw_theory(ax: Axes, rows: Any, x: str, y: str, problem: Any, style: dict[str, Any]) -> None:
    known = rows.groupby(x)[f"predicted_{y}"].mean().dropna()
    places, values = known.index.to_numpy(), known.to_numpy()
    estimate = np.zeros(len(places), bool)
    if x == "alpha" and problem and len(places) > 1:
        places = np.linspace(places[0], places[-1], _CURVE_POINTS)
        points = theory.solve(alpha=places, **problem)
        values, estimate = getattr(points, y), points.converged & ~points.is_exact
    elif len(places):
        estimate = rows.groupby(x)["estimate"].any()[known.index].to_numpy()
    if x == "1/n" and len(places):
        places, values, estimate = np.r_[0, places], *(np.r_[z[0], z] for z in (values, estimate))
    marker = "_" if len(places) == 1 else None
    if not estimate.all():
        ax.plot(places, np.where(estimate, np.nan, values), lw=1, marker=marker, **style)
    if estimate.any():
        joined = estimate | np.r_[estimate[1:], False] | np.r_[False, estimate[:-1]]
        style = style | {"label": _once(ax, "theory where it is only an estimate"), "ls": ":"}
        ax.plot(places, np.where(joined, values, np.nan), lw=1, marker=marker, alpha=0.7, **style)


def _once(ax: Axes, label: str) -> str | None:
    """Return the label, or None if the legend has it already."""
    return None if label in ax.get_legend_handles_labels()[1] else label


def _estimates(frame: Any, rows: Any, swept: list[str]) -> Any:
    """Return for each row whether its prediction is not that of the measure, as past the dAT
    point."""
    flags = rows.alpha < 0
    for _, own in rows[rows.predicted_overlap.notna()].groupby(["n", "alpha", *swept]):
        if problem := _problem(frame, own.iloc[0], swept):
            flags[own.index] = not theory.solve(alpha=own.alpha.iloc[0], **problem).is_exact
    return flags


def _mark(ax: Axes, problem: dict[str, Any], kinds: Sequence[str], colour: str) -> None:
    low, high = ax.get_xlim()
    for k, kind in enumerate(kinds):
        if kind == "capacity" and problem["model"].channel is not None:
            continue
        found = theory.threshold(kind=kind, **problem)
        if 0 < (alpha := float(found.alpha)) < high + (high - low) / 2:
            bound = kind == "capacity" and found._status in (Status.UPPER_BOUND, Status.UNSTABLE)
            label = _once(
                ax, "upper bound on the capacity" if bound else _THRESHOLDS.get(kind, kind)
            )
            ax.axvline(alpha, color=colour, lw=1, linestyle=line(k + 1)["linestyle"], label=label)


def _chosen_axes(frame: Any, y: str, x: str | None) -> tuple[str, list[str], list[str]]:
    """The x that was given or that suits, the other axes that vary, and the swept parameters."""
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
    words = [f"{_SYMBOLS.get(name, _plain(name))} = {value:g}" for name, value in place.items()]
    return ", ".join(filter(None, [label, *words])) or "runs"


def _draw_runs(ax: Axes, rows: Any, x: str, y: str, label: str) -> str:
    """In the next colour of these axes, which it returns."""
    mean, error = rows.groupby(x)[y].mean(), rows.groupby(x)[y].sem()
    colour = COLOURS[len(ax.containers) % len(COLOURS)]
    marks = "o" if f"predicted_{y}" in rows else "o-"
    ax.errorbar(mean.index, mean, error, fmt=marks, ms=3, capsize=2, color=colour, label=label)
    if not (settled := rows.groupby(x)["converged"].all()).all():
        style: Any = {"mfc": "white", "color": colour, "ms": 6, "zorder": 3}
        ax.plot(mean[~settled], "o", label=_once(ax, "not every run converged"), **style)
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
    """A column of a study, as its mean over the instances with a standard error, and the theory.

    A marker is open where some run did not converge. The theory is dotted where it is only an
    estimate: past its dAT point, at a negative entropy, or on a metastable branch.

    Args:
        x: "alpha", a swept parameter, "n" or "1/n". By default the first of these that varies.
            Each value of the other axes has its colour.
        thresholds: the kinds that are marked against α, if they are in or near its range.
        label: the study's name in the legend, where several share the axes.
    """
    x, others, swept = _chosen_axes(frame, y, x)
    ax = axes(ax, _LABELS.get(x, _plain(x)), _LABELS.get(y, _plain(y)))
    rows = frame.assign(**{"1/n": 1 / frame.n, y: frame[y].astype(float)})
    rows = rows[rows.error.fillna("") == ""] if "error" in rows else rows
    curves: dict[str, Any] = {}
    for values, own in rows.groupby(others) if others else [((), rows)]:
        place, problem = dict(zip(others, values, strict=True)), _problem(frame, own.iloc[0], swept)
        colour = _draw_runs(ax, own, x, y, _legend(label, place))
        # Sizes share their theory, unless the spectrum changes with N.
        spectrum = problem and problem["covariance"] and np.unique(problem["covariance"]).tolist()
        curves[repr([spectrum, place | {"n": None}])] = own, problem, colour
    for k, (own, problem, colour) in enumerate(curves.values()):
        colour, named = colour if len(curves) > 1 or label else "black", not (k or label)
        if f"predicted_{y}" in rows:
            style = {"color": colour, "label": "theory" if named else None}
            if x != "alpha" or own.alpha.nunique() == 1 or not problem:
                own = own.assign(estimate=_estimates(frame, own, swept))
            _draw_theory(ax, own, x, y, problem, style)
        if x == "alpha" and problem and own.predicted_overlap.notna().any():
            _mark(ax, problem, thresholds, colour)
    ax.legend()
    return ax
