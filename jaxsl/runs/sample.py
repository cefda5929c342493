"""`sample` and `refine`: the eager way to draw samples."""

import dataclasses
import time
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl._version import __version__
from jaxsl.io.archive import PathLike
from jaxsl.models.checks import check_factor
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, is_traced
from jaxsl.models.random import as_key
from jaxsl.runs.batches import merged_trajectory, run_batches
from jaxsl.runs.checkpoint import Checkpoint, identity
from jaxsl.runs.choice import choose_drift
from jaxsl.runs.devices import Devices, place
from jaxsl.runs.engine import Arrays, Engine
from jaxsl.runs.plan import REFINE, plan
from jaxsl.runs.progress import progress_bar
from jaxsl.runs.result import Report, Result
from jaxsl.sampling.diagnostics import exact_stabilities, judge
from jaxsl.sampling.methods import Variances, check_choice, check_hmc, check_problem
from jaxsl.sampling.mixing import greatest_rhat, mixing
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.schedule import Schedule


def _judged(
    model: Model, instance: Instance, settings: dict[str, Any], arrays: Arrays
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of a `Result`, and those of its `Report`, that follow from the final weights."""
    weights = arrays["weights"]
    stabilities = exact_stabilities(instance, weights)
    ok, errors = judge(jax.device_get(model), weights.astype(float), stabilities)
    fields = {"weights": weights, "stabilities": stabilities, "ok": ok, "errors": errors}
    fields |= {
        "converged": arrays["converged"],
        "draws": arrays["draws"] if settings.get("draws") else None,
    }
    if "draws" not in arrays or not ok.any():
        return fields, {}
    ess, rhat = mixing(arrays["draws"][ok])
    if not np.isnan(rhat):  # once HMC has mixed, it no longer matters how SL fared
        fields["converged"] = ok & (rhat < greatest_rhat(*arrays["draws"][ok].shape[:2]))
    return fields, {"ess": ess, "rhat": rhat, "acceptance": float(arrays["acceptance"][ok].mean())}


def sample(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    chains: int = 128,
    *,
    method: Literal["auto", "amp", "vamp", "hmc", "anneal"] = "auto",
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
    check_problem(model, instance)
    if is_traced(key, model, instance):
        raise TypeError(
            "jaxsl.sample reads its input to choose a method, so it cannot run under jit, vmap or "
            "grad. Use jaxsl.localize, jaxsl.hmc or jaxsl.anneal, which are pure."
        )
    if resume and checkpoint is None:
        raise ValueError("resume needs the checkpoint to continue from.")
    key = as_key(key)
    check_choice("method", method, ("auto", "amp", "vamp", "hmc", "anneal"))
    check_factor(model.factor)

    placement = place(instance, devices, pattern_shards)
    patterns = Patterns(instance, placement.by_pattern)
    choice = choose_drift(method, drift, variances, patterns)
    settings = plan(
        model, instance, choice, placement, method=method, chains=chains, batch=batch,
        effort=effort, schedule=schedule, variances=variances, precision=precision, refine=refine,
        draws=draws,
    )  # fmt: skip
    shared = checkpoint is not None or placement.several_hosts
    run = identity(key, model, instance, settings) if shared else {}  # this reads all the data
    file = None if checkpoint is None else Checkpoint(checkpoint, run)
    done = file.load(resume) if file else {}
    if placement.several_hosts:
        record = run, len(done.get("weights", ()))
        placement.check_hosts_agree(record, "their key, model, data, settings or checkpoint")
    engine = Engine(model, patterns, settings, placement)
    with progress_bar(f"Sampling {chains} chains", placement.leads and progress) as report:
        arrays = run_batches(
            lambda keys, _, report: engine.run(keys, report),
            key, settings["chains"], settings["batch"], report, done,
            save=file.save if file and placement.leads else None,
        )  # fmt: skip

    fields, mixed = _judged(model, instance, settings, arrays)
    noted = Report(
        reason=choice.reason,
        independent=choice.independent,
        collapsed=int(arrays["collapsed"].sum()),
        held=int(arrays["held"].sum()),
        repaired=int(arrays["repaired"].sum()),
        seconds=time.perf_counter() - began,
        versions={
            "jax": jax.__version__,
            "jaxsl": __version__,
            "device": placement.devices[0].platform,
        },
        **mixed,
    )
    return Result(
        **fields, trajectory=merged_trajectory(arrays), key=key, model=model, instance=instance,
        settings=settings, _report=noted,
    )  # fmt: skip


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
    check_hmc(result.model, result.instance)
    earlier = result.settings["refine"] + result.settings["draws"]
    settings: dict[str, Any] = result.settings | {
        "refine": earlier + count("moves", moves),
        "draws": count("draws", draws, least=0),
    }
    if earlier:
        return sample(
            result.key,
            result.model,
            result.instance,
            devices=devices,
            progress=progress,
            **settings,
        )
    placement, batch = place(result.instance, devices, None), settings["batch"]
    patterns = Patterns(result.instance, placement.by_pattern)
    engine = Engine(result.model, patterns, settings, placement)
    padded = np.pad(result.weights, ((0, batch), (0, 0)), mode="wrap")
    with progress_bar("Refining", placement.leads and progress) as report:
        arrays = run_batches(
            lambda keys, first, report: engine.refine(keys, padded[first : first + batch], report),
            result.key, settings["chains"], batch, report, done={},
        )  # fmt: skip
    fields, mixed = _judged(
        result.model, result.instance, settings, arrays | {"converged": result.converged}
    )
    seconds = result._report.seconds + time.perf_counter() - began
    noted = dataclasses.replace(
        result._report, seconds=seconds, repaired=int(arrays["repaired"].sum()), **mixed
    )
    return dataclasses.replace(result, **fields, settings=settings, _report=noted)
