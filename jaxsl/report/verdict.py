"""Whether the samples that SL calls converged can be taken to follow the measure."""

from jaxsl.report.findings import Findings
from jaxsl.report.localization import has_odd_overlap, is_misapplied
from jaxsl.report.prediction import Prediction, predict


def is_refuted(run: Findings, prediction: Prediction | None = None) -> bool:
    """Return whether SL has the last word in this run, and is known to be biased there.

    That is so for AMP on correlated patterns, where the samples contradict the drift's own overlap,
    and where the theory says that SL fails. The theory is asked unless its `prediction` is given.
    """
    first = next(iter(run.stages.values()))
    if first.family != "localization" or run.exact or not run.ok.any():
        return False
    if is_misapplied(first, run) or has_odd_overlap(run):
        return True
    if prediction is None and run.independent:
        prediction = predict(run.model, run.instance, True, False, False)
    return prediction is not None and prediction.sl_fails
