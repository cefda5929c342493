"""What the replica theory expects of a run."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxsl import theory
from jaxsl.models.checks import needs_ep
from jaxsl.models.covariance import eigenvalues
from jaxsl.models.instance import Instance, Teacher
from jaxsl.models.model import Model, is_convex
from jaxsl.models.parameters import computed_once
from jaxsl.report.ensemble import Ensemble, ensemble_of
from jaxsl.theory.outlook import Outlook, outlook
from jaxsl.theory.sides.spectrum import why_uncovered
from jaxsl.theory.tilted.edge_peak import never_safe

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
