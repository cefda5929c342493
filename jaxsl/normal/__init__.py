"""Probabilities of a multivariate normal between limits, and draws of the truncated normal.

`log_probability` and `sample` are pure functions, which work on batches and under `jit`.
"""

from jaxsl.normal.draws import Draws, sample
from jaxsl.normal.probability import Probability, log_probability

__all__ = ["Draws", "Probability", "log_probability", "sample"]
