"""Replica predictions for the same models that the sampler takes.

Everything is computed in float64, and is differentiable unless it says otherwise. Called eagerly
or under `vmap`, a function turns float64 on for itself; `jit` and `grad` need `jax_enable_x64`.
"""

from jaxsl.theory.design.training import design_potential
from jaxsl.theory.solution import solve, stability_density
from jaxsl.theory.symmetric.hessian import gardner_hessian
from jaxsl.theory.symmetric.order import Order
from jaxsl.theory.symmetric.saddle import free_entropy
from jaxsl.theory.thresholds.boundary import phase_boundary
from jaxsl.theory.thresholds.dilution import critical_dilution, dilution_boundary
from jaxsl.theory.thresholds.threshold import threshold
from jaxsl.theory.tilted.landscape import sl_free_entropy, sl_landscape, sl_overlap

__all__ = [
    "Order",
    "critical_dilution",
    "design_potential",
    "dilution_boundary",
    "free_entropy",
    "gardner_hessian",
    "phase_boundary",
    "sl_free_entropy",
    "sl_landscape",
    "sl_overlap",
    "solve",
    "stability_density",
    "threshold",
]
