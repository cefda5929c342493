"""Writing a file whole or not at all, with one writer at a time."""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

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
