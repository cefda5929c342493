"""Versioned NPZ archives: arrays, and a JSON header that describes them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxsl._version import __version__
from jaxsl.io.numpy_files import load_numpy
from jaxsl.io.storage.writing import PathLike, replacing

# Raise it when the meaning of a stored field changes, and keep reading the older versions.
FORMAT_VERSION = 4


def write_archive(
    path: PathLike, kind: str, header: dict[str, Any], arrays: dict[str, Any]
) -> None:
    """Write arrays that `numpy.load` opens without pickle."""
    text = json.dumps({"kind": kind, "jaxsl": __version__, "arrays": list(arrays), **header})
    stored: dict[str, Any] = {name: np.asarray(array) for name, array in arrays.items()}
    with replacing(path) as file:
        np.savez(file, format_version=np.array(FORMAT_VERSION), header=np.array(text), **stored)


@contextlib.contextmanager
def opened_archive(
    path: PathLike, kind: str
) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """The header and the arrays of an archive of this kind. Faults in them name the file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            arrays = load_numpy(file)
        if not (isinstance(arrays, dict) and {"format_version", "header"} <= arrays.keys()):
            raise ValueError(f"it is not a {kind} saved by jaxsl, or it is damaged.")
        version = int(arrays.pop("format_version"))
        if version > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version}, and this jaxsl reads up to {FORMAT_VERSION}. "
                "Upgrade jaxsl."
            )
        header = json.loads(str(arrays.pop("header")))
        if header["kind"] != kind:
            raise ValueError(f"it holds a {header['kind']}, not a {kind}.")
        if lost := sorted(set(header.get("arrays", ())) - arrays.keys()):
            raise ValueError(f"it is damaged, and has lost its {', '.join(lost)}.")
        yield header, arrays
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path}: it is damaged ({error!r}).") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
