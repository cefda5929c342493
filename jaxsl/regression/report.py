"""Whether a regression's model suits its table. Each warning ends with a flag that mends it.

A fit in words, with its table of coefficients.
"""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from jaxsl.io.reading.table import Problem
from jaxsl.models.channel import Channel
from jaxsl.models.declared import defines
from jaxsl.models.layout import Layout

# A column repeats others if they leave less than this share of its variance.
_REPEATED = 1e-6
# A misfit is named if chance would give it less often than this, and the variance is off by more.
_BY_CHANCE, _VARIANCE_RATIO = 1e-4, 1.3


def _repeats_among(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which columns repeat those before them, and the triangle of their QR factors."""
    triangle = np.asarray(np.linalg.qr(columns, "r"))
    return np.diag(triangle) ** 2 <= _REPEATED * np.sum(triangle**2, axis=0), triangle


def repeated_columns(patterns: np.ndarray, sources: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Name the prepared columns that are sums of multiples of earlier ones.

    `sources` has the name of each coefficient, and that of the table's column which it comes from.
    """
    m, n = len(patterns), len(sources)
    if not 1 < n < m - 1:
        return
    some = patterns[:: max(1, m // (4 * n + 200)), :n]  # what repeats in all rows does in these
    if not _repeats_among(some)[0].any():
        return
    used = np.flatnonzero(patterns[:, :n].any(axis=0))
    repeats, triangle = _repeats_among(patterns[:, used])
    sentences, (names, columns) = [], np.array(sources, object)[used].T
    for k in np.flatnonzero(repeats):
        others = np.flatnonzero(~repeats[:k])
        shares = np.linalg.lstsq(triangle[:, others], triangle[:, k])[0]
        shares *= np.linalg.norm(triangle[:, others], axis=0) / np.linalg.norm(triangle[:, k])
        sentences.append(
            f"{names[k]} repeats {', '.join(names[others[np.abs(shares) > 0.01]][:6])}"
        )
    if sentences:
        flags = " ".join(Problem("", "drop", x).typed for x in dict.fromkeys(columns[repeats]))
        yield (
            f"Some columns follow from others: {'; '.join(sentences[:10])}. The rows cannot tell "
            f"their effects apart, so each can look like no effect. Leave them out, with {flags}"
        )


def _is_off(ratio: float, degrees: float) -> bool:
    """Return whether a variance, over the one expected, is too far from 1 to be chance."""
    below = scipy.special.chdtr(degrees, ratio * degrees)
    return bool(min(below, 1 - below) < _BY_CHANCE and max(ratio, 1 / ratio) > _VARIANCE_RATIO)


def _median(values: np.ndarray, counts: Any) -> float:
    return float(np.quantile(values, 0.5, weights=counts, method="inverted_cdf"))


def _of_noise(channel: Channel, misses: np.ndarray, counts: Any, degrees: float) -> Iterator[str]:
    """Check a noise that was given against the residuals. Under heavy tails, by their median."""
    noise = float(channel.noise)  # type: ignore[attr-defined]
    size = np.average(misses**2, weights=counts) ** 0.5
    if channel.gaussian_noise is None:
        grid = noise * np.geomspace(0.1, 100, 1000)
        usual = np.interp(0.75, channel.cdf(np.zeros(()), grid), grid)
        size, degrees = noise * _median(np.abs(misses), counts) / usual, degrees / 3
    if size > 0 and _is_off((size / noise) ** 2, degrees):
        yield (
            f"The residuals ask for a noise of {size:.4g}, and not {noise:.4g}, so the intervals "
            f"are too {'narrow' if size > noise else 'wide'}. Leave the noise to the evidence "
            f'(choose="noise"), or give --noise {size:.4g}'
        )


def misfits(
    channel: Channel, y: np.ndarray, z: np.ndarray, counts: Any, used: int, chosen: Sequence[str]
) -> Iterator[str]:
    """Name what the residuals show to be wrong, at the fields z of `used` coefficients."""
    rows = len(y) if counts is None else counts.sum()
    if y.ndim > 1 or rows < 2 * used or not defines(type(channel), "moments"):
        return
    (mean, variance), degrees = channel.moments(z), rows - used
    misses = (y - mean) * (rows / degrees) ** 0.5
    if channel.outcomes is not None and channel.outcomes.kind == "counts":
        ratio = np.average(misses**2 / np.maximum(variance, 1e-300), weights=counts)
        # Rare counts make that ratio itself noisy, as if there were fewer rows.
        degrees /= 1 + _median(1 / np.maximum(variance, 1e-300), counts) / 2
        if "dispersion" not in chosen and ratio > 1 and _is_off(ratio, degrees):
            yield (
                f"The counts vary {ratio:.3g} times as much as the model allows, so the intervals "
                "are too narrow. Fit their dispersion, with NegativeBinomial(1) and "
                'choose="dispersion", or with --family negative-binomial'
            )
    elif channel.additive and "noise" not in chosen and hasattr(channel, "noise"):
        yield from _of_noise(channel, misses, counts, degrees)
    elif channel.gaussian_noise is not None:
        worst = np.abs(misses).max() / float(channel.gaussian_noise)
        if rows * scipy.special.erfc(worst / 2**0.5) < _BY_CHANCE:
            yield (
                f"Row {np.abs(misses).argmax() + 1} of those that were used misses by {worst:.3g} "
                "times the noise, which normal noise would not. If it is an outlier, use "
                'StudentT(1, 4) with choose="noise", or --family student-t --df 4'
            )


if TYPE_CHECKING:
    from jaxsl.regression.fitted import Fit

_KINDS = {
    "Logistic": "logistic",
    "Probit": "probit",
    "Linear": "linear",
    "StudentT": "robust linear",
    "Poisson": "Poisson",
    "NegativeBinomial": "negative binomial",
    "Ordinal": "ordered probit",
    "Between": "censored",
}
DIRECT = "the prior is Gaussian, and the likelihood is log-concave"
_SHRUNK = (
    "the rows are too few, or separate the classes, and do not determine the coefficients. So the "
    "evidence chose the prior's scale, and the coefficients are shrunk towards 0"
)
_AT_LIMIT = {
    "scale": "the scale stopped at its limit. The columns separate the labels, or nearly, so the "
    "size of the coefficients is set by that limit and not by the data",
    "noise": "the noise stopped at the least that float32 weights resolve, since the columns give "
    "the targets almost exactly. The true noise is smaller, and the intervals are too wide",
}


def fit_notes(
    constant: Sequence[str],
    at_limit: Sequence[str],
    stand_in: bool,
    fixed_intercept: bool,
    shrunk: bool,
) -> tuple[str, ...]:
    """What a reader of the coefficients has to know."""
    notes = [_SHRUNK] if shrunk else []
    notes += [_AT_LIMIT.get(name, f"the {name} stopped at a limit") for name in at_limit]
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


def prior_notes(held: Sequence[str]) -> tuple[str, ...]:
    """Name the coefficients that depend on a prior which was meant to be too wide to matter."""
    if not held:
        return ()
    return (
        "the rows alone do not determine these coefficients, as when columns repeat or a level has "
        f"only one outcome, so their intervals depend on the prior: {', '.join(held)}",
    )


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


def _digits(row: Any) -> list[str]:
    """Return a coefficient's figures, with enough digits to show its interval."""
    mean, sd, low, high, *others = row
    digits = 4
    if high > low:
        digits = min(max(digits, math.ceil(math.log10(max(-low, high) / (high - low))) + 3), 15)
    return [
        f"{mean:.{digits}g}",
        f"{sd:.4g}",
        f"{low:.{digits}g}",
        f"{high:.{digits}g}",
        *(f"{x:.4g}" for x in others),
    ]


def _cuts(fit: "Fit") -> str:
    """Return the cuts between the classes that occur, each with the names of its two classes."""
    cuts, order = fit.model.factor.cuts, (fit.instance.layout or Layout()).order  # type: ignore[attr-defined]
    present = (
        sorted({int(x) for x in fit.instance.targets})
        if "cuts" in fit.chosen
        else range(len(cuts) + 1)
    )
    names = order if order and len(order) > len(cuts) else range(len(cuts) + 1)
    shown = (
        f"{round(cuts[a], 6) + 0:.4g} ({names[a]}|{names[b]})"
        for a, b in itertools.pairwise(present)
    )
    return ", ".join(shown)


def _table(fit: "Fit", level: float) -> list[str]:
    frame, tail = fit.coefficients(level), 50 * (1 - level)
    titles = {"low": f"{tail:g}%", "high": f"{100 - tail:g}%"}
    names = ["", *map(_shown, frame.index)]
    rows = [[titles.get(x, x) for x in frame], *(_digits(row) for row in frame.values)]
    width, each = max(map(len, names)), max(12, *(len(cell) + 2 for row in rows for cell in row))
    return [
        name.ljust(width) + "".join(f"{cell:>{each}}" for cell in row)
        for name, row in zip(names, rows, strict=True)
    ]


def _rows(fit: "Fit") -> Iterator[tuple[str, str]]:
    layout, factor = fit.instance.layout or Layout(), fit.model.factor
    of = "" if layout.label_column is None else f" of the column {layout.label_column!r}"
    against = ": {1} against {0}".format(*layout.classes) if layout.classes else ""
    yield "model", f"{kind_of(fit)}{of}{against}"
    columns = fit.instance.n - layout.bias
    yield "data", f"{fit.instance.m} rows, {columns} {'column' if columns == 1 else 'columns'}"

    def source(name: str) -> str:
        return ", chosen by the evidence" if name in fit.chosen else ""

    prior = repr(fit.model.prior).replace("Gaussian(scale=1)", "a standard normal")
    if fit.instance.n > layout.bias:
        unit = "" if fit._unit == 1 else f", in units of {fit._unit:.4g}"
        yield (
            "prior",
            f"a standardized coefficient is {fit.scale:.4g} times {prior}{unit}{source('scale')}",
        )
    for name in ("noise", "df", "dispersion"):
        if (value := getattr(factor, name, None)) is not None:
            yield name, f"{value:.4g}{source(name)}"
    if hasattr(factor, "cuts"):
        yield "cuts", _cuts(fit) + source("cuts")
    for role in ("offset", "exposure", "weights"):
        if (column := getattr(layout, f"{role}_column")) is not None:
            yield role, f"the column {column!r}"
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
    figures = [f"R-hat {summary.rhat:.3f}"] if math.isfinite(summary.rhat) else []
    if summary.ess > 0:
        figures.append(f"{summary.ess:.0f} effective samples")
    verdict = "yes" if summary.converged and summary.ok else "no"
    verdict += f" ({', '.join(figures)})" if figures else ""
    end = [*_scores(fit), ("converged", verdict), *(("WARNING", x) for x in summary.warnings)]
    first, last = (
        [
            textwrap.fill(
                _shown(x),
                100,
                initial_indent=f"{name:<15}",
                subsequent_indent=" " * 15,
                break_on_hyphens=False,
            )
            for name, x in rows
        ]
        for rows in (_rows(fit), end)
    )
    return "\n".join([*first, "", *(_table(fit, level) if summary.ok > 1 else []), "", *last])
