"""`use_cache`, which keeps work on disk so that a repeated command does not do it again.

JAX's own cache keeps compiled programs, but it finds one only after the function has been traced
again, and tracing is most of what a repeated command would still wait for. So `Files` also keeps
the traced programs, through `jax.export`, and the values that the theory has solved. An entry is
named by a hash of all that could change it, and a damaged entry is made again.
"""

import contextlib
import functools
import hashlib
import importlib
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
from typing import TypeVar

import equinox as eqx
import jax
import jaxlib
import numpy as np
import platformdirs
import scipy
from jax.experimental.compilation_cache import compilation_cache
from jaxtyping import Array, PyTree

import jaxsl
from jaxsl.backend.hardware import platform

Value = TypeVar("Value")

# Past this many bytes, the entries that were read longest ago are dropped.
_MOST_BYTES = 1_000_000_000
# In a folder that the user chose, and may share with other programs, jaxsl keeps to this subfolder.
_OWN_FOLDER = "jaxsl.programs"
# These are the names of jaxsl's entries and of JAX's. No other file is ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{32,64}\.jaxsl|.+-[0-9a-f]{64}-cache")
# Each of these settings has JAX's default, which keeps few programs, and the value that keeps all.
_THRESHOLDS = {
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0),
    "jax_persistent_cache_min_entry_size_bytes": (0, -1),
}
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class ForeignError(Exception):
    """A call cannot be stored, as when it runs outside code whose changes could not be seen."""


@functools.cache
def code_version() -> str:
    """Return a hash of the package's source, and of the versions of Python and its libraries."""
    versions = [sys.version, *(library.__version__ for library in (jax, jaxlib, eqx, np, scipy))]
    digest, root = hashlib.sha256(repr(versions).encode()), Path(__file__).parents[1]
    for path in sorted(root.rglob("*.py")):
        digest.update(f"{path.relative_to(root)}".encode() + path.read_bytes())
    return digest.hexdigest()


def _source_is_unchanged() -> bool:
    """Return whether the package's files are still those of the code that is running."""
    try:
        return jaxsl._source_files() == jaxsl._SOURCE_AT_IMPORT  # type: ignore[attr-defined]
    except OSError:
        return False


def _name(code: Callable[..., object]) -> str:
    """Return the full name of a function or a class, if `code_version` covers its source."""
    name = f"{code.__module__}.{code.__qualname__}"
    if not name.startswith(("jaxsl.", "jax.numpy.")) or "<" in name:
        raise ForeignError
    return name


def _described(x: PyTree, numbers: bool) -> object:
    """Return data whose `repr` identifies an argument, with its arrays' bytes if `numbers`."""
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


def key_of(function: Callable[..., object], arguments: PyTree, numbers: bool) -> str:
    """Return the name of a call's entry, or raise ForeignError if the call cannot be stored.

    The name depends on the types and shapes of the arrays, and with `numbers` on their values too.
    """
    settings = {name: x for name, x in jax.config.values.items() if "cache" not in name}
    machine = platform(), [device.platform for device in jax.devices()]
    call = _name(function), _described(arguments, numbers)
    return hashlib.sha256(repr((code_version(), settings, machine, call)).encode()).hexdigest()


def _arrays(tree: PyTree) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if eqx.is_array(x)]


def _exported(
    function: Callable[..., PyTree], args: PyTree, kwargs: PyTree
) -> tuple[bytes, PyTree]:
    """Return a call's serialized program, and its result with `...` in the place of each array."""
    arrays, static = eqx.partition((args, kwargs), eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    outlines = []

    def flat(*leaves: Array) -> list[Array]:
        args, kwargs = eqx.combine(jax.tree.unflatten(structure, leaves), static)
        result = function(*args, **kwargs)
        outlines.append(eqx.filter(result, eqx.is_array, inverse=True, replace=...))
        return _arrays(result)

    flat.__name__ = function.__name__
    target = "cpu" if platform() == "cpu" else jax.export.default_export_platform()
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in leaves]
    program = jax.export.export(jax.jit(flat), platforms=[target])(*shapes)
    return bytes(program.serialize()), outlines[0]


class Files:
    """Traced programs and solved values, as pickles in a folder.

    Attributes:
        folder: the folder, or None while nothing is kept. It holds code that will be run, so it
            must be the user's own.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def _entry(self, key: str, make: Callable[[], Value]) -> Value:
        """Read an entry, or make and write it. A file starts with a checksum of key and pickle."""
        if self.folder is None or not _source_is_unchanged():
            return make()
        path = self.folder / f"{key}.jaxsl"
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(key.encode() + content[32:]).digest() == content[:32]:
                return pickle.loads(content[32:])
        made, scratch = make(), path.with_name(f"{uuid.uuid4().hex}.jaxsl")
        if not _source_is_unchanged():  # `make` may have imported some of the new code
            return made
        with contextlib.suppress(OSError):
            content = pickle.dumps(made)
            scratch.write_bytes(hashlib.sha256(key.encode() + content).digest() + content)
            scratch.replace(path)
        return made

    def value(self, function: Callable[..., Value], args: PyTree, kwargs: PyTree) -> Value:
        """Return `function(*args, **kwargs)`, from the file of an equal call if there is one."""
        try:
            key = key_of(function, (args, kwargs), numbers=True)
        except ForeignError:
            return function(*args, **kwargs)
        return self._entry(key, lambda: function(*args, **kwargs))

    def traced(self, function: Callable[..., Value], args: PyTree, kwargs: PyTree) -> Value:
        """Return `function(*args, **kwargs)` inside a `jit`, by calling its stored program."""
        # A stored program pins its results to one device, and a mesh would then refuse them.
        if jax.device_count(platform()) > 1:
            return function(*args, **kwargs)
        try:
            key = key_of(function, (args, kwargs), numbers=False)
        except ForeignError:
            return function(*args, **kwargs)
        serialized, outline = self._entry(key, lambda: _exported(function, args, kwargs))
        program = jax.export.deserialize(bytearray(serialized))
        results = iter(program.call(*_arrays((args, kwargs))))
        return jax.tree.map(lambda x: next(results) if x is ... else x, outline)


# `compiled` and `remembered` read this store, and `use_cache` gives it its folder.
store = Files(None)


def _is_damaged(content: bytes) -> bool:
    """Return whether an entry of JAX's cache fails to decompress.

    JAX compresses with zstd where Python or an installed package has it, and else with zlib.
    """
    names = ("compression.zstd", "zstandard") if content.startswith(_ZSTD_MAGIC) else ("zlib",)
    for name in names:
        with contextlib.suppress(ImportError):
            codec = importlib.import_module(name)
            try:
                return not codec.decompress(content)
            except getattr(codec, "ZstdError", zlib.error):
                return True
    return True  # JAX could not read it here either


def _tidy(folder: Path) -> None:
    """Delete the entries beyond the size limit, and the damaged ones of JAX's.

    JAX never replaces a damaged entry, so each that changed since the last call is tested.
    """
    stamp = folder / "checked.stamp"
    since = stamp.stat().st_mtime if stamp.exists() else 0.0
    stamp.touch()
    entries = {path: path.stat() for path in folder.iterdir() if _ENTRY.fullmatch(path.name)}
    total = 0
    for path, about in sorted(entries.items(), key=lambda entry: -entry[1].st_atime):
        total += about.st_size
        suspect = path.suffix != ".jaxsl" and about.st_ctime >= since
        if total > _MOST_BYTES or (suspect and _is_damaged(path.read_bytes())):
            path.unlink()


def _is_private(folder: Path) -> bool:
    """Make the folder if need be, and return whether this user alone can write to it."""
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

    The `jaxsl` command does this by itself. A prior or a factor of your own is traced afresh in
    each process, since a change to its code could not be seen.

    Args:
        folder: where to keep them. The default is JAX's own cache folder if one is set, and else
            the user's. It holds code that will be run, so it is not used if anyone else can write
            to it.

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
    store.folder = own
    return path
