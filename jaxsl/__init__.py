"""Sample the solution space of perceptrons, and predict what the samples look like."""

import importlib
import os

import lazy_loader

__version__ = "0.3.0"

# The public names are those of `__init__.pyi`. Each is imported on first use, so that
# `jaxsl --help` does not wait for JAX.
_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.append("__version__")


def __getattr__(name: str) -> object:
    """Import a public name on first use.

    `estimators` needs an extra, so it is left out of `__all__`, which `from jaxsl import *` reads.
    """
    return importlib.import_module("jaxsl.estimators") if name == "estimators" else _public(name)


def _source_files() -> dict[str, tuple[int, int]]:
    """Return the size and the time of change of each of the package's files, by its path."""
    found = {}
    for folder, _, names in os.walk(os.path.dirname(__file__)):
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            about = os.stat(path)
            found[path] = about.st_size, about.st_ctime_ns
    return found


# An upgrade can replace the files under a running process. The cache must then notice, or it would
# store the old code's programs under the new code's hash.
_SOURCE_AT_IMPORT = _source_files()
