"""The name of a cached thing: a hash of all that could change it."""

import functools
import hashlib
import sys
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jaxlib
import numpy as np
import scipy

from jaxsl import _source
from jaxsl.numerics.hardware import platform


class ForeignError(Exception):
    """An argument cannot be stored, such as outside code, whose changes could not be seen."""


@functools.cache
def code_version() -> str:
    """A hash of the package's source, and of the versions of what it computes with."""
    versions = [sys.version, *(library.__version__ for library in (jax, jaxlib, eqx, np, scipy))]
    digest, root = hashlib.sha256(repr(versions).encode()), Path(__file__).parents[2]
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
