"""What the commands print, and how they end."""

import functools
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import typer

from jaxsl.backend.memory import device_memory

FAILED, BAD_INPUT = 1, 2


def _plain(value: Any) -> Any:
    """JSON has no NaN, infinity or arrays."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def refuse_overwriting(out: Path | None, *inputs: Path | None) -> None:
    """Raise ValueError if the output is one of the inputs."""
    for file in filter(None, inputs):
        if out and out.expanduser().exists() and out.expanduser().samefile(file.expanduser()):
            raise ValueError(f"--out {out} is the input file, which would be lost.")


def finish(
    text: str, fields: dict[str, Any], as_json: bool, success: bool, error: str | None = None
) -> NoReturn:
    """Print the answer, and exit with 0 or 1; or with 2, after an error that came with it."""
    fields = fields | {"error": error} if error else fields
    if as_json or text:
        print(json.dumps(_plain(fields), allow_nan=False) if as_json else text)
    if error:
        print(f"error: {error}", file=sys.stderr)
    raise typer.Exit(BAD_INPUT if error else 0 if success else FAILED)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turn bad input into one line on standard error, and exit status 2."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            with device_memory():
                command(**options)
        except (ValueError, OSError, MemoryError) as error:
            message = str(error) or "there is not enough memory."
            if isinstance(error, OSError) and error.filename:
                message = f"{error.filename}: {error.strerror}."
            print(f"error: {message}", file=sys.stderr)
            if options.get("as_json"):
                print(json.dumps({"error": message}))
            raise typer.Exit(BAD_INPUT) from None

    return run
