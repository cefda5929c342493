"""What a summary asks of the theory, which is the overlap at a load, and if SL is safe.

The ensemble of the theory that an instance with independent patterns could have come from.

What the replica theory expects of a run.
"""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl import theory
from jaxsl.backend.compiling import compiled, remembered
from jaxsl.models.checks import needs_ep
from jaxsl.models.covariance import eigenvalues
from jaxsl.models.declared import defines, has_atoms
from jaxsl.models.factor import Factor, intervals, only_signs
from jaxsl.models.inferred import share_at_zero, usual_square
from jaxsl.models.instance import Instance, Teacher, row_blocks
from jaxsl.models.model import Model, is_convex, without_targets
from jaxsl.models.parameters import Parameter, computed_once, finite_or_none
from jaxsl.status import Status
from jaxsl.theory.problem import Problem, Solved, as_float64, in_float64, make_problem
from jaxsl.theory.symmetric.saddle import SaddlePoint, find_saddles, measure
from jaxsl.theory.thresholds.along_curve import Sl
from jaxsl.theory.tilted import always_peaked, never_safe
from jaxsl.theory.weights_side import why_uncovered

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


# The theory is for entries of variance 1. This much of a departure moves κ by 2%.
_SCALE_SLACK = 0.04


class _Rescaled(Factor):
    """ψ(scale·s), which does to patterns of unit size what ψ does to those of that scale."""

    factor: Factor
    scale: Parameter

    def log_weight(self, s: Array) -> Array:
        return self.factor.log_weight(self.scale * s)

    @property
    def support(self) -> Any:
        return tuple(
            tuple(x if finite_or_none(x) is None else x / self.scale for x in interval)
            for interval in intervals(self.factor)
        )

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return tuple(x / self.scale for x in self.factor.breaks)


class _RescaledClosedForm(_Rescaled):
    def log_partition(self, omega: Array, variance: Array) -> Array:
        return self.factor.log_partition(self.scale * omega, self.scale**2 * variance)

    def convolution_layers(self, variance: Array) -> list[tuple[Array, Array]]:
        layers = self.factor.convolution_layers(self.scale**2 * variance)
        return [(jnp.asarray(x / self.scale), width / self.scale) for x, width in layers]


class Ensemble(NamedTuple):
    """A model for patterns of unit size, and the source of the labels.

    Attributes:
        guessed: the labels are not random, and the teacher is the dense one that fits them.
        scale: of the patterns' entries; exactly 1 if it is near that.
    """

    model: Model
    teacher: Teacher | None
    guessed: bool
    scale: float
    covariance: Any = None


def _of_targets(model: Model, instance: Instance, scale: float) -> Ensemble:
    """Without a teacher, it is the one that is like the model. None if there is no such one."""
    prior, channel, teacher = model.prior, model.channel, instance.teacher
    if channel is None or channel.target_shape or scale != 1:
        return Ensemble(model, None, True, scale)
    if teacher is not None and teacher.channel is not None:
        return Ensemble(model, teacher, False, scale)
    if not defines(type(channel), "draw") or abs(usual_square(prior) - 1) > _SCALE_SLACK:
        return Ensemble(model, None, True, scale)
    density = 1 - share_at_zero(prior) if has_atoms(prior) else 1.0
    return Ensemble(model, Teacher(density, binary=prior.discrete, channel=channel), True, scale)


def ensemble_of(model: Model, instance: Instance) -> Ensemble:
    """For an instance with no offsets."""
    if instance.covariance is not None:
        unknown = (model.channel is None) != (getattr(instance.teacher, "channel", None) is None)
        teacher = None if unknown else instance.teacher
        return Ensemble(without_targets(model), teacher, unknown, 1.0, instance.covariance)
    patterns, labels = np.asarray(instance.patterns), np.asarray(instance.labels, float)
    total, squares = np.zeros(instance.n), 0.0
    for rows in row_blocks(patterns):
        block = np.asarray(patterns[rows], float)
        total += np.einsum("m,mn->n", labels[rows], block)
        squares += float(np.einsum("mn,mn->", block, block))
    square, factor = squares / patterns.size, model.factor
    scale = square**0.5 if abs(square - 1) > _SCALE_SLACK + 5 * (2 / patterns.size) ** 0.5 else 1.0
    if model.channel is not None:
        return _of_targets(without_targets(model), instance, scale)
    if scale not in (0, 1) and not only_signs(factor):
        kind = _RescaledClosedForm if factor.closed_form else _Rescaled
        model = Model(model.prior, kind(factor, np.array(scale)))
    # Random labels make the signed patterns add up like a random walk. A teacher adds the drift
    # (2/π)·α/(1 + noise²).
    drift = float(total @ total / (squares or 1)) - 1
    if instance.teacher is not None or drift < 5 * math.sqrt(2 / instance.n):
        return Ensemble(model, instance.teacher, False, scale)
    noise = math.sqrt(max(2 / math.pi * instance.alpha / drift - 1, 0))
    return Ensemble(model, Teacher(noise=noise), True, scale)


_UNKNOWN_WINDOW = (
    "The samples are unchecked: SL fails on such a model in a window of α, and the theory can "
    "place that only for patterns and weights of unit size, and a channel that can teach. For "
    "exact moves, use refine=20 (--refine 20)."
)
_UNSCANNED = (
    "The samples are unchecked: the theory could not tell whether SL fails on this model at this "
    "α. For exact moves, use refine=20 (--refine 20)."
)


class Prediction(NamedTuple):
    """The predicted overlap and SL threshold, NaN where there is none, and what to warn of.

    Where SL is safe, the threshold is left to whoever wants it, and `safe` has its arguments.
    `sl_fails` says that SL has the last word, and that its samples do not follow the measure.
    `recovered` says that the teacher alone is the measure, and that message passing reaches it.
    """

    overlap: float = math.nan
    threshold: float | None = math.nan
    warnings: tuple[str, ...] = ()
    safe: tuple[Model, Teacher | None, Any] | None = None
    zero_dominates: bool = False
    mean_squared_error: float = math.nan
    generalization_error: float = math.nan
    sl_fails: bool = False
    recovered: bool = False


@computed_once
def _sl_threshold(ensemble: tuple[Model, Teacher | None, Any]) -> float:
    model, teacher, spectrum = ensemble
    return float(theory.threshold(model, "sl", teacher, covariance=spectrum).alpha)


def sl_threshold(model: Model, teacher: Teacher | None, covariance: Any) -> float:
    """NaN if there is none. The search takes seconds, and serves every load and instance."""
    return _sl_threshold((model, teacher, None if covariance is None else eigenvalues(covariance)))


def _has_tilted_theory(model: Model) -> bool:
    """It takes minutes for a prior that needs a quadrature."""
    return not model.prior.needs_quadrature


def foresee(
    model: Model, n: int, alpha: float, teacher: Teacher | None, by_sl: bool
) -> threading.Thread:
    """Start on what `predict` will ask for a random instance. It gets that through the cache."""

    def quietly() -> None:
        if sys.platform == "linux":  # there a thread has its own priority, and the samples go first
            with contextlib.suppress(OSError):
                os.nice(10)
        with contextlib.suppress(Exception):  # `predict` meets the same fault, and reports it
            outlook(model, round(alpha * n) / n, teacher, by_sl and _has_tilted_theory(model), None)

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def _never_safe(n: int) -> str:
    return (
        "The SL threshold of this model is 0: at large N, SL fails on it at every α. For "
        "discrete weights use a factor that vanishes smoothly at the margin, such as "
        "LogBarrier(beta=2) (--factor log-barrier --beta 2) or "
        f"designed_potential({n}) (--factor designed --designed-for {n})."
    )


def _warnings(point: Outlook, alpha: float, threshold: float, exact: bool) -> Iterator[str]:
    outcome = "Samples that are ok are valid, but they do not follow the measure."
    if exact:
        outcome = (
            "There the measure may break into pieces, and exact moves may miss some even if they "
            "seem to mix."
        )
    if point.in_window:
        yield (
            f"α = {alpha:.4g} lies in the window in which SL fails on this model, from the SL "
            f"threshold{f', {threshold:.4g},' * (threshold > 0)} to the spinodal. {outcome}"
        )
    elif point.in_window is None and alpha > threshold > 0:
        where = f"α = {alpha:.4g} is beyond the SL threshold of this model, {threshold:.4g}"
        yield f"{where}. {outcome}"
    elif point.outweighed:
        yield f"At α = {alpha:.4g} the measure lies on a branch that SL does not reach. {outcome}"
    elif point.replicon < 0 and threshold != 0:
        yield (
            f"Replica symmetry is unstable at α = {alpha:.4g}, so the prediction is only an "
            f"estimate. {outcome}"
        )


def _from_theory(ensemble: Ensemble, alpha: float, for_sl: bool, exact: bool) -> Prediction:
    model, teacher, covariance = ensemble.model, ensemble.teacher, ensemble.covariance
    at_stake, for_sl = for_sl and not exact, for_sl and _has_tilted_theory(model)
    point = outlook(model, alpha, teacher, for_sl, covariance)
    found = Prediction(
        float(point.overlap), zero_dominates=bool(point.zero_dominates) and not exact
    )
    if point.mean_squared_error is not None:
        found = found._replace(mean_squared_error=float(point.mean_squared_error))
    if point.generalization_error is not None:
        found = found._replace(generalization_error=float(point.generalization_error))
    if point.recovered:
        return found._replace(recovered=True)
    if point.safe:
        return found._replace(threshold=None, safe=(model, teacher, covariance))
    threshold = sl_threshold(model, teacher, covariance) if for_sl else math.nan
    warnings = [*_warnings(point, alpha, threshold, not at_stake)]
    found = found._replace(sl_fails=at_stake and bool(warnings))
    if not point.converged and (model.channel is not None or not ensemble.guessed):
        warnings.append(f"The theory has no prediction at α = {alpha:.4g}: {point.reason}.")
    return found._replace(threshold=threshold, warnings=tuple(warnings))


def predict(model: Model, instance: Instance, by_sl: bool, exact: bool, wanted: bool) -> Prediction:
    """The prediction for independent patterns, if it is `wanted` and they look like the theory's.

    The SL threshold bounds a run `by_sl`, and is also given beside one whose moves are `exact`.
    Where SL has the last word, it is warned of whatever the units, the labels and `wanted`.
    """
    at_stake = by_sl and not exact
    warnings = (_never_safe(instance.n),) if at_stake and never_safe(model) else ()
    hopeless = bool(warnings)
    at_stake = at_stake and not (hopeless or is_convex(model, instance))
    may_recover = hopeless and instance.teacher is not None and instance.teacher.binary
    unlike = instance.offsets is not None or model.prior.weight_count or needs_ep(model)
    unlike = unlike or bool(why_uncovered(model.prior, instance.covariance))
    own_rows = model.factor.per_row and model.channel is None
    if unlike or own_rows or not (wanted or at_stake or may_recover):
        return Prediction(warnings=warnings, sl_fails=hopeless)
    ensemble = ensemble_of(model, instance)
    if model.channel is not None and ensemble.teacher is None:
        return Prediction(warnings=(*warnings, *[_UNKNOWN_WINDOW] * at_stake), sl_fails=hopeless)
    if ensemble.guessed and not at_stake:
        return Prediction(warnings=warnings, sl_fails=hopeless)
    found = _from_theory(ensemble, instance.alpha, by_sl or exact, exact)
    if found.recovered and not ensemble.guessed:
        return found if wanted else Prediction()
    if at_stake and model.channel is not None and not (found.safe or found.warnings):
        warnings = (_UNSCANNED,)
    shown = found if wanted and not ensemble.guessed else Prediction()
    return shown._replace(
        warnings=(*warnings, *found.warnings), sl_fails=hopeless or found.sl_fails
    )
