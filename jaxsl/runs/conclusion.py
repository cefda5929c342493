"""From the arrays of all batches to a `Result`."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxsl._version import __version__
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, without_targets
from jaxsl.runs.batches import merged_trajectory
from jaxsl.runs.engine import Engine
from jaxsl.runs.plan import Plan
from jaxsl.runs.result import Log, Result
from jaxsl.sampling.outcome import Arrays, Figures
from jaxsl.sampling.sampler import Stage


def _fields(plan: Plan, arrays: Arrays) -> dict[str, Any]:
    """Those of a `Result` that follow from the final weights."""
    fields: dict[str, Any] = {name: arrays[name] for name in ("weights", "ok", "errors")}
    settled = arrays["converged"]
    if "geometry" in plan.settings:  # exact moves vouch only for a chain that is at a solution
        settled = settled & arrays["ok"]
    fields |= {"converged": None, "_settled": settled}
    draws = arrays["draws"] if plan.settings.get("draws") else None
    return fields | {"stabilities": None, "settings": plan.settings, "draws": draws}


def _figures(samplers: Sequence[Stage], arrays: Arrays) -> Figures:
    return {name: x for sampler in samplers for name, x in sampler.figures(arrays).items()}


def conclude(plan: Plan, key: PRNGKeyArray, engine: Engine, arrays: Arrays, began: float) -> Result:
    """The result of a whole run, which began at this `time.perf_counter()`."""
    source, device = engine.source, engine.placement.devices[0].platform
    return result_of(
        plan, key, source.model, source.given, arrays, began, device, source.fingerprint
    )


def result_of(
    plan: Plan,
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    arrays: Arrays,
    began: float,
    device: str = "cpu",
    fingerprint: tuple[int, ...] | None = None,
) -> Result:
    """Return the result that these arrays make, of a run on this kind of device."""
    versions = {"jax": jax.__version__, "jaxsl": __version__, "device": device}
    figures, seconds = _figures(plan.samplers, arrays), time.perf_counter() - began
    return Result(
        **_fields(plan, arrays),
        trajectory=merged_trajectory(arrays),
        key=key,
        model=without_targets(model),
        instance=instance,
        _log=Log(plan.stages, plan.reason, plan.independent, seconds, versions, figures),
        _fingerprint=fingerprint,
    )


def continued(earlier: Result, plan: Plan, arrays: Arrays, began: float) -> Result:
    """An earlier result, after the last stage of this plan has continued its chains."""
    log = dataclasses.replace(
        earlier._log,
        stages=plan.stages,
        seconds=earlier._log.seconds + time.perf_counter() - began,
        figures=earlier._log.figures | _figures(plan.samplers[-1:], arrays),
    )
    fields = _fields(plan, {"converged": earlier._findings.converged} | arrays)
    return dataclasses.replace(earlier, **fields, _log=log)
