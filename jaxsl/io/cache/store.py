"""Traced programs and solved values as files. One that is damaged is simply made again."""

import contextlib
import hashlib
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxsl.io.cache.keys import ForeignError, key_of, source_is_unchanged
from jaxsl.numerics.compiling import Flat, Template, Value, flattened
from jaxsl.numerics.hardware import platform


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
