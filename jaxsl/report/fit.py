"""A fit in words, with its table of coefficients."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxsl.models.layout import Layout

if TYPE_CHECKING:
    from jaxsl.runs.fitting.fitted import Fit

_KINDS = {
    "Logistic": "logistic",
    "Probit": "probit",
    "Linear": "linear",
    "StudentT": "robust linear",
    "Poisson": "Poisson",
    "Ordinal": "ordered probit",
    "Between": "censored",
}
_AT_LIMIT = {
    "scale": "the scale stopped at its limit. The columns separate the labels, or nearly, so the "
    "size of the coefficients is set by that limit and not by the data",
    "noise": "the noise stopped at its least, since the columns give the targets almost exactly",
}


def fit_notes(
    constant: Sequence[str], at_limit: Sequence[str], stand_in: bool, fixed_intercept: bool
) -> tuple[str, ...]:
    """What a reader of the coefficients has to know."""
    notes = [_AT_LIMIT.get(name, f"the {name} stopped at a limit") for name in at_limit]
    if constant:
        notes += [f"constant columns are left out, with a coefficient of 0: {', '.join(constant)}"]
    if stand_in:
        notes += [
            "EP cannot take this prior, so there is no evidence or leave-one-out score, and a "
            "Gaussian prior of its variance stood in for whatever was chosen"
        ]
    if fixed_intercept:
        notes += ["the intercept is not sampled: its value and error are that Gaussian prior's"]
    return tuple(notes)


def fit_warnings(fit: "Fit") -> Iterator[str]:
    if not fit.settled:
        flags = " and ".join(f"--{name}" for name in fit.chosen)
        yield (
            f"The evidence could not choose the {' and the '.join(fit.chosen)}, since EP or the "
            f"search did not converge. The samples are those at its last point. Give {flags}."
        )


def kind_of(fit: "Fit") -> str:
    """Such as "logistic regression"."""
    name = _KINDS.get(type(fit.model.factor).__name__)
    return f"{name} regression" if name else f"regression under {fit.model.factor!r}"


def _shown(name: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in name)


def _table(fit: "Fit", level: float) -> list[str]:
    frame, tail = fit.coefficients(level), 50 * (1 - level)
    titles = {"low": f"{tail:g}%", "high": f"{100 - tail:g}%"}
    names = ["", *map(_shown, frame.index)]
    rows = [[titles.get(x, x) for x in frame], *([f"{x:.4g}" for x in row] for row in frame.values)]
    width = max(map(len, names))
    return [
        name.ljust(width) + "".join(f"{cell:>12}" for cell in row)
        for name, row in zip(names, rows, strict=True)
    ]


def _rows(fit: "Fit") -> Iterator[tuple[str, str]]:
    layout, factor = fit.instance.layout or Layout(), fit.model.factor
    of = "" if layout.label_column is None else f" of the column {layout.label_column!r}"
    against = ": {1} against {0}".format(*layout.classes) if layout.classes else ""
    yield "model", f"{kind_of(fit)}{of}{against}"
    yield "data", f"{fit.instance.m} rows, {fit.instance.n - layout.bias} columns"

    def source(name: str) -> str:
        return ", chosen by the evidence" if name in fit.chosen else ""

    prior = repr(fit.model.prior).replace("Gaussian(scale=1)", "a standard normal")
    yield "prior", f"a standardized coefficient is {fit.scale:.4g} times {prior}{source('scale')}"
    for name in ("noise", "df", "cuts"):
        if (value := getattr(factor, name, None)) is not None:
            yield name, ", ".join(f"{x:.4g}" for x in value.flat) + source(name)
    yield from (("note", note) for note in (*layout.notes, *fit.notes))


def _scores(fit: "Fit") -> Iterator[tuple[str, str]]:
    if math.isfinite(fit.log_evidence):
        yield "log evidence", f"{fit.log_evidence:.2f}"
    if math.isfinite(fit.leave_one_out):
        error, words = fit.leave_one_out_error, f"log-loss {fit.leave_one_out:.4f}"
        if fit.instance.targets is None:
            words += f", with {error:.1%} of the labels wrong"
        elif math.isfinite(error):
            words += f", with a root mean square error of {error:.4g}"
        yield "leave one out", words


def fit_text(fit: "Fit", level: float = 0.95) -> str:
    """The model, the coefficients, the scores, and any reason not to trust them."""
    summary = fit.summary()
    figures = f" (R-hat {summary.rhat:.3f}, {summary.ess:.0f} effective samples)"
    verdict = ("yes" if summary.converged and summary.ok else "no") + figures * (summary.ess > 0)
    end = [*_scores(fit), ("converged", verdict), *(("WARNING", x) for x in summary.warnings)]
    first, last = (
        [
            textwrap.fill(_shown(x), 100, initial_indent=f"{name:<15}", subsequent_indent=" " * 15)
            for name, x in rows
        ]
        for rows in (_rows(fit), end)
    )
    return "\n".join([*first, "", *(_table(fit, level) if summary.ok > 1 else []), "", *last])
