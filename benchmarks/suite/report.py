"""A result file as Markdown tables, and as a figure."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxsl.plots.style import COLOURS, line, logarithmic

FORMAT_VERSION = 1
_AXES = {"n": "weights $N$", "alpha": r"load $\alpha$", "chains": "chains"}
Results = dict[str, Any]


def read(path: Path) -> Results:
    """The results in a file."""
    results = json.loads(path.read_text())
    if results.get("format_version") != FORMAT_VERSION:
        raise SystemExit(f"{path} is not a result of the suite in format {FORMAT_VERSION}.")
    return results


def number(value: float) -> str:
    """Three digits, without an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(values: list[float]) -> str:
    return f"{number(values[1])} ({number(values[0])}–{number(values[2])})"


def table(header: str, rows: Any) -> str:
    """A Markdown table. The header's cells are separated by |."""
    cells = [header.split("|"), ["---"] * (header.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in cells)


def _race_rows(results: Results) -> Iterator[list[str]]:
    for point in (*results.get("races", ()), *results.get("one_core", ())):
        ours = point["contestants"]["SL"]["ms"][1]
        for name, row in point["contestants"].items():
            start = [f"{point['kappa']:g}, {point['alpha']:g}", name]
            if "unavailable" in row:
                yield [*start, *[""] * 6, f"did not run: {row['unavailable']}"]
                continue
            bound, errors = "≥ " * row["lower_bound"], [""] * 3
            if "bias" in row:
                errors = [
                    f"{row['solved']:.0%} of {row['samples']}",
                    f"{row['bias']:+.4f}",
                    f"{row['ks']:.3f}",
                ]
            times = bound + _spread(row["ms"]), bound + number(row["ms"][1] / ours), row["cores"]
            yield [*start, *times, *errors, row["settings"]]


def _jobs(rows: list[dict[str, Any]]) -> str:
    """Return the table of every job, with its small input and its large one in a row."""

    def cells(x: dict[str, Any]) -> list[str]:
        return [x["size"], *(f"{float(f'{x[k]:.2g}'):,g}" for k in ("first", "later", "ratio"))]

    body = (
        [
            f"`{a['job']}`",
            "; ".join(dict.fromkeys([a["beside"], b["beside"]])),
            *cells(a),
            *cells(b),
        ]
        for a, b in zip(rows[::2], rows[1::2], strict=True)
    )
    found = table("Job|Beside|Small|First, s|Later, s|Ratio|Large|First, s|Later, s|Ratio", body)
    others = [
        [x["job"], x["size"], *(number(x[k] / x["other"][k]) for k in ("first", "later"))]
        for x in rows
        if "other" in x
    ]
    if others:
        found += "\n\n" + table("job|input|first, over the other's|later, over the other's", others)
    return found


def tables(results: Results) -> str:
    """Every figure of a file."""
    place = "kappa", "alpha", "n", "chains"
    cost = (
        [
            x["kappa"],
            x["alpha"],
            _spread(x["iteration"]),
            _spread(x["sample"]),
            number(x["compilation_seconds"]),
        ]
        for x in results.get("cost", ())
    )
    sweeps = (
        [
            *(x[k] for k in place),
            _spread(x["ms"]),
            _spread(x["ms_an_iteration"]),
            f"{x['solved']:.0%}",
        ]
        for rows in results.get("sweeps", {}).values()
        for x in rows
    )
    figures = "peak_mb", "idle_mb", "device_mb", "solved", "iterations", "seconds"
    memory = (
        [*(x[k] for k in place), *(number(x[k]) for k in figures)]
        for x in results.get("memory", ())
    )
    host = ([x["call"], _spread(x["ms"]), _spread(x["percent"])] for x in results.get("host", ()))
    parts = [
        "; ".join(f"{name} {value}" for name, value in results["machine"].items()),
        table("κ|α|iteration, pairs|sample, pairs|compilation, s", cost),
        table("κ, α|sampler|ms|over SL|cores|solved|bias|KS|settings", _race_rows(results)),
        table("warm call|the host's ms|its share, %", host),
        table("κ|α|N|chains|ms a sample|ms an iteration|solved", sweeps),
        table("κ|α|N|chains|peak MB|idle MB|device MB|solved|iterations|s", memory),
    ]
    if "jobs" in results:
        parts.append(_jobs(results["jobs"]))
    if "tabulated" in results:
        parts.insert(2, f"A tabulated iteration over Margin's: {_spread(results['tabulated'])}")
    return "\n\n".join(parts)


def _errors(spreads: list[list[float]]) -> tuple[list[float], list[list[float]]]:
    return [x[1] for x in spreads], [[x[1] - x[0] for x in spreads], [x[2] - x[1] for x in spreads]]


def draw(files: dict[str, Results], out: Path) -> None:
    """The races above the sweeps, with a colour for each file. Bars span the quartiles."""
    figure = Figure(figsize=(13, 7), layout="constrained")
    top, bottom = figure.subfigures(2, 1)
    races = max(len(results.get("races", ())) for results in files.values())
    upper, lower = top.subplots(1, max(races, 1), squeeze=False)[0], bottom.subplots(1, len(_AXES))
    for k, (label, results) in enumerate(files.items()):
        for ax, point in zip(upper, results.get("races", ()), strict=False):
            ran = {name: row for name, row in point["contestants"].items() if "ms" in row}
            for bound, marker, kind in ((False, "o", label), (True, ">", f"{label}, lower bound")):
                rows = {name: row["ms"] for name, row in ran.items() if row["lower_bound"] == bound}
                medians, errors = _errors(list(rows.values()))
                if rows:
                    ax.errorbar(
                        medians, list(rows), xerr=errors, fmt=marker, color=COLOURS[k], label=kind
                    )
            title = rf"$\kappa = {point['kappa']:g}$, $\alpha = {point['alpha']:g}$"
            ax.set(xscale="log", xlabel="ms an independent sample", ylabel="sampler", title=title)
        for ax, (name, rows) in zip(lower, results.get("sweeps", {}).items(), strict=False):
            medians, errors = _errors([row["ms"] for row in rows])
            ax.errorbar(
                [row[name] for row in rows], medians, errors, marker="o", label=label, **line(k)
            )
            ax.set(xlabel=_AXES[name], ylabel="ms a sample of SL")
            logarithmic(ax, "x")
            logarithmic(ax, "y")
    for ax in (*upper, *lower):
        if ax.has_data():
            ax.legend(fontsize="small", loc="lower right" if ax in list(upper) else "best")
    figure.savefig(out, dpi=90)
