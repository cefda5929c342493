"""`jaxsl predict`."""

import io
import math
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

import jaxsl
from jaxsl.cli.instance import Offsets, read_offsets
from jaxsl.cli.options import AsJson, option, with_flag_groups
from jaxsl.cli.output import finish, refuse_overwriting
from jaxsl.cli.reading import DialectFlags
from jaxsl.io.storage.writing import replacing

# What a spreadsheet would run as a formula: not a plain number, and it starts like one.
_FORMULA = re.compile(r"(?![+-]?\d*\.?\d+([eE][+-]?\d+)?\Z)\s*[=+\-@＝＋－＠]")


def _field(text: str) -> str:
    """As a cell of CSV that stays text, whichever separator a spreadsheet expects."""
    text = f"'{text}" if _FORMULA.match(text) else text
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[",;\t\r\n]', text) else text


@with_flag_groups
def predict(
    *,
    run: Annotated[Path, typer.Argument(help="A file from `jaxsl sample --out`.")],
    file: Annotated[Path, typer.Argument(help="New patterns, raw, with or without labels.")],
    reading: DialectFlags,
    offsets: Offsets = None,
    out: Annotated[Path | None, option("Output", "Write the CSV to this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Label new patterns by the vote of a run's samples, and print CSV."""
    refuse_overwriting(out, run, file, offsets)
    given = None if offsets is None else read_offsets(offsets, reading.decimal)
    vote = jaxsl.load_result(run).predict(file, offsets=given, **reading.dialect())
    cells = {name: _field(str(name)) for name in set(vote.classes.tolist())}
    columns = {"probability": vote.probability, "error": vote.error, "predictive": vote.predictive}
    rows = zip(vote.classes.tolist(), *(x.round(6).tolist() for x in columns.values()), strict=True)
    lines = (",".join([cells[name], *map(str, numbers)]) for name, *numbers in rows)
    text = "\n".join([",".join(["class", *columns]), *lines])
    if out is not None:
        with replacing(out) as written:  # a spreadsheet needs the mark to see that it is UTF-8
            written.write(f"{text}\n".encode("utf-8" if text.isascii() else "utf-8-sig"))
    elif isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding
        if text.encode(encoding, "replace").decode(encoding) != text:  # it lacks their letters
            sys.stdout.reconfigure(encoding="utf-8")
    if not (as_json or math.isnan(vote.accuracy)):
        typer.echo(f"accuracy {vote.accuracy:.4f}", err=True)
    finish(text if out is None else f"wrote {out}", vars(vote), as_json, success=True)
