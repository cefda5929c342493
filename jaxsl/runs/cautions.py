"""The reasons not to trust a run, in words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxsl.runs.diagnosis import faulty_rows, separable

if TYPE_CHECKING:
    from jaxsl.runs.result import Result

# The samples' overlap and the drift's own estimate at t = 0 are two routes to one number. They
# may differ by this much, beyond three standard errors, before one of them must be biased.
_OVERLAP_GAP = 0.03
# Message passing is exact as N → ∞. Below this N its error in the overlap can pass 0.02.
_SMALL_N = 50


def _drift(result: "Result") -> str:
    return str(result.settings["drift"]).upper()


def _failures(result: "Result") -> Iterator[str]:
    chains, failed = len(result.ok), int((~result.ok).sum())
    report, name = result._report, _drift(result)
    broken = int((~np.isfinite(result.weights).all(axis=1)).sum())
    if not failed:
        return
    count = "No chain is ok" if failed == chains else f"{failed} of {chains} chains are not ok"
    possible = separable(result.instance, result.model.factor) if failed == chains else None
    if possible is False:
        yield (
            f"{count}: no weight vector separates these patterns, as a linear program confirms, so "
            "they are beyond capacity. Allow errors with ErrorCount or CrossEntropy (--factor "
            "error-count, --factor cross-entropy)."
        )
    elif possible and np.all(result.model.factor.support[0] == 0):
        yield (
            f"{count}, although the patterns are separable: the solutions are too thin for {name}. "
            "Centring or rescaling the columns may help, or CrossEntropy."
        )
    elif _drift(result) == "AMP" and not report.independent:
        yield f"{count}: AMP broke down on these patterns."
    elif report.collapsed == chains and not result.trajectory.converged[0]:
        yield (
            f"{count}: the variance collapsed to zero, so {name} finds no room between the "
            f"constraints. α = {result.instance.alpha:.4g} is probably beyond capacity, and no "
            "weight vector separates these patterns with this margin. Use fewer patterns or a "
            "lower margin, or allow errors with ErrorCount or CrossEntropy."
        )
    elif broken:
        yield f"{count}: {name} diverged to NaN in {broken}. More damping may help."
    else:
        errors = np.median(result.errors[~result.ok])
        yield (
            f"{count}: they end with a median of {errors:g} broken constraints, and are left out "
            "of the overlap. A higher effort may help, unless α is past what SL can sample."
        )


def _convergence(result: "Result") -> Iterator[str]:
    trajectory, name = result.trajectory, _drift(result)
    if not result.ok.any():
        return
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
    moving = int((result.ok & ~result.converged).sum())
    if moving and result._report.rhat is None and trajectory.converged[:-1].all():
        yield f"{name} had not converged at the final time in {moving} ok chains."
    if result._report.held:
        yield (
            f"In {result._report.held} chains {name} had to hold a precision positive, so their "
            "drift was approximate."
        )


def _annealing(result: "Result") -> Iterator[str]:
    if not result.ok.all():
        yield (
            f"{(~result.ok).sum()} of {len(result.ok)} chains froze before they met every "
            "constraint. A higher effort anneals more slowly."
        )
    if result.ok.any() and not result.converged.any():
        yield (
            "The chains did not mix in their sweeps at the target measure. The ok samples are "
            "valid, but may be biased."
        )


def cautions(result: "Result", overlap: float, error: float) -> Iterator[str]:
    """Every warning that applies to a result, the gravest first."""
    yield from faulty_rows(result.instance, result.model.factor)
    if result.method == "anneal":
        yield from _annealing(result)
        return
    rhat = result._report.rhat
    if rhat is not None and result.converged.any() and not np.isnan(rhat):
        yield from _failures(result)
        return  # HMC has mixed, and so has made up for whatever SL did
    if rhat is not None and not np.isnan(rhat):
        yield f"HMC did not mix: R-hat is {rhat:.3g}. SL's bias may remain; raise refine."
    if _drift(result) == "AMP" and not result._report.independent:
        yield (
            "The patterns are correlated, and AMP assumes independent entries: its samples are "
            'biased, even those that are ok. Use method "vamp" or "auto".'
        )
    yield from _failures(result)
    yield from _convergence(result)
    expected = float(result.trajectory.overlap[0])
    if result.trajectory.converged[0] and abs(overlap - expected) > _OVERLAP_GAP + 3 * error:
        yield (
            f"The samples' overlap, {overlap:.3f}, is far from {_drift(result)}'s own "
            f"estimate at t = 0, {expected:.3f}. They may be biased; try a higher effort."
        )
    if result.instance.n < _SMALL_N and result.ok.any():
        yield (
            f"N = {result.instance.n} is small, and message passing is exact only at large N. "
            "Expect a bias of order 1/N, which HMC removes on the sphere."
        )
