"""Sample the solution space of perceptrons, and predict what the samples look like."""

import lazy_loader

# The public names are those of `__init__.pyi`. Each is imported on first use, so that
# `jaxsl --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
