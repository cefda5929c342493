"""`sample` and `refine`: the eager way to draw samples."""

import dataclasses
import time
from typing import Any, Literal

from jaxtyping import PRNGKeyArray

from jaxsl.io.storage.archive import PathLike
from jaxsl.models.checks import check_factor
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, is_traced
from jaxsl.runs.batches import run_batches
from jaxsl.runs.checkpoint import open_checkpoint
from jaxsl.runs.conclusion import conclude, continued
from jaxsl.runs.devices import Devices, place
from jaxsl.runs.engine import Engine
from jaxsl.runs.plan import make_plan
from jaxsl.runs.progress import progress_bar
from jaxsl.runs.result import Result
from jaxsl.sampling.keys import as_key
from jaxsl.sampling.localization.schedule import Schedule
from jaxsl.sampling.mcmc.hmc import REFINE, Hmc
from jaxsl.sampling.message_passing.independence import spectrum
from jaxsl.sampling.options import Options, Variances, check_problem
from jaxsl.sampling.patterns import Patterns


def _check_input(key: Any, model: Model, instance: Instance) -> None:
    check_problem(model, instance)
    if is_traced(key, model, instance):
        raise TypeError(
            "jaxsl.sample reads its input to choose a method, so it cannot run under jit, vmap or "
            "grad. Use jaxsl.localize, jaxsl.hmc or jaxsl.anneal, which are pure."
        )
    check_factor(model.factor)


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
        key: a JAX random key. The same key and settings give the same samples.
        method: "amp" and "vamp" are stochastic localization with that drift. The first is the
            fastest, and needs patterns with independent entries. "auto" tests the patterns,
            chooses between them, and refines the samples where SL alone is not accurate enough.
            "hmc" is exact MCMC on the sphere, started from SL. "anneal" is MCMC for binary weights.
        effort: multiplies the number of steps. The bias of the steps falls about as 1/effort.
        refine: moves of HMC that follow SL, and remove its bias. 0 for none.
        draws: further moves of HMC, kept in `.draws`; 40 by default for "hmc".
        drift: that of the SL run which starts "hmc". By default it is chosen as for "auto".
        schedule: "tuned", the paper's "uniform", or a `TunedSchedule` or `UniformSchedule`.
        variances: "scalar", or "site" for the paper's AMP with a variance for each weight.
        precision: of AMP's matrix products. "auto" takes bfloat16 only on hardware where it is
            faster. The samples are as accurate in both.
        batch: chains that run together. They share a stopping rule, so this affects the samples.
        devices: how many to spread each batch over, or a list of them; by default all, on every
            host. This changes the samples only by rounding.
        pattern_shards: blocks of rows to cut the patterns into; by default as few as fit.
        checkpoint: a file that is replaced after each batch. It is yours to delete afterwards.
        resume: continue from that file, if it exists. The samples are those of an unbroken run.
        progress: whether to show a bar. By default, for a long run in a terminal or a notebook.
    """
    began = time.perf_counter()
    _check_input(key, model, instance)
    key, placement = as_key(key), place(instance, devices, pattern_shards)
    options = Options(effort, refine, draws, drift, schedule, variances, precision)
    patterns = Patterns(instance, placement.by_pattern)
    plan = make_plan(model, instance, spectrum(patterns), placement, method, chains, batch, options)
    saved = open_checkpoint(checkpoint, resume, plan, key, model, instance, placement)
    engine = Engine(plan.samplers, model, patterns, placement)
    with progress_bar(f"Sampling {chains} chains", placement.leads and progress) as report:
        arrays = run_batches(engine, plan, key, report, saved)
    return conclude(plan, key, model, instance, arrays, placement.devices[0].platform, began)


def refine(
    result: Result,
    moves: int = REFINE,
    draws: int = 0,
    *,
    devices: Devices = None,
    progress: bool | None = None,
) -> Result:
    """Continue the `ok` chains of an SL result by exact HMC, which removes what bias they have.

    `moves` is `refine` of `sample`, which also explains the others. A result that is already
    refined is run again from its key, with `moves` more moves.
    """
    began = time.perf_counter()
    model, instance, plan = result.model, result.instance, result._plan
    earlier = result.settings.get("refine", 0) + result.settings.get("draws", 0)
    options = Options(refine=earlier + count("moves", moves), draws=count("draws", draws, least=0))
    hmc = Hmc.planned(model, instance, options)
    if earlier:
        settings = result.settings | hmc.settings()
        return sample(result.key, model, instance, devices=devices, progress=progress, **settings)
    plan = dataclasses.replace(plan, samplers=(*plan.samplers, hmc))
    plan.check_memory(instance)
    placement = place(instance, devices, None)
    engine = Engine([hmc], model, Patterns(instance, placement.by_pattern), placement)
    with progress_bar("Refining", placement.leads and progress) as report:
        arrays = run_batches(engine, plan, result.key, report, start=result.weights)
    return continued(result, plan, arrays, began)
