"""The warnings about the samples of SL, and the test of whether they are known to be biased.

In this module, `name` is that of the drift, as a message writes it.
"""

from collections.abc import Iterator

import numpy as np

from jaxsl.inference.fixed_point import drift_kind
from jaxsl.judging import mean_overlap
from jaxsl.mcmc.stages import geometries
from jaxsl.models.instance import Instance, effective_size, through
from jaxsl.models.model import Model
from jaxsl.models.prior import has_atoms
from jaxsl.run.record import ReportView
from jaxsl.run.report.expectation import Prediction, predict
from jaxsl.sl.schedule import fineness
from jaxsl.sl.stage import TOO_COARSE, Localization
from jaxsl.sl.validity import (
    SMALL_N,
    TINY_N,
    is_near_capacity,
    is_rough,
    is_unforeseen,
    leaves_many_rows_unexplained,
    weights_on,
)
from jaxsl.stage import Stage

ALLOW_ERRORS = (
    "To allow errors, use CrossEntropy(beta=1, gamma=1) (--factor cross-entropy --beta 1 "
    "--gamma 1, and no --kappa) or ErrorCount(beta=2) (--factor error-count --beta 2)."
)
# The samples' overlap and the drift's own estimate at t = 0 measure the same number. If they differ
# by more than three standard errors plus this fraction of ‖w‖²/N, one of them is biased.
_OVERLAP_GAP = 0.03
# A Gaussian output leaves AMP's estimate further off than the samples, by up to this over K.
_GAUSSIAN_GAP = 0.4


def exact_moves_advice(model: Model, instance: Instance) -> str | None:
    """Return a sentence on how to ask for exact moves, or None if the model has none."""
    found = geometries(model, instance)
    if "whitened" in found:
        return (
            'For exact samples, use method="hmc" with geometry="whitened" '
            "(--method hmc --geometry whitened)."
        )
    if "blocks" in found:
        return "For exact moves, use refine=20 (--refine 20)."
    return "For exact moves of single weights, use refine=20 (--refine 20)." if found else None


def _failure(run: ReportView, name: str, misapplied: bool) -> str:
    """Return the most likely reason why some chains are not ok."""
    broken = int((~np.isfinite(run.weights).all(axis=1)).sum())
    if run.separable and (advice := exact_moves_advice(run.model, run.instance)):
        return f"{run.failed}, although there are solutions: {name} misses them. {advice}"
    if misapplied:
        return f"{run.failed}: {name} broke down on these patterns."
    collapsed = run.log.figures["collapsed"] == len(run.ok) and not run.trajectory.converged[0]
    if collapsed and not run.ok.any():
        return (
            f"{run.failed}: the variance collapsed to zero, so {name} finds no room between the "
            f"constraints. α = {run.instance.alpha:.4g} is probably beyond capacity. Use fewer "
            f"patterns or a lower margin. {ALLOW_ERRORS}"
        )
    if broken:
        return f"{run.failed}: {name} diverged to NaN in {broken}. More damping may help."
    return (
        f"{run.failed}: they end with a median of {np.median(run.errors[~run.ok]):g} broken "
        "constraints, and are left out of the overlap. A higher effort may help, unless α is past "
        "what SL can sample."
    )


def _convergence(run: ReportView, name: str, fine: bool) -> Iterator[str]:
    """Yield a warning for each way in which the drift did not converge.

    `fine` says that the schedule had enough steps.
    """
    trajectory = run.trajectory
    if not trajectory.converged[0]:
        yield (
            f"{name} did not converge at t = 0 in {trajectory.iterations[0]} iterations, as "
            "happens near or past the end of replica symmetry. The ok samples are valid, but may "
            "be biased."
        )
    late = trajectory.times[1:-1][~trajectory.converged[1:-1]]
    if late.size:
        yield (
            f"{name} did not converge in {late.size} of {len(trajectory.times) - 2} steps, between "
            f"t = {late[0]:.3g} and {late[-1]:.3g}. The ok samples are valid, but may be biased."
        )
    # Files of jaxsl 0.2 and earlier do not count them.
    moving = run.log.figures.get("moving", int((run.ok & ~run.converged).sum()))
    if moving and fine and run.log.figures.get("rhat") is None and trajectory.converged[:-1].all():
        yield f"{name} had not converged at the final time in {moving} ok chains."
    if run.log.figures["held"]:
        yield (
            f"In {run.log.figures['held']} chains {name} had to hold a precision positive, so "
            "their drift was approximate."
        )


def is_misapplied(stage: Stage, run: ReportView) -> bool:
    """Return whether this stage of SL assumes independent entries, which the patterns lack."""
    return (
        drift_kind(stage.settings()["drift"], "scalar").needs_independence
        and not run.log.independent
    )


def has_odd_overlap(run: ReportView) -> bool:
    """Return whether the samples' overlap contradicts the drift's own estimate at t = 0."""
    overlap, error = mean_overlap(run.aligned)
    gap, network = _OVERLAP_GAP, run.model.network
    if network is not None and network.votes is None:
        gap += _GAUSSIAN_GAP / network.units
    allowed = gap * np.mean(run.weights[run.ok] ** 2) + 3 * error
    return bool(run.trajectory.converged[0] and abs(overlap - run.trajectory.overlap[0]) > allowed)


def _may_miss_a_mode(run: ReportView) -> bool | None:
    """Return whether SL has set many rows aside as outliers, and no search for modes has followed.

    Exact moves search for modes unless the prior has atoms. None says that the channel cannot tell.
    """
    by_sl = next(iter(run.stages.values())).family == "localization"
    if not (by_sl and run.ok.any()) or (run.exact and not has_atoms(run.model.prior)):
        return False
    return leaves_many_rows_unexplained(run.model, run.instance, run.weights[run.ok.argmax()])


def missed_modes(run: ReportView) -> Iterator[str]:
    """Yield a warning if SL may have settled in one of several modes."""
    suspect = _may_miss_a_mode(run)
    if suspect is False:
        return
    advice = exact_moves_advice(run.model, run.instance)
    if has_atoms(run.model.prior) or not advice:
        advice = "With a prior that has a density, jaxsl searches for such modes."
    if suspect:
        yield (
            "The samples leave far more rows unexplained than the channel would. Other weights may "
            f"fit those rows, and that mode may be the heavier one. {advice}"
        )
    else:
        yield (
            "The samples are unchecked: the channel has no draw to count its outliers with, and "
            f"does not declare log_concave = True, so SL may have missed a heavier mode. {advice}"
        )


def _bias(run: ReportView, name: str) -> Iterator[str]:
    """Yield a warning for each sign in the samples themselves that they are biased."""
    if run.log.figures.get("unbalanced"):
        advice = None if "moves" in run.log.figures else exact_moves_advice(run.model, run.instance)
        yield (
            "The samples do not follow the measure: under the model's own log density, Metropolis "
            f"moves from them are out of balance. {advice or ''}"
        ).rstrip()
    if has_odd_overlap(run):
        yield (
            f"The samples' overlap, {mean_overlap(run.aligned)[0]:.3f}, is far from {name}'s own "
            f"estimate at t = 0, {run.trajectory.overlap[0]:.3f}. They may be biased; try a higher "
            "effort."
        )
    if run.log.figures.get("repaired") and "moves" not in run.log.figures:
        yield (
            f"The {run.log.figures['repaired']} chains that the last flips mended are solutions, "
            "but not fair samples, so they do not count as converged."
        )


def _overlap_through_covariance(run: ReportView) -> float | None:
    """Return the mean of wΣw′ over pairs of samples, divided by the mean of wΣw."""
    weights, covariance = run.aligned.astype(float), run.instance.covariance
    if covariance is None or len(weights) < 2:
        return None
    images = through(covariance, weights)
    return float(
        (images.sum(0) @ weights.sum(0) / np.sum(images * weights) - 1) / (len(weights) - 1)
    )


def _unchecked(run: ReportView, name: str) -> Iterator[str]:
    """Yield a warning if the problem lies outside the range where SL is known to be accurate."""
    n, advice = run.instance.n, exact_moves_advice(run.model, run.instance)
    if not run.log.independent:
        why = "the patterns are not independent"
    elif run.instance.offsets is not None:
        why = "the patterns have offsets"
    elif is_unforeseen(run.model, run.instance):
        why = "the theory does not cover a tilt"
    elif run.model.prior.weight_count:
        why = "the weights have scales of their own"
    elif n < (TINY_N if advice and run.model.prior.on_sphere else SMALL_N):
        why = f"N = {n} is small, and message passing is exact only at large N"
    elif is_rough(run.model, n):
        why = "the network's units are too few, too small or too sharp"
    elif (
        run.instance.covariance is not None
        and (size := effective_size(run.instance.covariance, n)) < SMALL_N
    ):
        why = f"the covariance is worth only {size:.0f} equal modes"
    elif (on := weights_on(run.model.prior, n)) < TINY_N:
        why = f"only about {on:.0f} weights are on"
    elif is_near_capacity(run.model, run.trajectory, _overlap_through_covariance(run)):
        why = "the patterns leave little room"
    else:
        return
    warning = f"The samples are unchecked: {why}, so SL with {name} may be biased."
    if "moves" not in run.log.figures:
        warning += f" {advice or 'jaxsl has no exact moves to correct it for this prior.'}"
    yield warning


def of_localization(stage: Localization, run: ReportView) -> Iterator[str]:
    """Yield every warning about a stage of SL, the gravest first."""
    name, fraction = stage.drift.upper(), fineness(stage.schedule, stage.drift, run.model.prior)
    misapplied = is_misapplied(stage, run)
    if misapplied and not run.corrected:
        yield (
            f"The patterns are correlated, and {name} assumes independent entries: its samples are "
            'biased, even those that are ok. Use method="auto" (--method auto).'
        )
    if not run.ok.all() and run.separable is not False:
        yield _failure(run, name, misapplied)
    if run.ok.any() and not run.corrected:
        if fraction < TOO_COARSE:
            yield (
                f"SL took only {fraction:.0%} of its usual steps, so the samples are biased. Raise "
                "the effort."
            )
        yield from _convergence(run, name, fraction >= TOO_COARSE)
        yield from _bias(run, name)
        if not misapplied:
            yield from _unchecked(run, name)


def is_refuted(run: ReportView, prediction: Prediction | None = None) -> bool:
    """Return whether SL cannot be trusted in this run, and no exact moves have corrected it.

    That is so where it may have missed a mode, for AMP on correlated patterns, where the samples
    contradict the drift's own overlap, and where the theory says that SL fails. The theory is asked
    unless its `prediction` is given.
    """
    if _may_miss_a_mode(run):
        return True
    first = next(iter(run.stages.values()))
    if first.family != "localization" or run.exact or not run.ok.any():
        return False
    if is_misapplied(first, run) or has_odd_overlap(run):
        return True
    if prediction is None and run.log.independent:
        prediction = predict(run.model, run.instance, True, False, False)
    return prediction is not None and prediction.sl_fails
