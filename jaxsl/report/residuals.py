"""How well samples fit their targets, and their teacher."""

import math

import numpy as np

from jaxsl.models.covariance import through
from jaxsl.models.declared import defines
from jaxsl.models.factor import is_hard
from jaxsl.models.instance import offsets_of
from jaxsl.models.model import is_mirrored
from jaxsl.models.probed import expected_targets
from jaxsl.report.findings import Findings
from jaxsl.sampling.judging import exact_stabilities, mean_overlap

# Residuals are taken over at most so many fields.
_MOST_FIELDS = 2_000_000


def residuals(run: Findings) -> tuple[float, str]:
    """Their root mean square, and the end of a sentence about it. NaN and "" for labels."""
    channel, instance = run.model.channel, run.instance
    if channel is None or is_hard(run.model.factor) or not run.ok.any():
        return math.nan, ""
    rows = np.isfinite(offsets_of(instance))
    weights = run.weights[run.ok][: max(1, _MOST_FIELDS // instance.m)]
    z, y = exact_stabilities(instance, weights)[:, rows], instance.targets[rows]
    if y.ndim == 2:
        size = float(np.sqrt(np.mean((z - np.clip(z, *y.T)) ** 2)))
        return size, f"and miss their intervals by {size:.4g} in root mean square"
    if not any(defines(type(channel), name) for name in ("moments", "draw")):
        return math.nan, f"and {type(channel).__name__} has no draw to take residuals from"
    mean, variance = expected_targets(channel, z)
    size, expected = (float(np.sqrt(np.mean(x))) for x in ((y - mean) ** 2, variance))
    words = f"with residuals of {size:.4g} in root mean square"
    return size, words + f", where the channel expects {expected:.4g}" * math.isfinite(expected)


def teacher_errors(run: Findings) -> tuple[float, float]:
    """The mean square error of one sample's field, and ‖w − w₀‖²/N of the posterior mean. The last
    is from pairs of samples, so that their finite number adds nothing."""
    if run.model.channel is None or run.instance.teacher_weights is None or not run.ok.any():
        return math.nan, math.nan
    truth, weights = np.asarray(run.instance.teacher_weights, float), run.aligned.astype(float)
    if is_mirrored(run.model, run.instance.offsets) and weights.sum(axis=0) @ truth < 0:
        truth = -truth
    misses = weights - truth
    return float(np.mean(misses * through(run.instance.covariance, misses))), mean_overlap(misses)[
        0
    ]
