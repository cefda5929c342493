"""The reasons not to trust a run, gathered from its data and from each of its samplers."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxsl.runs.report.data_faults import faulty_rows
from jaxsl.runs.report.separation import is_polytope, separable
from jaxsl.sampling.advice import ALLOW_ERRORS
from jaxsl.sampling.outcome import Findings
from jaxsl.sampling.sampler import Sampler


def _why_none(findings: Findings) -> str:
    if is_polytope(findings.model, findings.instance):
        return (
            "the polytope of the constraints is empty, or has no volume, as a weighted sum of them "
            "proves. So no weight vector separates these patterns within the prior's support"
        )
    margin = float(findings.model.factor.support[0])
    return (
        "no weight vector separates these patterns"
        + (f" with a margin of {margin:g}" if margin else "")
        + ", as a weighted sum of them proves, so they are beyond capacity"
    )


def gather_warnings(samplers: Sequence[Sampler[Any]], findings: Findings) -> Iterator[str]:
    """Every warning that applies, the gravest first."""
    yield from faulty_rows(findings.instance, findings.model.factor)
    if not findings.ok.any():
        findings = dataclasses.replace(
            findings, separable=separable(findings.model, findings.instance)
        )
    if findings.separable is False:
        yield f"{findings.failed}: {_why_none(findings)}. {ALLOW_ERRORS}"
    for sampler in reversed(samplers):
        yield from sampler.warnings(findings)
        if not sampler.needs_start:  # so it owes nothing to those before it
            return
        if sampler.corrects(findings):
            findings = dataclasses.replace(findings, corrected=True)
