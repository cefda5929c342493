"""Print a command's answer, as text or as JSON, and end with the right exit status."""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import typer

FAILED, BAD_INPUT = 1, 2


def _for_json(value: object) -> object:
    """Return a value with arrays as lists, NaN as None, and infinities as strings."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _for_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def refuse_overwriting(out: Path | None, *inputs: Path | None) -> None:
    """Raise ValueError if the output is one of the inputs."""
    for file in filter(None, inputs):
        if out and out.expanduser().exists() and out.expanduser().samefile(file.expanduser()):
            raise ValueError(f"--out {out} is the input file, which would be lost.")


def finish(
    text: str, fields: Mapping[str, object], as_json: bool, success: bool, error: str | None = None
) -> NoReturn:
    """Print the `text`, or the `fields` as JSON, and exit.

    The status is 0 on success and 1 otherwise. If an `error` came with the answer, it is printed
    too, and the status is 2.
    """
    fields = {**fields, "error": error} if error else fields
    if as_json or text:
        print(json.dumps(_for_json(fields), allow_nan=False) if as_json else text)
    if error:
        print(f"error: {error}", file=sys.stderr)
    raise typer.Exit(BAD_INPUT if error else 0 if success else FAILED)
