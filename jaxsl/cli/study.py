"""The command `jaxsl study`."""

import contextlib
import typing
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

import jaxsl
from jaxsl.catalog import METHODS
from jaxsl.cli.instance import Entries, key_of
from jaxsl.cli.options import (
    AsJson,
    Covariance,
    DeviceFlags,
    ModelFlags,
    TeacherFlags,
    choices,
    numbers_in,
    option,
)
from jaxsl.cli.output import finish
from jaxsl.cli.plot import figure_file
from jaxsl.cli.theory import Varied

if typing.TYPE_CHECKING:
    import pandas as pd

# The printed table has the means of these columns.
_MEANS = "solved_share", "overlap", "generalization_error", "bayes_error", "training_loss"
_METHODS = "auto", *METHODS, "mode"
StudyMethod: TypeAlias = choices("StudyMethod", _METHODS)  # type: ignore[valid-type]


def _sizes(texts: list[str]) -> list[float]:
    """Return the sizes in the texts of `--n`. `study` refuses any that is not whole."""
    return [int(x) if x.is_integer() else x for x in numbers_in("n", " ".join(texts))]


def _text(frame: "pd.DataFrame", axes: list[str]) -> str:
    """Return a table of the means at each point, with the counts of warnings and failures."""
    names = [x for name in _MEANS for x in (name, f"predicted_{name}") if x in frame]
    flagged = frame.assign(warned=frame.warnings != "", failed=frame.error != "")
    points = flagged.groupby(axes)
    table = (
        points[names]
        .mean()
        .dropna(axis=1, how="all")
        .join(points[["converged", "warned", "failed"]].sum())
    )
    lines = [table.reset_index().to_string(index=False, float_format="{:.4g}".format)]
    for name in ("warnings", "error"):
        lines += [
            f"first of the {name.rstrip('s')}s: {x}" for x in frame[name][frame[name] != ""][:1]
        ]
    return "\n".join(lines)


def study(
    *,
    model: ModelFlags,
    n: Annotated[list[str], option("Grid", "The sizes, with commas between.")],
    alpha: Annotated[list[str], option("Grid", "The loads, with commas between.")],
    parameter: Annotated[
        Varied | None, option("Grid", "A number of the model to sweep too.")
    ] = None,
    at: Annotated[list[str] | None, option("Grid", "Its values, with commas between.")] = None,
    instances: Annotated[int, option("Grid", "The number of instances at each point.")] = 8,
    labels: TeacherFlags,
    entries: Annotated[Entries, option("Random instance", "Gaussian, or ±1.")] = Entries.gaussian,
    variance: Covariance = None,
    chains: Annotated[int, option("Run", "Independent samples of each instance.")] = 32,
    seed: Annotated[int, option("Run", "Seeds the whole study.")] = 0,
    method: Annotated[
        StudyMethod, option("Run", "A method of jaxsl sample, or mode to train instead.")
    ] = StudyMethod.auto,
    effort: Annotated[float, option("Run", "Multiplies the steps: slower, less biased.")] = 1.0,
    refine: Annotated[int | None, option("Run", "The least exact moves; 0 for none.")] = None,
    where: DeviceFlags,
    theory: Annotated[bool, option("Output", "Compare with the replica prediction.")] = True,
    out: Annotated[
        Path | None, option("Output", "Keep the rows in this file, and resume from it.")
    ] = None,
    csv: Annotated[Path | None, option("Output", "Write the rows as a table.")] = None,
    plot: Annotated[Path | None, option("Output", "Draw a column into this image.")] = None,
    column: Annotated[str, option("Output", "The column that is drawn.")] = "overlap",
    as_json: AsJson = False,
    progress: Annotated[
        bool | None, option("Output", "Show a bar; by default for long runs.")
    ] = None,
) -> None:
    """Sample random instances over sizes and loads, beside the theory."""
    from jaxsl.io.archive import replacing, reserved
    from jaxsl.studies.execution import COLUMNS, MODE_FIELDS

    if (parameter is None) != (at is None):
        raise ValueError("--parameter and --at go together.")
    if where.pattern_shards is not None:
        raise ValueError(
            "A study gives each device whole instances, so it has no --pattern-shards."
        )
    files = [x.expanduser().resolve() for x in (out, csv, plot) if x]
    if len(set(files)) < len(files):
        raise ValueError("Two of --out, --csv and --plot are the same file.")
    columns = MODE_FIELDS if method.value == "mode" else COLUMNS
    column = columns[0] if method.value == "mode" and column == "overlap" else column
    if column not in columns:
        raise ValueError(f"--column must be one of {', '.join(columns)}, not {column!r}.")
    sweep = {} if parameter is None else {parameter.value: numbers_in("at", " ".join(at or ()))}

    def model_of(**given: float) -> "jaxsl.Model":
        return model.along(*given)(*given.values()) if given else model.build()

    leads = where.join()
    with contextlib.ExitStack() as stack:
        stack.enter_context(reserved(csv if leads else None))
        ax = stack.enter_context(figure_file(plot, "--plot")) if plot and leads else None
        frame = jaxsl.study(
            key_of(seed),
            model_of if sweep else model_of(),
            _sizes(n),
            numbers_in("alpha", " ".join(alpha)),
            instances=instances,
            chains=chains,
            teacher=(lambda **given: labels.build(model_of(**given)))
            if sweep
            else labels.build(model_of()),
            covariance=variance,
            sweep=sweep,
            entries=entries.value,
            theory=theory,
            out=out,
            devices=where.devices,
            progress=progress,
            method=method.value,
            effort=effort,
            refine=refine,
        )
        if not leads:
            raise typer.Exit
        if csv:
            with replacing(csv) as file:
                frame.to_csv(file, index=False)
        if ax is not None:
            jaxsl.plots.study(frame, column, ax=ax)
    text, fields = _text(frame, ["n", "alpha", *sweep]), {"rows": frame.to_dict("records")}
    finish(text, fields, as_json, bool((frame.error == "").all()))
