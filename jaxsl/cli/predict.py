"""`jaxsl predict`."""

import io
import math
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import jaxsl
from jaxsl.cli.instance import Offsets, read_offsets
from jaxsl.cli.options import AsJson, option, with_flag_groups
from jaxsl.cli.output import finish, refuse_overwriting
from jaxsl.cli.reading import DialectFlags
from jaxsl.io.storage.writing import replacing

if TYPE_CHECKING:
    from jaxsl.runs.forecast import Forecast
    from jaxsl.runs.vote import Vote

# What a spreadsheet would run as a formula: not a plain number, and it starts like one.
_FORMULA = re.compile(r"(?![+-]?\d*\.?\d+([eE][+-]?\d+)?\Z)\s*[=+\-@＝＋－＠]")


def _field(text: str) -> str:
    """As a cell of CSV that stays text, whichever separator a spreadsheet expects."""
    text = f"'{text}" if _FORMULA.match(text) else text
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[",;\t\r\n]', text) else text


def _of_vote(vote: "Vote") -> dict[str, list[str]]:
    cells = {name: _field(str(name)) for name in set(vote.classes.tolist())}
    numbers = {"probability": vote.probability, "error": vote.error, "predictive": vote.predictive}
    shown = {name: list(map(str, x.round(6).tolist())) for name, x in numbers.items()}
    return {"class": [cells[name] for name in vote.classes.tolist()]} | shown


def _of_forecast(forecast: "Forecast") -> dict[str, list[str]]:
    numbers = {name: getattr(forecast, name) for name in ("mean", "sd", "low", "high", "error")}
    if forecast.classes is not None and forecast.probabilities is not None:
        names = (
            _field(f"probability_{x if isinstance(x, str) else f'{x:g}'}") for x in forecast.classes
        )
        numbers |= dict(zip(names, forecast.probabilities.T, strict=True))
    return {name: [f"{x:.9g}" for x in column] for name, column in numbers.items()}


@with_flag_groups
def predict(
    *,
    run: Annotated[Path, typer.Argument(help="A file from `jaxsl fit --out` or `sample --out`.")],
    file: Annotated[Path, typer.Argument(help="New patterns, raw, with or without labels.")],
    reading: DialectFlags,
    offsets: Offsets = None,
    out: Annotated[Path | None, option("Output", "Write the CSV to this file.")] = None,
    level: Annotated[float, option("Output", "What the intervals of targets hold.")] = 0.95,
    as_json: AsJson = False,
) -> None:
    """Predict the labels or the targets of new patterns from a run's samples, and print CSV."""
    from jaxsl.runs.vote import Vote

    refuse_overwriting(out, run, file, offsets)
    given = None if offsets is None else read_offsets(offsets, reading.decimal)
    found = jaxsl.load_result(run).predict(file, offsets=given, level=level, **reading.dialect())
    columns = _of_vote(found) if isinstance(found, Vote) else _of_forecast(found)
    score = (
        ("accuracy", found.accuracy) if isinstance(found, Vote) else ("residual", found.residual)
    )
    text = "\n".join(map(",".join, [columns, *zip(*columns.values(), strict=True)]))
    if out is not None:
        with replacing(out) as written:  # a spreadsheet needs the mark to see that it is UTF-8
            written.write(f"{text}\n".encode("utf-8" if text.isascii() else "utf-8-sig"))
    elif isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding
        if text.encode(encoding, "replace").decode(encoding) != text:  # it lacks their letters
            sys.stdout.reconfigure(encoding="utf-8")
    if not (as_json or math.isnan(score[1])):
        typer.echo(f"{score[0]} {score[1]:{'.4f' if isinstance(found, Vote) else '.4g'}}", err=True)
    finish(text if out is None else f"wrote {out}", vars(found), as_json, success=True)
