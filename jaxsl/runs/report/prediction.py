"""What the replica theory expects of a run."""

import contextlib
import math
import os
import sys
import threading
from typing import NamedTuple

import numpy as np

from jaxsl import theory
from jaxsl.models.instance import Instance, Teacher, row_blocks
from jaxsl.models.model import Model
from jaxsl.theory.outlook import outlook

# The theory is for entries of variance 1. This much of a departure moves κ by 2%.
_SCALE_SLACK = 0.04


class Prediction(NamedTuple):
    """The predicted overlap and SL threshold, NaN where there is none, and what to warn of.

    Where SL is safe, the threshold is None: it is left to whoever wants it.
    """

    overlap: float = math.nan
    threshold: float | None = math.nan
    warnings: tuple[str, ...] = ()


def fits_the_ensemble(instance: Instance) -> bool:
    """Whether independent patterns have unit scale, no offsets, and a known source of labels."""
    if instance.offsets is not None:
        return False
    patterns, labels = np.asarray(instance.patterns), np.asarray(instance.labels)
    total, squares = np.zeros(instance.n), 0.0
    for rows in row_blocks(patterns):
        block = np.asarray(patterns[rows], np.float32)
        total += np.einsum("m,mn->n", labels[rows], block)
        squares += float(np.einsum("mn,mn->", block, block))
    if abs(squares / patterns.size - 1) > _SCALE_SLACK + 5 * math.sqrt(2 / patterns.size):
        return False
    # Random labels make the signed patterns add up like a random walk. A teacher makes them drift.
    drift = float(total @ total / squares)
    return instance.teacher is not None or drift < 1 + 5 * math.sqrt(2 / instance.n)


def sl_threshold(model: Model, teacher: Teacher | None) -> float:
    """NaN if there is none."""
    return float(theory.threshold(model, "sl", teacher).alpha)


def _has_tilted_theory(model: Model) -> bool:
    """It takes minutes for a prior that needs a quadrature."""
    return not model.prior.needs_quadrature


def foresee(model: Model, instance: Instance, by_sl: bool) -> threading.Thread:
    """Start on what `predict` will ask of the theory, which reaches it through the cache."""

    def quietly() -> None:
        if sys.platform == "linux":  # there a thread has its own priority, and the samples go first
            with contextlib.suppress(OSError):
                os.nice(10)
        with contextlib.suppress(Exception):  # `predict` meets the same fault, and reports it
            outlook(model, instance.alpha, instance.teacher, by_sl and _has_tilted_theory(model))

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def predict(model: Model, instance: Instance, by_sl: bool, exact: bool) -> Prediction:
    """The prediction for independent patterns, if they look like the theory's.

    The SL threshold bounds a run `by_sl`. It is also given beside one whose moves are `exact`.
    """
    if not fits_the_ensemble(instance):
        return Prediction()
    alpha, for_sl = instance.alpha, (by_sl or exact) and _has_tilted_theory(model)
    point = outlook(model, alpha, instance.teacher, for_sl)
    if point.safe:
        return Prediction(float(point.overlap), None)
    threshold = sl_threshold(model, instance.teacher) if for_sl else math.nan
    warnings = []
    if exact and alpha > threshold > 0:
        warnings.append(
            f"α = {alpha:.4g} is beyond the SL threshold of this model, {threshold:.4g}. There the "
            "measure may break into pieces, and exact moves may miss some even if they seem to mix."
        )
    elif threshold == 0:
        warnings.append(
            "The SL threshold of this model is 0: at large N, SL fails on it at every α. For "
            "discrete weights use a factor that vanishes smoothly at the margin, such as "
            "LogBarrier(beta=2) (--factor log-barrier --beta 2) or "
            f"designed_potential({instance.n}) (--factor designed --designed-for {instance.n})."
        )
    elif alpha > threshold:
        warnings.append(
            f"α = {alpha:.4g} is beyond the SL threshold of this model, {threshold:.4g}. Samples "
            "that are ok are valid, but they do not follow the measure."
        )
    elif point.replicon < 0:
        warnings.append(
            f"Replica symmetry is unstable at α = {alpha:.4g}, so neither the samples nor the "
            "prediction can be trusted to follow the measure."
        )
    if not point.converged:
        warnings.append(f"The theory has no prediction at α = {alpha:.4g}: {point.reason}.")
    return Prediction(float(point.overlap), threshold, tuple(warnings))
