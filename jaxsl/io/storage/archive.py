"""Versioned NPZ archives: arrays and a JSON header, written atomically."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxsl._version import __version__
from jaxsl.io.numpy_files import load_numpy

# Raise it when the meaning of a stored field changes, and keep reading the older versions.
FORMAT_VERSION = 2
PathLike = str | os.PathLike[str]


def _scratch(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.part")


def check_writable(path: PathLike) -> None:
    """Fail now, and not after a long run, if `path` cannot be written."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device, not a file.")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(f"Cannot write {path}: the file is read-only.")
    probe = _scratch(target)
    try:
        probe.touch()
        probe.unlink()
    except FileNotFoundError as error:
        raise OSError(f"Cannot write {path}: no file can be made in {target.parent}.") from error
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is written whole."""
    check_writable(path)
    target = Path(path).expanduser().resolve()
    scratch = _scratch(target)
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_archive(
    path: PathLike, kind: str, header: dict[str, Any], arrays: dict[str, Any]
) -> None:
    """Write arrays that `numpy.load` opens without pickle, with a header that describes them."""
    text = json.dumps({"kind": kind, "jaxsl": __version__, **header})
    stored: dict[str, Any] = {name: np.asarray(array) for name, array in arrays.items()}
    with replacing(path) as file:
        np.savez(file, format_version=np.array(FORMAT_VERSION), header=np.array(text), **stored)


def read_archive(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of an archive of this kind."""
    try:
        arrays = load_numpy(Path(path).expanduser())
        if not (isinstance(arrays, dict) and {"format_version", "header"} <= arrays.keys()):
            raise ValueError(f"it is not a {kind} saved by jaxsl.")
        version = int(arrays.pop("format_version"))
        if version > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version}, and this jaxsl reads up to {FORMAT_VERSION}. "
                "Upgrade jaxsl."
            )
        header = json.loads(str(arrays.pop("header")))
        if header["kind"] != kind:
            raise ValueError(f"it holds a {header['kind']}, not a {kind}.")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return header, arrays
