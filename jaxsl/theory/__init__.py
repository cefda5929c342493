"""Replica predictions for the same models that the sampler takes.

Everything is computed in float64, and is differentiable unless it says otherwise. Called eagerly
or under `vmap`, a function turns float64 on for itself; `jit` and `grad` need `jax_enable_x64`.
"""

from jaxsl.theory.boundary import phase_boundary
from jaxsl.theory.density import stability_density
from jaxsl.theory.design import design_potential
from jaxsl.theory.dilution import critical_dilution, dilution_boundary
from jaxsl.theory.hessian import gardner_hessian
from jaxsl.theory.landscape import sl_free_entropy, sl_landscape, sl_overlap
from jaxsl.theory.replica import Order
from jaxsl.theory.saddle import free_entropy, solve
from jaxsl.theory.thresholds import threshold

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
