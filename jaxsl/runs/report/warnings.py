"""The reasons not to trust a run, gathered from its data and from each of its samplers."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxsl.runs.report.data_faults import faulty_rows
from jaxsl.runs.report.separation import separable
from jaxsl.sampling.advice import ALLOW_ERRORS
from jaxsl.sampling.outcome import Findings
from jaxsl.sampling.sampler import Sampler


def gather_warnings(samplers: Sequence[Sampler[Any]], findings: Findings) -> Iterator[str]:
    """Every warning that applies, the gravest first."""
    yield from faulty_rows(findings.instance, findings.model.factor)
    if not findings.ok.any():
        possible = separable(findings.instance, findings.model.factor)
        if possible is False or findings.model.prior.on_sphere:
            findings = dataclasses.replace(findings, separable=possible)
    if findings.separable is False:
        margin = float(findings.model.factor.support[0])
        yield (
            f"{findings.failed}: no weight vector separates these patterns"
            + (f" with a margin of {margin:g}" if margin else "")
            + f", as a weighted sum of them proves, so they are beyond capacity. {ALLOW_ERRORS}"
        )
    for sampler in reversed(samplers):
        yield from sampler.warnings(findings)
        if not sampler.needs_start:  # so it owes nothing to those before it
            return
        if sampler.corrects(findings):
            findings = dataclasses.replace(findings, corrected=True)
