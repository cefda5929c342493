"""`jaxsl sample`."""

import dataclasses
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

import jaxsl
from jaxsl.catalog import METHODS
from jaxsl.cli.options import AsJson, ModelFlags, TeacherFlags, choices, option, with_flag_groups
from jaxsl.cli.output import finish, refuse_overwriting
from jaxsl.cli.reading import FileFlags
from jaxsl.cli.runtime import DeviceFlags

_DEFAULT_N, _DEFAULT_ALPHA = 1001, 0.5
Method: TypeAlias = choices("Method", ["auto", *METHODS])  # type: ignore[valid-type]
Entries = StrEnum("Entries", ["gaussian", "binary"])
ScheduleName = StrEnum("ScheduleName", ["tuned", "uniform"])
Precision = StrEnum("Precision", ["auto", "float32", "bfloat16"])
Geometry = StrEnum("Geometry", ["sphere", "whitened", "single"])
VarianceKind = StrEnum("VarianceKind", ["scalar", "site"])


@dataclasses.dataclass(frozen=True)
class RandomFlags:
    """The shape of a random instance."""

    n: Annotated[int | None, option("Random instance", f"Weights; {_DEFAULT_N} by default.")] = None
    alpha: Annotated[
        float | None, option("Random instance", f"M/N; {_DEFAULT_ALPHA} by default.")
    ] = None
    entries: Annotated[Entries | None, option("Random instance", "Gaussian by default, or ±1.")] = (
        None
    )

    def draw(self, key: Any, teacher: "jaxsl.Teacher | None") -> "jaxsl.Instance":
        n = _DEFAULT_N if self.n is None else self.n
        alpha = _DEFAULT_ALPHA if self.alpha is None else self.alpha
        entries: Any = str(self.entries or "gaussian")
        return jaxsl.random_instance(key, n, alpha, teacher, entries)


def _refuse_given(group: Any, why: str) -> None:
    for field in dataclasses.fields(group):
        if getattr(group, field.name) is not field.default:
            raise ValueError(f"--{field.name.replace('_', '-')} {why}")


@with_flag_groups
def sample(
    *,
    file: Annotated[
        Path | None,
        typer.Argument(help="Patterns, one a row: CSV, xlsx, LIBSVM, NPZ, …. Random if left out."),
    ] = None,
    model: ModelFlags,
    reading: FileFlags,
    random: RandomFlags,
    labels: TeacherFlags,
    offsets: Annotated[
        Path | None, option("File", "A file of one number a pattern, taken off its stability.")
    ] = None,
    chains: Annotated[int, option("Run", "Independent samples to draw.")] = 128,
    seed: Annotated[int, option("Run", "Seeds the chains, and a random instance.")] = 0,
    method: Annotated[Method, option("Run", "auto tests the patterns and chooses.")] = Method.auto,
    effort: Annotated[float, option("Run", "Multiplies the steps: slower, less biased.")] = 1.0,
    refine: Annotated[int | None, option("Run", "The least exact moves; 0 for none.")] = None,
    draws: Annotated[int | None, option("Run", "Exact moves to keep.")] = None,
    budget: Annotated[int | None, option("Run", "The most exact moves, to mix in.")] = None,
    geometry: Annotated[Geometry | None, option("Run", "Of those; by default the fastest.")] = None,
    batch: Annotated[int | None, option("Run", "Chains that run together.")] = None,
    schedule: Annotated[
        ScheduleName, option("Run", "uniform is the paper's.")
    ] = ScheduleName.tuned,
    variances: Annotated[VarianceKind, option("Run", "site is the paper's.")] = VarianceKind.scalar,
    precision: Annotated[Precision, option("Run", "Of AMP's products.")] = Precision.auto,
    where: DeviceFlags,
    theory: Annotated[bool, option("Output", "Compare with the replica prediction.")] = True,
    out: Annotated[Path | None, option("Output", "Save the run to this NPZ file.")] = None,
    resume: Annotated[bool, option("Output", "Continue from OUT.checkpoint.", "--resume")] = False,
    as_json: AsJson = False,
    progress: Annotated[bool | None, option("Output", "By default, for long runs.")] = None,
) -> None:
    """Draw independent samples of the weights, and say whether to trust them."""
    import jax

    leads = where.join()
    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
    if resume and out is None:
        raise ValueError("--resume needs the --out of the run to continue.")
    checkpoint = None if out is None else Path(f"{out}.checkpoint").expanduser()
    refuse_overwriting(out, file, offsets, model.potential)
    instance_key, run_key = jax.random.split(jax.random.key(seed))
    built = model.build()
    if file is None:
        _refuse_given(reading, "describes a file, and none was given.")
        instance = random.draw(instance_key, labels.build())
    else:
        for group in (random, labels):
            _refuse_given(group, "describes a random instance, and cannot go with a file.")
        instance = reading.read(file)
    if offsets is not None:
        column = jaxsl.load_instance(
            offsets, labeled=False, decimal=reading.decimal, row_names=False
        ).patterns
        given = {
            field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)
        }
        instance = jaxsl.Instance(
            **given
            | {"offsets": column.squeeze(column.shape.index(1)) if 1 in column.shape else column}
        )

    names: dict[str, Any] = {"method": method, "schedule": schedule, "variances": variances}
    names |= {"precision": precision, "geometry": geometry}
    names = {name: choice and choice.value for name, choice in names.items()}
    ahead = []
    if theory and leads and file is None and offsets is None and jaxsl.use_cache():
        from jaxsl.runs.report.prediction import foresee

        ahead = foresee(built, instance, by_sl=method != "anneal")
    result = jaxsl.sample(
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
    if out is not None and checkpoint is not None:
        result.save(out)
        checkpoint.unlink(missing_ok=True)
    early = [] if as_json or not theory else str(result.summary(False)).splitlines()
    if early:  # the samples need not wait for the theory
        print("\n".join(early), flush=True)
    for thread in ahead:
        thread.join()
    summary = result.summary(theory)
    if as_json:
        for warning in summary.warnings:
            print(f"warning: {warning}", file=sys.stderr)
    fields = summary.as_dict() | {"seed": seed, "out": None if out is None else str(out)}
    rest = [line for line in str(summary).splitlines() if line not in early]
    finish("\n".join(rest), fields, as_json, success=summary.ok > 0 and summary.converged)
