"""Traced programs and solved values as files. One that is damaged is simply made again."""

import contextlib
import hashlib
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from jaxsl.io.cache.keys import ForeignError, key_of
from jaxsl.numerics.compiling import Value
from jaxsl.numerics.hardware import platform


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]


def _filled(tree: Any, arrays: list[Any], slot: Callable[[Any], bool]) -> Any:
    rest = iter(arrays)
    return jax.tree.map(lambda leaf: next(rest) if slot(leaf) else leaf, tree)


def _exported(form: Any, arguments: Any) -> tuple[bytes, Any]:
    """The program on flat lists of arrays, and its result with `...` in the place of each."""
    templates = []

    def flat(*arrays: list[Any]) -> list[Any]:
        result = form(
            *(_filled(x, a, eqx.is_array) for x, a in zip(arguments, arrays, strict=True))
        )
        templates.append(jax.tree.map(lambda leaf: ... if eqx.is_array(leaf) else leaf, result))
        return _arrays(result)

    flat.__name__ = form.__name__
    target = "cpu" if platform() == "cpu" else jax.export.default_export_platform()
    program = jax.export.export(jax.jit(flat), platforms=[target])(*map(_arrays, arguments))
    return bytes(program.serialize()), templates[0]


class Files:
    """A `Store` in a folder, which holds code that will be run and so must be the user's own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._programs: dict[str, Any] = {}

    def _kept(self, key: str, make: Callable[[], Value]) -> Value:
        path = self.folder / f"{key}.jaxsl"
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(key.encode() + content[32:]).digest() == content[:32]:
                return pickle.loads(content[32:])
        made, scratch = make(), path.with_name(f"{uuid.uuid4().hex}.jaxsl")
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

    def program(self, function: Any, arguments: Any, options: Any, form: Any) -> Any:
        # A stored program pins its results to one device, and a mesh would then refuse them.
        if jax.device_count(platform()) > 1:
            return None
        try:
            key = key_of(function, arguments, numbers=False)
        except ForeignError:
            return None
        if key not in self._programs:
            serialized, template = self._kept(key, lambda: _exported(form, arguments))
            program = jax.export.deserialize(bytearray(serialized))

            def flat(*arrays: list[Any]) -> list[Any]:
                return program.call(*arrays)

            flat.__name__ = form.__name__
            run = jax.jit(flat, donate_argnums=1, compiler_options=options or None)
            self._programs[key] = lambda *given: _filled(
                template, run(*map(_arrays, given)), lambda leaf: leaf is ...
            )
        return self._programs[key]
