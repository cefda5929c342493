"""The reasons not to trust the samples of SL, in words. `name` is that of the drift."""

from collections.abc import Iterator

import numpy as np

from jaxsl.sampling.judging import mean_overlap
from jaxsl.sampling.outcome import Findings

# The samples' overlap and the drift's own estimate at t = 0 are two routes to one number. They
# may differ by this much, beyond three standard errors, before one of them must be biased.
_OVERLAP_GAP = 0.03
# Message passing is exact as N → ∞. Below this N its error in the overlap can pass 0.02.
# Fitted: `python -m benchmarks.constants small-n`.
_SMALL_N = 50


def _failure(run: Findings, name: str, misapplied: bool) -> str:
    broken = int((~np.isfinite(run.weights).all(axis=1)).sum())
    if run.separable and np.all(run.model.factor.support[0] == 0):
        return (
            f"{run.failed}, although the patterns are separable: the solutions are too thin for "
            f"{name}. Centring or rescaling the columns may help, or CrossEntropy."
        )
    if misapplied:
        return f"{run.failed}: {name} broke down on these patterns."
    if run.figures["collapsed"] == len(run.ok) and not run.trajectory.converged[0]:
        return (
            f"{run.failed}: the variance collapsed to zero, so {name} finds no room between the "
            f"constraints. α = {run.instance.alpha:.4g} is probably beyond capacity, and no "
            "weight vector separates these patterns with this margin. Use fewer patterns or a "
            "lower margin, or allow errors with ErrorCount or CrossEntropy."
        )
    if broken:
        return f"{run.failed}: {name} diverged to NaN in {broken}. More damping may help."
    return (
        f"{run.failed}: they end with a median of {np.median(run.errors[~run.ok]):g} broken "
        "constraints, and are left out of the overlap. A higher effort may help, unless α is past "
        "what SL can sample."
    )


def _convergence(run: Findings, name: str) -> Iterator[str]:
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
    moving = int((run.ok & ~run.converged).sum())
    if moving and run.figures.get("rhat") is None and trajectory.converged[:-1].all():
        yield f"{name} had not converged at the final time in {moving} ok chains."
    if run.figures["held"]:
        yield (
            f"In {run.figures['held']} chains {name} had to hold a precision positive, so their "
            "drift was approximate."
        )


def _bias(run: Findings, name: str) -> Iterator[str]:
    (overlap, error), expected = mean_overlap(run.weights[run.ok]), run.trajectory.overlap[0]
    if run.trajectory.converged[0] and abs(overlap - expected) > _OVERLAP_GAP + 3 * error:
        yield (
            f"The samples' overlap, {overlap:.3f}, is far from {name}'s own estimate at t = 0, "
            f"{expected:.3f}. They may be biased; try a higher effort."
        )
    if run.instance.n < _SMALL_N:
        yield (
            f"N = {run.instance.n} is small, and message passing is exact only at large N. "
            "Expect a bias of order 1/N, which HMC removes on the sphere."
        )


def of_run(run: Findings, name: str, needs_independence: bool) -> Iterator[str]:
    """Every warning that applies, the gravest first."""
    misapplied = needs_independence and not run.independent
    if misapplied and not run.corrected:
        yield (
            f"The patterns are correlated, and {name} assumes independent entries: its samples are "
            'biased, even those that are ok. Use method "vamp" or "auto".'
        )
    if not run.ok.all() and run.separable is not False:
        yield _failure(run, name, misapplied)
    if run.ok.any() and not run.corrected:
        yield from _convergence(run, name)
        yield from _bias(run, name)
