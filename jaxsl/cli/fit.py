"""`jaxsl fit`."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxsl
from jaxsl.catalog import CHANNELS, FACTORS, PRIORS
from jaxsl.cli.instance import Offsets, key_of, with_offsets
from jaxsl.cli.options import (
    AsJson,
    ChannelName,
    PriorName,
    argument_flags,
    built_from,
    choices,
    option,
    with_flag_groups,
)
from jaxsl.cli.output import finish, refuse_overwriting
from jaxsl.cli.plot import figure_file
from jaxsl.cli.reading import TableFlags

_OF_PRIOR, _OF_FACTOR = (
    {name: flag for name, flag in argument_flags(parts).items() if name != "scale"}
    for parts in (PRIORS, FACTORS | CHANNELS)
)
# Ordered classes are numbered from 0 up to this.
_MOST_CLASSES = 1000


@dataclasses.dataclass(frozen=True)
class _FitChoice:
    """A model, of which the evidence chooses what is left open."""

    factor: Annotated[
        choices("FactorName", FACTORS) | None,  # type: ignore[valid-type]
        option("Model", "For two classes; logistic by default."),
    ] = None
    channel: Annotated[ChannelName | None, option("Model", "For numbers; linear by default.")] = (
        None
    )
    prior: Annotated[PriorName, option("Model", "That of a weight.")] = PriorName.gaussian
    scale: Annotated[
        float | None,
        option("Model", "Of a standardized coefficient. By default the evidence chooses it."),
    ] = None

    def _given(self, names: Any) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def built_prior(self) -> "jaxsl.Prior":
        return built_from(
            PRIORS[self.prior].load(), f"--prior {self.prior}", self._given(_OF_PRIOR)
        )

    @property
    def wants_targets(self) -> bool | None:
        if self.factor and self.channel:
            raise ValueError("--channel takes the place of a factor. Give only one of them.")
        return True if self.channel else False if self.factor else None

    def likelihood(self, targets: Any) -> tuple["jaxsl.Factor | jaxsl.Channel", list[str]]:
        """With the names of its numbers that are left to the evidence."""
        given = self._given(_OF_FACTOR)
        if targets is None:
            name = self.factor or "logistic"
            return built_from(FACTORS[name].load(), f"--factor {name}", given), []
        name = self.channel or ("linear" if targets.ndim == 1 else "between")
        # The noise of ordered classes is only their unit.
        free = "cuts" if "cuts" in CHANNELS[name].arguments else "noise"
        chosen = [free] if free in CHANNELS[name].arguments and given[free] is None else []
        if chosen:
            cuts = range(int(min(max(targets.max(), 1), _MOST_CLASSES)))
            given[free] = ",".join(map(str, cuts)) if free == "cuts" else 1.0
        return built_from(CHANNELS[name].load(), f"--channel {name}", given), chosen


if TYPE_CHECKING:
    FitFlags = _FitChoice
else:
    FitFlags = dataclasses.make_dataclass(
        "FitFlags", (_OF_PRIOR | _OF_FACTOR).values(), bases=(_FitChoice,), frozen=True
    )


def _fields(found: "jaxsl.Fit", level: float) -> dict[str, Any]:
    from jaxsl.report.fit import kind_of

    summary, layout = found.summary(), found.instance.layout
    rows = found.coefficients(level).reset_index().to_dict("records") if summary.ok > 1 else []
    own = "scale", "chosen", "log_evidence", "leave_one_out", "leave_one_out_error"
    of_table = "label_column", "classes", "rows_dropped", "cells_filled"
    of_run = "m", "converged", "rhat", "ess", "notes", "warnings"
    return (
        {"kind": kind_of(found), "model": summary.model, "coefficients": rows, "level": level}
        | {name: getattr(found, name) for name in own}
        | {name: getattr(found.model.factor, name, None) for name in ("noise", "cuts")}
        | {name: getattr(layout, name) for name in of_table}
        | {name: getattr(summary, name) for name in of_run}
        | {"converged": summary.converged and summary.ok > 1}
    )


@with_flag_groups
def fit(
    *,
    file: Annotated[Path, typer.Argument(help="A table: CSV, xlsx, ARFF, LIBSVM, Parquet, ….")],
    model: FitFlags,
    reading: TableFlags,
    offsets: Offsets = None,
    intercept: Annotated[bool, option("Model", "Without one, no column is centred.")] = True,
    chains: Annotated[int, option("Run", "Of exact moves.")] = 64,
    draws: Annotated[int, option("Run", "That each keeps.")] = 32,
    seed: Annotated[int, option("Run", "Seeds the chains.")] = 0,
    level: Annotated[float, option("Output", "What the intervals hold.")] = 0.95,
    out: Annotated[Path | None, option("Output", "Save the fit, for `jaxsl predict`.")] = None,
    plot: Annotated[Path | None, option("Output", "Draw the intervals into this image.")] = None,
    as_json: AsJson = False,
    progress: Annotated[bool | None, option("Output", "By default, for long runs.")] = None,
) -> None:
    """Fit a regression to a table, and print its coefficients with their intervals."""
    from jaxsl.models.parameters import tail_share
    from jaxsl.report.fit import fit_text

    tail_share(level)
    for written in (out, plot):
        refuse_overwriting(written, file, offsets)
    if out is not None and plot is not None and out.resolve() == plot.resolve():
        raise ValueError("--out and --plot are the same file.")
    with contextlib.ExitStack() as stack:
        ax = None if plot is None else stack.enter_context(figure_file(plot, "--plot"))
        key, prior = key_of(seed), model.built_prior()
        raw = reading.read(file, targets=model.wants_targets, labeled="required")
        likelihood, chosen = model.likelihood(raw.targets)
        options: dict[str, Any] = {"chains": chains, "draws": draws, "progress": progress}
        options |= {"prior": prior, "scale": model.scale, "choose": chosen, "intercept": intercept}
        found = jaxsl.fit(key, with_offsets(raw, offsets, reading.decimal), likelihood, **options)
        if not as_json:  # first, so that a full disk loses nothing
            print(fit_text(found, level), flush=True)
        if out is not None:
            found.save(out)
        if ax is not None:
            jaxsl.plots.coefficients(found, level, ax=ax)
    fields = _fields(found, level)
    fields |= {"seed": seed, "out": None if out is None else str(out)}
    for warning in fields["warnings"] if as_json else ():
        print(f"warning: {warning}", file=sys.stderr)
    finish("", fields, as_json, fields["converged"])
