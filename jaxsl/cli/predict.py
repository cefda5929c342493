"""`jaxsl predict`."""

import csv
import io
import math
from pathlib import Path
from typing import Annotated

import typer

import jaxsl
from jaxsl.cli.options import AsJson
from jaxsl.cli.output import finish


def predict(
    run: Annotated[Path, typer.Argument(help="A file from `jaxsl sample --out`.")],
    file: Annotated[Path, typer.Argument(help="New patterns, raw, with or without labels.")],
    as_json: AsJson = False,
) -> None:
    """Label new patterns by the vote of a run's samples, and print CSV."""
    vote = jaxsl.load_result(run).predict(file)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("class", "probability", "error"))
    writer.writerows(zip(vote.classes, vote.probability.round(6), vote.error.round(6), strict=True))
    if not (as_json or math.isnan(vote.accuracy)):
        typer.echo(f"accuracy {vote.accuracy:.4f}", err=True)
    finish(text.getvalue().rstrip(), vars(vote), as_json, success=True)
