"""Matplotlib figures. Each takes an optional `ax`, and returns the axes that it drew on."""

from jaxsl.plots.localization import free_entropy, phase_diagram, time_diagram
from jaxsl.plots.samples import stabilities, trajectory

__all__ = ["free_entropy", "phase_diagram", "stabilities", "time_diagram", "trajectory"]
