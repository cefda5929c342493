"""`use_cache`: choosing the folder, and keeping it small and sound."""

import contextlib
import os
import re
import stat
import warnings
import zlib
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from jaxsl.io.cache.store import Files
from jaxsl.numerics import compiling

# Past this many bytes, the entries that were read longest ago are dropped.
_MOST_BYTES = 1_000_000_000
# In a folder that others chose, and may share, jaxsl keeps to this one inside it.
_OWN_FOLDER = "jaxsl.programs"
_ENTRY = re.compile(r"[0-9a-f]{32,64}\.jaxsl|.+-[0-9a-f]{64}-cache")
# JAX's defaults, which would keep few of these programs, and the values that keep them all.
_THRESHOLDS = {
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0),
    "jax_persistent_cache_min_entry_size_bytes": (0, -1),
}
_ZSTD = b"\x28\xb5\x2f\xfd"


def _is_whole(content: bytes) -> bool:
    """Whether one of JAX's entries unpacks, by zlib or, where that is installed, by zstd."""
    try:
        if content.startswith(_ZSTD):
            from jax._src.compilation_cache import decompress_executable

            return bool(decompress_executable(content))
        return bool(zlib.decompress(content))
    except Exception:
        return False


def _tidy(folder: Path) -> None:
    """JAX never replaces a damaged entry, so those that changed since the last look are tested."""
    stamp = folder / "checked.stamp"
    since = stamp.stat().st_mtime if stamp.exists() else 0.0
    stamp.touch()
    entries = {path: path.stat() for path in folder.iterdir() if _ENTRY.fullmatch(path.name)}
    total = 0
    for path, about in sorted(entries.items(), key=lambda entry: -entry[1].st_atime):
        total += about.st_size
        suspect = path.suffix != ".jaxsl" and about.st_ctime >= since
        if total > _MOST_BYTES or (suspect and not _is_whole(path.read_bytes())):
            path.unlink()


def _is_private(folder: Path) -> bool:
    """Make it if need be, and say whether this user alone can write to it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        about = folder.stat()
    except OSError:
        return False
    shared = about.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    foreign = os.name == "posix" and (shared or about.st_uid != os.geteuid())
    return os.access(folder, os.W_OK) and not foreign


def use_cache(folder: str | os.PathLike[str] | None = None) -> Path | None:
    """Keep traced and compiled programs, and solved thresholds, for later processes.

    The command does this by itself. Nothing is traced from the cache for a prior or a factor of
    your own, since a change to its code could not be seen.

    Args:
        folder: by default JAX's own cache folder if one is set, and else the user's. It holds
            code that will be run, so it is not used if anyone else can write to it.

    Returns:
        The folder, or None if there is none that is safe to use, JAX's cache is turned off, or
        this process is one of several.
    """
    given = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    usual = platformdirs.user_cache_dir("jaxsl")
    chosen = os.fspath(folder or given or usual)
    if "://" in chosen or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return None
    if jax.distributed.is_initialized():  # only process 0 would write it, and the others wait
        return None
    path = Path(chosen).expanduser()
    own = path if chosen == usual or path.name == _OWN_FOLDER else path / _OWN_FOLDER
    if not (_is_private(path) and _is_private(own)):
        return None
    with contextlib.suppress(OSError):  # another process may be tidying too
        _tidy(own)
    for name, (default, wanted) in _THRESHOLDS.items():
        if name.upper() not in os.environ and getattr(jax.config, name) == default:
            jax.config.update(name, wanted)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if chosen != given:
        jax.config.update("jax_compilation_cache_dir", str(own))
        compilation_cache.reset_cache()
    if getattr(compiling.store, "folder", None) != own:
        compiling.store = Files(own)
    return path
