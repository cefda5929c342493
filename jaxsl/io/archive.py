"""Writing a file whole or not at all, with one writer at a time.

Versioned NPZ archives: arrays, and a JSON header that describes them.
"""

import contextlib
import glob
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxsl._version import __version__
from jaxsl.io.files import load_numpy

PathLike = str | os.PathLike[str]


def _beside(path: PathLike, ending: str) -> Path:
    """A hidden file in the same folder."""
    target = Path(path).expanduser().resolve()
    return target.with_name(f".{target.name[:100]}.{ending}")


def _scratch(path: PathLike) -> Path:
    return _beside(path, f"{uuid.uuid4().hex[:8]}.part")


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
        probe.unlink(missing_ok=True)
    except FileNotFoundError as error:
        raise OSError(f"Cannot write {path}: no file can be made in {target.parent}.") from error
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error


@contextlib.contextmanager
def _locked(marker: Path) -> Iterator[None]:
    """Hold a lock on this file, which is deleted afterwards. A holder may ask again."""
    import filelock

    lock = filelock.FileLock(marker, timeout=0, is_singleton=True)
    lock.acquire()
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with contextlib.suppress(OSError):
                marker.unlink()
        lock.release()


def _has_locks(path: PathLike) -> bool:
    """Return whether the file system of `path` has locks, by trying one that nobody else holds."""
    scratch = _scratch(path)
    try:
        with _locked(scratch):
            return True
    except (OSError, NotImplementedError):
        return False
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def reserved(path: PathLike | None) -> Iterator[None]:
    """Be the only writer of `path`, if there is one, or fail at once. A holder may ask again.

    Some file systems of clusters have no locks. A second writer then goes unnoticed, but each
    still replaces the file whole.
    """
    with contextlib.ExitStack() as held:
        if path is not None:
            check_writable(path)
        if path is not None and _has_locks(path):
            try:
                held.enter_context(_locked(_beside(path, "lock")))
            except TimeoutError:
                raise OSError(f"Cannot write {path}: another run is writing it.") from None
            for left in glob.glob(f"{glob.escape(str(_beside(path, '')))}{'[0-9a-f]' * 8}.part"):
                Path(left).unlink(missing_ok=True)  # by a writer that was killed
        yield


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is written whole."""
    with reserved(path):
        scratch = _scratch(path)
        try:
            with scratch.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(Path(path).expanduser().resolve())
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
        finally:
            scratch.unlink(missing_ok=True)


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
