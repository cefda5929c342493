"""`sample` and `refine`: the eager way to draw samples."""

import dataclasses
import functools
import time
from typing import Any, Literal

from jaxtyping import PRNGKeyArray

from jaxsl.inference.drifts import Variances
from jaxsl.io.memory import device_memory
from jaxsl.io.storage.writing import PathLike, reserved
from jaxsl.models.checks import checked_problem
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, with_targets
from jaxsl.models.parameters import count
from jaxsl.numerics.compiling import is_traced
from jaxsl.numerics.hardware import working_on
from jaxsl.runs.batches import run_batches
from jaxsl.runs.checkpoint import open_checkpoint
from jaxsl.runs.conclusion import conclude, continued
from jaxsl.runs.devices import Devices, place
from jaxsl.runs.engine import Engine
from jaxsl.runs.facts import gather_facts
from jaxsl.runs.plan import stage_kind
from jaxsl.runs.planning import Request, corrected_plan, decide, make_plan
from jaxsl.runs.progress import progress_bar
from jaxsl.runs.result import Result
from jaxsl.sampling.keys import as_key
from jaxsl.sampling.localization.schedule import Schedule
from jaxsl.sampling.localization.validity import is_near_capacity
from jaxsl.sampling.mcmc.samplers import REFINE
from jaxsl.sampling.options import Options
from jaxsl.sampling.units import source_of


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
