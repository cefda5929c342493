"""Matplotlib figures. Each takes an optional `ax`, and returns the axes that it drew on."""

from jaxsl.plots.breaking import overlap_function, phases
from jaxsl.plots.coefficients import coefficients
from jaxsl.plots.dilution import against_load, convergence, critical_dilution, generalization
from jaxsl.plots.localization import free_entropy, phase_diagram, time_diagram
from jaxsl.plots.samples import stabilities, success, targets, trajectory
from jaxsl.plots.studies import study
from jaxsl.plots.symmetric import branches

__all__ = [
    "against_load",
    "branches",
    "coefficients",
    "convergence",
    "critical_dilution",
    "free_entropy",
    "generalization",
    "overlap_function",
    "phase_diagram",
    "phases",
    "stabilities",
    "study",
    "success",
    "targets",
    "time_diagram",
    "trajectory",
]
