"""Replica predictions for the same models that the sampler takes.

Every function computes in float64, and is differentiable unless it says otherwise. Called eagerly
or under `vmap`, a function turns float64 on for itself; `jit` and `grad` need `jax_enable_x64`.
"""

import lazy_loader

# The public names are those of `__init__.pyi`. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
