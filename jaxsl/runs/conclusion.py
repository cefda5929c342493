"""From the arrays of all batches to a `Result`, on which each sampler reports."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxsl._version import __version__
from jaxsl.runs.batches import merged_trajectory
from jaxsl.runs.engine import Engine
from jaxsl.runs.plan import Plan
from jaxsl.runs.record import Report
from jaxsl.runs.result import Result
from jaxsl.sampling.outcome import Arrays, Figures
from jaxsl.sampling.sampler import Sampler


def _reported(
    samplers: Sequence[Sampler[Any]], plan: Plan, arrays: Arrays
) -> tuple[dict[str, Any], Figures]:
    """The fields of a `Result` that follow from the final weights, and the samplers' figures."""
    weights, ok, errors = arrays["weights"], arrays["ok"], arrays["errors"]
    figures: Figures = {}
    for sampler in samplers:
        verdict = sampler.report(arrays, ok)
        arrays, figures = arrays | {"converged": verdict.converged}, figures | verdict.figures
    fields: dict[str, Any] = {"weights": weights, "stabilities": None, "ok": ok, "errors": errors}
    fields |= {"converged": arrays["converged"], "settings": plan.settings}
    draws = plan.settings.get("draws")
    return fields | {"draws": arrays["draws"][:, -draws:] if draws else None}, figures


def conclude(
    plan: Plan,
    key: PRNGKeyArray,
    engine: Engine,
    arrays: Arrays,
    began: float,
) -> Result:
    """The result of a whole run, which began at this `time.perf_counter()`."""
    fields, figures = _reported(plan.samplers, plan, arrays)
    model, device = engine.source.model, engine.placement.devices[0].platform
    versions = {"jax": jax.__version__, "jaxsl": __version__, "device": device}
    report = Report(plan.reason, plan.independent, time.perf_counter() - began, versions, figures)
    given = {
        "key": key,
        "model": model,
        "instance": engine.source.given,
        "_fingerprint": engine.source.fingerprint,
    }
    return Result(**fields, **given, trajectory=merged_trajectory(arrays), _report=report)  # type: ignore[arg-type]


def continued(earlier: Result, plan: Plan, arrays: Arrays, began: float) -> Result:
    """An earlier result, after the last sampler of this plan has continued its chains."""
    arrays = {"converged": earlier.converged} | arrays
    fields, figures = _reported(plan.samplers[-1:], plan, arrays)
    report = dataclasses.replace(
        earlier._report,
        seconds=earlier._report.seconds + time.perf_counter() - began,
        figures=earlier._report.figures | figures,
    )
    return dataclasses.replace(earlier, **fields, _report=report)
