"""Write files safely, and store arrays in versioned NPZ archives.

A file is replaced whole or not at all, by one writer at a time. An archive holds arrays and a JSON
header that describes them.
"""

import contextlib
import glob
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from jaxsl import __version__

PathLike = str | os.PathLike[str]

# Raise this when the meaning of a stored field changes, and keep reading the older versions.
FORMAT_VERSION = 4


def _beside(path: PathLike, ending: str) -> Path:
    """Return the path of a hidden file that is named after `path`, in the same folder."""
    target = Path(path).expanduser().resolve()
    return target.with_name(f".{target.name[:100]}.{ending}")


def _scratch(path: PathLike) -> Path:
    """Return a new path for a temporary file, which can later be renamed to `path`."""
    return _beside(path, f"{uuid.uuid4().hex[:8]}.part")


def check_writable(path: PathLike) -> None:
    """Raise OSError if `path` cannot be written, so that a long run does not find out too late."""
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
    """Hold a reentrant lock on the file `marker`, and delete that file afterwards."""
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
    """Be the only writer of `path`, or raise OSError at once if it has another writer.

    The reservation is reentrant, and does nothing if `path` is None.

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
            # Delete the temporary files of writers that were killed.
            for left in glob.glob(f"{glob.escape(str(_beside(path, '')))}{'[0-9a-f]' * 8}.part"):
                Path(left).unlink(missing_ok=True)
        yield


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield an open file that replaces `path` only once it has been written whole."""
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


def write_archive(
    path: PathLike, kind: str, header: Mapping[str, object], arrays: Mapping[str, ArrayLike]
) -> None:
    """Write an archive of this kind, such as a run, which `numpy.load` opens without pickle."""
    text = json.dumps({"kind": kind, "jaxsl": __version__, "arrays": list(arrays), **header})
    stored: dict[str, Any] = {name: np.asarray(array) for name, array in arrays.items()}
    with replacing(path) as file:
        np.savez(file, format_version=np.array(FORMAT_VERSION), header=np.array(text), **stored)


@contextlib.contextmanager
def opened_archive(
    path: PathLike, kind: str
) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """Yield the header and the arrays of an archive of this kind.

    If the `with` block finds a field missing or wrong, its error becomes a ValueError that names
    the file.
    """
    from jaxsl.io.files import load_numpy  # It imports JAX, which `jaxsl --help` must not.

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
