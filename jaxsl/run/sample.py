"""From the arrays of all batches to a `Result`.

`sample` and `refine`: the eager way to draw samples.
"""

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any, Literal

import jax
from jaxtyping import PRNGKeyArray

from jaxsl._version import __version__
from jaxsl.backend.compiling import is_traced
from jaxsl.backend.hardware import working_on
from jaxsl.backend.memory import device_memory
from jaxsl.inference.fixed_point import Variances
from jaxsl.io.archive import PathLike, reserved
from jaxsl.keys import as_key
from jaxsl.mcmc.stages import REFINE
from jaxsl.models.checks import checked_problem
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, with_targets, without_targets
from jaxsl.models.parameters import count
from jaxsl.run.checkpoint import open_checkpoint
from jaxsl.run.devices import Devices, place, source_of
from jaxsl.run.engine import Engine, progress_bar
from jaxsl.run.execute import merged_trajectory, run_batches
from jaxsl.run.plan import Plan, stage_kind
from jaxsl.run.planning import Request, corrected_plan, decide, gather_facts, make_plan
from jaxsl.run.result import Log, Result
from jaxsl.sl.schedule import Schedule
from jaxsl.sl.validity import is_near_capacity
from jaxsl.stage import Arrays, Figures, Options, Stage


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


def _checked(key: PRNGKeyArray, model: Model, instance: Instance) -> Model:
    model = checked_problem(model, instance)
    if is_traced(key, model, instance):
        raise TypeError(
            "jaxsl.sample reads its input to choose a method, so it cannot run under jit, vmap or "
            "grad. Use jaxsl.localize, jaxsl.hmc or jaxsl.anneal, which are pure."
        )
    return model


def sample(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    chains: int = 128,
    *,
    method: str = "auto",
    effort: float = 1.0,
    refine: int | None = None,
    draws: int | None = None,
    budget: int | None = None,
    geometry: str | None = None,
    drift: Literal["amp", "vamp"] | None = None,
    schedule: Schedule | str = "tuned",
    variances: Variances = "scalar",
    precision: Literal["auto", "float32", "bfloat16"] = "auto",
    batch: int | None = None,
    devices: Devices = None,
    pattern_shards: int | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    progress: bool | None = None,
) -> Result:
    """Draw one independent sample a chain.

    Args:
        key: a JAX random key. The same key and settings repeat a run, but for a GPU's rounding.
        method: "auto" takes stochastic localization (SL) alone where that is known to be accurate,
            and else exact moves: HMC, or those of single weights for a prior with atoms. "amp" and
            "vamp" are SL with that drift. The first is the fastest, and needs patterns with
            independent entries. "hmc" is HMC, and "anneal" is MCMC for binary weights.
        effort: multiplies the steps of SL, whose bias falls about as 1/effort, and the `budget`.
            From 0.001 to 1000.
        refine: the least number of exact moves. 0 for none.
        draws: further states of those moves, kept in `.draws`; 40 by default for "hmc".
        budget: they go on until they have mixed, or would pass this many. By default 2·10⁹/MN, but
            from 200 to 5,000; for single weights 3·10⁷/MN, from 64 to 3,000.
        geometry: that of the moves. "whitened" HMC fits itself to the patterns. "sphere" treats
            all directions alike, and starts from SL, as "single" does. "slab" switches
            `Sparse` weights while the others make room. By default, the fastest.
        drift: that of the SL run which starts "hmc". By default it suits the patterns.
        schedule: "tuned", the paper's "uniform", or a `TunedSchedule` or `UniformSchedule`.
        variances: "scalar", or "site" for the paper's AMP with a variance for each weight.
        precision: of AMP's matrix products. "auto" takes bfloat16 only where it is faster, and the
            samples are as accurate. A channel needs float32.
        batch: chains that run together. They share a stopping rule, so this affects the samples.
        devices: how many to spread each batch over, or a list of them; by default all, on every
            host. This changes the samples only by rounding.
        pattern_shards: blocks of rows to cut the patterns into; by default as few as fit.
        checkpoint: a file that is replaced after each batch. It is yours to delete afterwards.
        resume: continue from that file, if it exists. The run goes on as if it were unbroken.
        progress: whether to show a bar. By default, for a long run in a terminal or a notebook.
    """
    began = time.perf_counter()
    model = _checked(key, model, instance)
    key, placement = as_key(key), place(instance, devices, pattern_shards)
    options = Options(
        effort, refine, draws, drift, schedule, variances, precision, geometry, budget
    )
    request = Request(method, chains, batch, options)
    own_checkpoint = checkpoint if placement.leads else None
    with working_on(placement.home), device_memory(), reserved(own_checkpoint):
        source = source_of(model, instance, placement.put, placement.fetch)
        plan = make_plan(source, placement, request)
        plan, saved = open_checkpoint(
            checkpoint, resume, key, instance, source, placement, request, plan
        )
        engine = Engine(plan.samplers, source, placement)
        with progress_bar(f"Sampling {chains} chains", placement.leads and progress) as report:
            arrays = run_batches(engine, plan, key, report, saved)
        if corrected := corrected_plan(source, placement, request, plan, arrays):
            plan, engine = corrected, Engine(corrected.samplers, source, placement)
            with progress_bar("Correcting by exact moves", placement.leads and progress) as report:
                arrays = run_batches(engine, plan, key, report, saved and saved.anew(plan))
        return conclude(plan, key, engine, arrays, began)


def refine(
    result: Result,
    moves: int = REFINE,
    draws: int = 0,
    *,
    devices: Devices = None,
    progress: bool | None = None,
) -> Result:
    """Continue the `ok` chains of an SL result by exact moves, which remove what bias they have.

    `moves` is `refine` of `sample`, which also explains the others. A result that is already
    refined is run again from its key, with `moves` more moves.
    """
    began = time.perf_counter()
    instance, plan = result._unchanged_instance, result._plan
    model = with_targets(result.model, instance)
    earlier = result.settings.get("refine", 0) + result.settings.get("draws", 0)
    options = Options(refine=earlier + count("moves", moves), draws=count("draws", draws, least=0))
    settings: dict[str, Any] = result.settings | {"refine": options.refine, "draws": options.draws}
    if earlier:
        return sample(result.key, model, instance, devices=devices, progress=progress, **settings)
    placement = place(instance, devices, None)
    with working_on(placement.home), device_memory():
        source = source_of(model, instance, placement.put, placement.fetch)
        near_capacity = functools.partial(is_near_capacity, model, result.trajectory)
        geometry = decide(gather_facts(source, plan.independent, near_capacity)).geometry
        moves_stage = stage_kind(geometry).planned(
            model, instance, dataclasses.replace(options, geometry=geometry)
        )
        plan = dataclasses.replace(
            plan, stages=(*plan.stages, geometry), samplers=(*plan.samplers, moves_stage)
        )
        plan.check_memory(instance, placement)
        engine = Engine([moves_stage], source, placement)
        with progress_bar("Refining", placement.leads and progress) as report:
            arrays = run_batches(engine, plan, result.key, report, start=result.weights)
        return continued(result, plan, arrays, began)
