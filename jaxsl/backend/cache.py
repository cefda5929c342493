"""The name of a cached thing: a hash of all that could change it.

Traced programs and solved values as files. One that is damaged is simply made again.

`use_cache`: choosing the folder, and keeping it small and sound.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import stat
import sys
import uuid
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jaxlib
import numpy as np
import platformdirs
import scipy
from jax.experimental.compilation_cache import compilation_cache

from jaxsl import _source
from jaxsl.backend import compiling
from jaxsl.backend.compiling import Flat, Template, Value, flattened
from jaxsl.backend.hardware import platform


class ForeignError(Exception):
    """An argument cannot be stored, such as outside code, whose changes could not be seen."""


@functools.cache
def code_version() -> str:
    """A hash of the package's source, and of the versions of what it computes with."""
    versions = [sys.version, *(library.__version__ for library in (jax, jaxlib, eqx, np, scipy))]
    digest, root = hashlib.sha256(repr(versions).encode()), Path(__file__).parents[1]
    for path in sorted(root.rglob("*.py")):
        digest.update(f"{path.relative_to(root)}".encode() + path.read_bytes())
    return digest.hexdigest()


def source_is_unchanged() -> bool:
    """Whether the files are still those of the code that is running."""
    try:
        return _source.source_files() == _source.AT_IMPORT
    except OSError:
        return False


def _name(code: Any) -> str:
    name = f"{code.__module__}.{code.__qualname__}"
    if not name.startswith(("jaxsl.", "jax.numpy.")) or "<" in name:
        raise ForeignError
    return name


def _described(x: Any, numbers: bool) -> Any:
    if eqx.is_array(x):
        if numbers and isinstance(x, jax.Array) and len(x.sharding.device_set) > 1:
            raise ForeignError
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) and str(x.dtype) != "key<fry>":
            raise ForeignError  # `jax.export` cannot write every kind of key
        weak = isinstance(x, jax.Array) and jax.typeof(x).weak_type
        return str(x.dtype), x.shape, weak, numbers and np.asarray(x).tobytes()
    if x is None or type(x) in (bool, int, float, str):
        return x
    if isinstance(x, type):
        return _name(x)
    if type(x) is dict:
        return {name: _described(item, numbers) for name, item in sorted(x.items())}
    kind = type(x).__name__ if type(x) in (tuple, list) else _name(type(x))
    if not isinstance(x, tuple | list | eqx.Module):
        raise ForeignError
    return kind, [_described(y, numbers) for y in ([vars(x)] if isinstance(x, eqx.Module) else x)]


def key_of(function: Any, arguments: Any, numbers: bool) -> str:
    """For a call with arguments of these types and shapes; with `numbers`, of these values."""
    settings = {name: x for name, x in jax.config.values.items() if "cache" not in name}
    machine = platform(), [device.platform for device in jax.devices()]
    call = _name(function), _described(arguments, numbers)
    return hashlib.sha256(repr((code_version(), settings, machine, call)).encode()).hexdigest()


def _exported(flat: Flat, *arrays: list[Any]) -> tuple[bytes, Any]:
    """The program, and its result with `...` in the place of each array."""
    results = []

    def plain(*arrays: list[Any]) -> list[Any]:
        template, found = flat(*arrays)
        results.append(template.filled([...] * len(found)))
        return found

    plain.__name__ = flat.__name__
    target = "cpu" if platform() == "cpu" else jax.export.default_export_platform()
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type), arrays
    )
    program = jax.export.export(jax.jit(plain), platforms=[target])(*shapes)
    return bytes(program.serialize()), results[0]


class Files:
    """A `Store` in a folder, which holds code that will be run and so must be the user's own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _kept(self, key: str, make: Callable[[], Value]) -> Value:
        if not source_is_unchanged():
            return make()
        path = self.folder / f"{key}.jaxsl"
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(key.encode() + content[32:]).digest() == content[:32]:
                return pickle.loads(content[32:])
        made, scratch = make(), path.with_name(f"{uuid.uuid4().hex}.jaxsl")
        if not source_is_unchanged():  # `make` may have imported some of the new code
            return made
        with contextlib.suppress(OSError):
            content = pickle.dumps(made)
            scratch.write_bytes(hashlib.sha256(key.encode() + content).digest() + content)
            scratch.replace(path)
        return made

    def value(self, function: Any, arguments: Any, compute: Callable[[], Value]) -> Value:
        try:
            key = key_of(function, arguments, numbers=True)
        except ForeignError:
            return compute()
        return self._kept(key, compute)

    def program(self, function: Any, arguments: Any, flat: Flat) -> Flat:
        # A stored program pins its results to one device, and a mesh would then refuse them.
        if jax.device_count(platform()) > 1:
            return flat
        try:
            key = key_of(function, arguments, numbers=False)
        except ForeignError:
            return flat

        def stored(*arrays: list[Any]) -> tuple[Template, list[Any]]:
            serialized, result = self._kept(key, lambda: _exported(flat, *arrays))
            program = jax.export.deserialize(bytearray(serialized))
            return flattened(result)[0], program.call(*arrays)

        return stored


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
