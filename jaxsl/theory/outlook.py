"""What a summary asks of the theory, which is the overlap at a load, and if SL is safe."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.compiling import compiled, remembered
from jaxsl.status import Status
from jaxsl.theory.float64 import as_float64, in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.solved import Solved
from jaxsl.theory.symmetric.saddle import SaddlePoint, find_saddles, measure
from jaxsl.theory.thresholds.along_curve import Sl
from jaxsl.theory.tilted.edge_peak import always_peaked

# SL is safe while d pull/dλ stays under 1. From this value on, a scan could miss a peak that
# reaches 1, and the threshold is near enough for a user to want it.
_NEAR = 0.8


class Outlook(Solved):
    """The symmetric saddle point, in brief.

    Attributes:
        safe: t(q) increases, with room to spare. False if that was not asked, or is not known.
        outweighed: the measure lies on another branch than the one that message passing reaches.
        zero_dominates: the single point w = 0, which is left out, has the greater mass.
        recovered: message passing reaches the teacher alone, which is the measure.
        in_window: with a channel, whether t(q) is known to fall somewhere at this very load.
    """

    overlap: Any
    replicon: Any
    safe: Any
    outweighed: Any
    zero_dominates: Any
    recovered: Any
    in_window: Any = None
    mean_squared_error: Any = None
    generalization_error: Any = None


@functools.partial(compiled, once=True)
def _steepest(problem: Problem, alpha: Array, point: SaddlePoint) -> Array:
    return Sl().highest(problem, alpha, point._order, 1 - point.replicon)[0]


@remembered
@in_float64
def outlook(
    model: Model, alpha: float, teacher: Teacher | None, for_sl: bool, covariance: Any = None
) -> Outlook:
    """At one load α > 0. Only `for_sl` does it look at the tilted measures."""
    problem, load = make_problem(model, teacher, 1.0, covariance), as_float64("alpha", alpha, 0)
    chosen, found = find_saddles(problem, load, None)
    point, taught = measure(problem, load, chosen), model.channel is not None
    outweighed = bool(found.dominant != found.reached)
    recovered, steepest = int(point._status) == Status.TEACHER_ALONE, np.nan
    if recovered or (taught and problem.one_branch):
        steepest = 0.0
    elif for_sl and not always_peaked(problem.model):
        steepest = float(_steepest(problem, load, point))
    safe = for_sl and steepest < (1 if taught else _NEAR) and not outweighed
    flags = safe, outweighed, bool(point._zero > point.free_entropy), recovered
    errors = point.mean_squared_error, point.generalization_error
    in_window = steepest >= 1 if taught else None
    return Outlook(point._status, point.overlap, point.replicon, *flags, in_window, *errors)
