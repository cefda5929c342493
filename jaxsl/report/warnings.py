"""The reasons not to trust a run, gathered from its data and from each of its stages."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jaxsl.inference.separation import is_polytope, separable
from jaxsl.models.declared import has_atoms
from jaxsl.models.factor import hull
from jaxsl.report import exact_moves
from jaxsl.report.advice import ALLOW_ERRORS
from jaxsl.report.data_faults import faulty_rows
from jaxsl.report.findings import Findings
from jaxsl.report.localization import of_localization
from jaxsl.sampling.sampler import Stage

# By a stage's family.
_WARNINGS: dict[str, Callable[[Any, Findings], Iterator[str]]] = {
    "localization": of_localization,
    "anneal": exact_moves.of_annealing,
    "sphere": exact_moves.of_sphere,
    "whitened": exact_moves.of_whitened,
    "single": exact_moves.of_single_weights,
    "slab": exact_moves.of_single_weights,
    "independent": exact_moves.of_independent,
    "gibbs": exact_moves.of_single_weights,
}

# With a smaller share of the chains ok, it is asked whether there is any volume.
_FEW_OK = 0.1


def _why_none(findings: Findings) -> str:
    if is_polytope(findings.model, findings.instance):
        return (
            "the polytope of the constraints is empty, or has no volume, as a weighted sum of them "
            "proves. So no weight vector separates these patterns within the prior's support"
        )
    margin = float(hull(findings.model.factor)[0])
    return (
        "no weight vector separates these patterns"
        + (f" with a margin of {margin:g}" if margin else "")
        + ", as a weighted sum of them proves, so they are beyond capacity"
    )


def _of_any_stage(_: Stage, findings: Findings) -> Iterator[str]:
    if not findings.ok.all():
        yield f"{findings.failed}."
    if not (findings.corrected or findings.converged[findings.ok].all()):
        yield "Not every chain converged. The ok samples are valid, but may be biased."


def _may_be_on_walls(findings: Findings) -> bool:
    """Between opposite walls there is no volume, and yet rounding can put a few chains there."""
    prior = findings.model.prior
    return bool(findings.ok.mean() < _FEW_OK) and not (prior.discrete or has_atoms(prior))


def gather_warnings(findings: Findings) -> Iterator[str]:
    """Every warning that applies, the gravest first."""
    yield from faulty_rows(findings.instance, findings.model.factor)
    if not findings.ok.any():
        findings = dataclasses.replace(
            findings, separable=separable(findings.model, findings.instance)
        )
    elif _may_be_on_walls(findings) and separable(findings.model, findings.instance) is False:
        findings = dataclasses.replace(findings, separable=False)
    if findings.separable is False:
        yield f"{findings.failed}: {_why_none(findings)}. {findings.for_a_table}{ALLOW_ERRORS}"
    for stage in reversed(findings.stages.values()):
        yield from _WARNINGS.get(stage.family, _of_any_stage)(stage, findings)
        if not stage.needs_start:  # so it owes nothing to those before it
            return
        findings = dataclasses.replace(findings, corrected=findings.exact)
