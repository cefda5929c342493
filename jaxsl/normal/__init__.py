"""A normal vector between limits: its probability and its draws, as pure functions."""

from jaxsl.normal.draws import Draws, sample
from jaxsl.normal.probability import Probability, log_probability

__all__ = ["Draws", "Probability", "log_probability", "sample"]
