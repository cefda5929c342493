"""Sample the solution space of perceptrons, and predict what the samples look like."""

import importlib

import lazy_loader

from jaxsl import _source  # noqa: F401

# The public names are those of `__init__.pyi`. Each is imported on first use, so that
# `jaxsl --help` does not wait for JAX.
_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """`estimators` needs an extra, so `from jaxsl import *` must not reach it."""
    return importlib.import_module("jaxsl.estimators") if name == "estimators" else _public(name)
