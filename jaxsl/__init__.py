"""Sample the solution space of perceptrons, and predict what the samples look like.

Names are imported on first use, so that `jaxsl --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxsl._version import __version__

if TYPE_CHECKING:
    from jaxsl import plots, theory
    from jaxsl._api import *

__all__ = [
    "Binary",
    "CrossEntropy",
    "Diluted",
    "ErrorCount",
    "Factor",
    "Instance",
    "LogBarrier",
    "Margin",
    "Model",
    "Potential",
    "Prior",
    "Result",
    "Spherical",
    "Teacher",
    "TunedSchedule",
    "UniformSchedule",
    "Window",
    "__version__",
    "amp",
    "anneal",
    "designed_potential",
    "hmc",
    "load_instance",
    "load_potential",
    "load_result",
    "localize",
    "plots",
    "random_instance",
    "refine",
    "sample",
    "save_potential",
    "theory",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxsl' has no attribute {name!r}")
    if name in ("plots", "theory"):
        return importlib.import_module(f"jaxsl.{name}")
    return getattr(importlib.import_module("jaxsl._api"), name)


def __dir__() -> list[str]:
    return list(__all__)
