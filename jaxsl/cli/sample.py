"""The commands `jaxsl sample`, `jaxsl evidence` and `jaxsl checkup`.

They import JAX only once they run, so that `--help` is quick.
"""

import platform
import sys
import typing
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import jaxsl
from jaxsl import __version__
from jaxsl.catalog import GEOMETRIES, METHODS
from jaxsl.cli.instance import DataFile, FileFlags, Offsets, RandomFlags, instance_of, keys_of
from jaxsl.cli.options import (
    AsJson,
    DeviceFlags,
    ModelFlags,
    TeacherFlags,
    choices,
    option,
)
from jaxsl.cli.output import finish, refuse_overwriting

if typing.TYPE_CHECKING:
    from jaxsl.run.report.summary import Summary

Method: TypeAlias = choices("Method", ["auto", *METHODS])  # type: ignore[valid-type]
ScheduleName = StrEnum("ScheduleName", ["tuned", "uniform"])
Precision = StrEnum("Precision", ["auto", "float32", "bfloat16"])
Geometry: TypeAlias = choices("Geometry", GEOMETRIES)  # type: ignore[valid-type]
VarianceKind = StrEnum("VarianceKind", ["scalar", "site"])


def _save(result: "jaxsl.Result", out: Path, checkpoint: Path) -> str | None:
    """Write the result. If that fails, return why and how to recover, to follow the summary."""
    try:
        result.save(out)
    except OSError as error:
        kept = f"the chains in {checkpoint} are kept" if checkpoint.exists() else "it starts anew"
        return (
            f"{out} was not written: {error.strerror or error}. Make room, and repeat the command "
            f"with --resume: {kept}."
        )
    checkpoint.unlink(missing_ok=True)
    return None


def _succeeded(result: "jaxsl.Result", summary: "Summary") -> bool:
    """Return whether the run has fair samples, or else solutions with discrete weights from SL.

    To find those at all is a result, since SL does so past the load where its samples are fair.
    """
    from jaxsl.models.likelihood import is_hard

    model, by_sl = result.model, summary.hmc_moves == 0 and summary.method != "anneal"
    searches = by_sl and model.prior.discrete and model.channel is None and is_hard(model.factor)
    return summary.ok > 0 and (summary.converged or searches)


def sample(
    *,
    file: DataFile = None,
    model: ModelFlags,
    reading: FileFlags,
    random: RandomFlags,
    labels: TeacherFlags,
    offsets: Offsets = None,
    chains: Annotated[int, option("Run", "Independent samples to draw.")] = 128,
    seed: Annotated[int, option("Run", "Seeds the chains, and a random instance.")] = 0,
    method: Annotated[Method, option("Run", "auto tests the patterns and chooses.")] = Method.auto,
    effort: Annotated[float, option("Run", "Multiplies the steps: slower, less biased.")] = 1.0,
    refine: Annotated[int | None, option("Run", "The least exact moves; 0 for none.")] = None,
    draws: Annotated[int | None, option("Run", "Exact moves to keep.")] = None,
    budget: Annotated[int | None, option("Run", "The most exact moves, to mix in.")] = None,
    geometry: Annotated[
        Geometry | None, option("Run", "The kind of exact moves; by default the fastest.")
    ] = None,
    batch: Annotated[int | None, option("Run", "Chains that run together.")] = None,
    schedule: Annotated[
        ScheduleName, option("Run", "SL's time grid; uniform is the paper's.")
    ] = ScheduleName.tuned,
    variances: Annotated[
        VarianceKind, option("Run", "AMP's variances; site is the paper's.")
    ] = VarianceKind.scalar,
    precision: Annotated[
        Precision, option("Run", "The precision of AMP's products.")
    ] = Precision.auto,
    where: DeviceFlags,
    theory: Annotated[bool, option("Output", "Compare with the replica prediction.")] = True,
    out: Annotated[Path | None, option("Output", "Save the run to this NPZ file.")] = None,
    resume: Annotated[bool, option("Output", "Continue from OUT.checkpoint.", "--resume")] = False,
    as_json: AsJson = False,
    progress: Annotated[
        bool | None, option("Output", "Show a bar; by default for long runs.")
    ] = None,
) -> None:
    """Draw independent samples of the weights, and say whether to trust them."""
    from jaxsl.run.report.expectation import foresee
    from jaxsl.run.report.summary import summarize

    draw = jaxsl.sample  # Import it now, since that is slow beside a thread that traces.
    leads = where.join()
    if resume and out is None:
        raise ValueError("--resume needs the --out of the run to continue.")
    checkpoint = None if out is None else Path(f"{out}.checkpoint").expanduser()
    refuse_overwriting(out, file, offsets, model.potential)
    built, ahead = model.build(), None
    if theory and leads and file is None and not (offsets or random.variance) and jaxsl.use_cache():
        ahead = foresee(built, *random.shape, labels.build(built), by_sl=method != "anneal")
    instance_key, run_key = keys_of(seed)
    instance = instance_of(instance_key, file, reading, random, labels, offsets, built)

    names: dict[str, Any] = {"method": method, "schedule": schedule, "variances": variances}
    names |= {"precision": precision, "geometry": geometry}
    names = {name: choice and choice.value for name, choice in names.items()}
    result = draw(
        run_key,
        built,
        instance,
        chains,
        effort=effort,
        refine=refine,
        draws=draws,
        budget=budget,
        batch=batch,
        devices=where.devices,
        pattern_shards=where.pattern_shards,
        checkpoint=checkpoint,
        resume=resume,
        progress=progress,
        **names,
    )
    if not leads:
        return
    unsaved = None if out is None or checkpoint is None else _save(result, out, checkpoint)
    early = [] if as_json or not theory else str(summarize(result._view, None)).splitlines()
    if early:  # The samples need not wait for the theory, but the verdict does.
        early = [line for line in early if not line.startswith("converged")]
        print("\n".join(early), flush=True)
    if ahead:
        ahead.join()
    summary = result.summary(theory)
    if as_json:
        for warning in summary.warnings:
            print(f"warning: {warning}", file=sys.stderr)
    given = {"seed": seed, "out": None if out is None else str(out)}
    fields = summary.as_dict() | given if as_json else {}  # This solves for the SL threshold.
    rest = [line for line in str(summary).splitlines() if line not in early]
    finish("\n".join(rest), fields, as_json, _succeeded(result, summary), unsaved)


def evidence(
    *,
    file: DataFile = None,
    model: ModelFlags,
    reading: FileFlags,
    random: RandomFlags,
    labels: TeacherFlags,
    offsets: Offsets = None,
    seed: Annotated[int, option("Run", "Seeds the run, and a random instance.")] = 0,
    effort: Annotated[float, option("Run", "Four times as much halves the error.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Estimate log Z of one instance, with its error: count solutions, or compare models."""
    from jaxsl.models.traits import is_likelihood
    from jaxsl.run.report.summary import notes_on

    (instance_key, run_key), built = keys_of(seed), model.build()
    instance = instance_of(instance_key, file, reading, random, labels, offsets, built)
    found = jaxsl.evidence(run_key, built, instance, effort)
    likelihood = built.channel is not None or is_likelihood(built.factor)
    first = {"log_evidence": found.log_evidence} if likelihood else {}
    fields = {"model": repr(built), "n": instance.n, "m": instance.m} | first | vars(found)
    rows = [*fields.items(), *(("note", note) for note in notes_on(instance))]
    text = "\n".join(f"{name:<14}{value}" for name, value in rows)
    finish(text, fields | {"notes": notes_on(instance), "seed": seed}, as_json, found.converged)


def checkup(
    n: Annotated[int, option("Run", "The number of weights.")] = 1001,
    chains: Annotated[
        list[int] | None, option("Run", "A number of chains to time. Repeat it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the accuracy of this machine's accelerator, and time it beside the CPU."""
    import jax

    from jaxsl.backend.hardware import host_device
    from jaxsl.run.checkup import accuracy, speed

    first = jax.local_devices()[0]
    versions = {"jaxsl": __version__, "jax": jax.__version__, "python": platform.python_version()}
    fields: dict[str, Any] = {"versions": versions, "device": first.device_kind, "speed": {}}
    lines = [f"{first.device_kind}, N = {n}, " + ", ".join(map(" ".join, versions.items()))]
    with jax.default_device(first):
        fields["accuracy"] = list(accuracy(n))
    for row in fields["accuracy"]:
        verdict = "ok" if row["passed"] else "FAILED"
        lines.append(f"{verdict:<8}{row['check']}: {row['found']:.4f}, for {row['expected']:.4f}")
    for device in dict.fromkeys([first, host_device() or first]):
        with jax.default_device(device):
            rows = fields["speed"][device.platform] = list(
                speed(n, tuple(chains or (128, 1024, 8192)))
            )
        form = "{chains} chains: {ms_a_sample:.3g} ms a sample, or {pairs:.0f} pairs of products"
        lines += [f"{device.platform:<8}{form.format(**row)}" for row in rows]
    finish("\n".join(lines), fields, as_json, all(row["passed"] for row in fields["accuracy"]))
