"""Tells mkdocstrings the public names. It reads the source, where `__all__` is computed."""

from typing import Any

import griffe

import jaxsl


class Exports(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name == "jaxsl":
            pkg.exports = list(jaxsl.__all__)
