"""What a summary asks of the theory, in one program: the overlap at a load, and if SL is safe."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.compiling import compiled, remembered
from jaxsl.status import or_nan, succeeded
from jaxsl.theory.float64 import as_float64, in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.solved import Solved
from jaxsl.theory.symmetric.free_entropy import replica_free_entropy
from jaxsl.theory.symmetric.measure import zero_alone
from jaxsl.theory.symmetric.saddle import checked_saddle, teacher_errors
from jaxsl.theory.symmetric.stability import replicon
from jaxsl.theory.symmetric.weights import plain_overlaps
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
        in_window: with a channel, whether t(q) is known to fall somewhere at this very load.
    """

    overlap: Any
    replicon: Any
    safe: Any
    outweighed: Any
    zero_dominates: Any
    in_window: Any = None
    mean_squared_error: Any = None
    generalization_error: Any = None


@functools.partial(compiled, once=True)
def _outlook(problem: Problem, alpha: Array, for_sl: bool) -> Outlook:
    # At a fixed norm and with random labels, a rival would show in t(q) long before it dominates.
    contested = problem.free_norm or problem.teacher is not None
    order, status, _, outweighed = checked_saddle(problem, alpha, contested=contested)
    overlap, stability = or_nan(
        status, (plain_overlaps(problem, order).overlap, replicon(problem, alpha, order))
    )
    errors = or_nan(status, teacher_errors(problem, order))
    safe, peaked = jnp.array(False), always_peaked(problem.model)
    if problem.targets is not None:
        steepest = jnp.array(0 if problem.one_branch else jnp.nan)
        if for_sl and not problem.one_branch:
            steepest = Sl().highest(problem, alpha, order)[0]
        safe = for_sl & (steepest < 1) & ~peaked & ~outweighed & succeeded(status)
        return Outlook(status, overlap, stability, safe, outweighed, False, steepest >= 1, **errors)
    if for_sl:
        steepest = jnp.maximum(1 - stability, jnp.max(Sl().scanned(problem, alpha, order)))
        safe = (steepest < _NEAR) & ~peaked & ~outweighed
    zero = zero_alone(problem, alpha) > replica_free_entropy(problem, alpha, order)
    return Outlook(status, overlap, stability, safe, outweighed, zero, **errors)


@remembered
@in_float64
def outlook(
    model: Model, alpha: float, teacher: Teacher | None, for_sl: bool, covariance: Any = None
) -> Outlook:
    """At one load α > 0. Only `for_sl` does it look at the tilted measures."""
    return _outlook(
        make_problem(model, teacher, 1.0, covariance), as_float64("alpha", alpha, 0), for_sl
    )
