"""`use_cache`: choosing the folder, and keeping it small and sound."""

import contextlib
import os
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


def _tidy(folder: Path, own: bool) -> None:
    """JAX never replaces a damaged entry, so those that changed since the last look are tested."""
    stamp = folder / "checked.stamp"
    since = stamp.stat().st_mtime if stamp.exists() else 0.0
    stamp.touch()
    entries = {
        path: path.stat() for path in folder.iterdir() if path.name.endswith(("-cache", ".jaxsl"))
    }
    total = 0
    for path, about in sorted(entries.items(), key=lambda entry: -entry[1].st_atime):
        packed = path.suffix != ".jaxsl"
        total += about.st_size * (own or not packed)
        damaged = packed and about.st_ctime >= since and not _is_whole(path.read_bytes())
        if damaged or (total > _MOST_BYTES and (own or not packed)):
            path.unlink()


def use_cache(folder: str | os.PathLike[str] | None = None) -> Path | None:
    """Keep traced and compiled programs, and solved thresholds, for later processes.

    The command does this by itself. Nothing is traced from the cache for a prior or a factor of
    your own, since a change to its code could not be seen.

    Args:
        folder: by default JAX's own cache folder if one is set, and else the user's. It holds
            code that will be run, so no one else should be able to write to it.

    Returns:
        The folder, or None if there is none that can be written, or JAX's cache is turned off.
    """
    given = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    chosen = os.fspath(folder or given or platformdirs.user_cache_dir("jaxsl"))
    if "://" in chosen or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return None
    path = Path(chosen).expanduser()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    if not os.access(path, os.W_OK):
        return None
    with contextlib.suppress(OSError):  # another process may be tidying too
        _tidy(path, own=chosen != given)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if chosen != given:
        jax.config.update("jax_compilation_cache_dir", str(path))
        compilation_cache.reset_cache()
    if getattr(compiling.store, "folder", None) != path:
        compiling.store = Files(path)
    return path
