"""The reasons not to trust a run, gathered from its data and from each of its samplers."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxsl.runs.report.data_faults import faulty_rows, separable
from jaxsl.sampling.outcome import Findings
from jaxsl.sampling.sampler import Sampler


def gather_warnings(samplers: Sequence[Sampler[Any]], findings: Findings) -> Iterator[str]:
    """Every warning that applies, the gravest first."""
    yield from faulty_rows(findings.instance, findings.model.factor)
    if not findings.ok.any():
        possible = separable(findings.instance, findings.model.factor)
        findings = dataclasses.replace(findings, separable=possible)
    if findings.separable is False:
        yield (
            f"{findings.failed}: no weight vector separates these patterns, as a linear program "
            "confirms, so they are beyond capacity. Allow errors with ErrorCount or CrossEntropy "
            "(--factor error-count, --factor cross-entropy)."
        )
    for sampler in reversed(samplers):
        yield from sampler.warnings(findings)
        if sampler.corrects(findings):
            findings = dataclasses.replace(findings, corrected=True)
