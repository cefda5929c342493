"""`jaxsl solve`, `jaxsl branches`, `jaxsl threshold` and `jaxsl boundary`.

`jaxsl design`.
"""

import dataclasses
import math
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeAlias

import jaxsl
from jaxsl.catalog import BROKEN_THRESHOLDS, THRESHOLDS
from jaxsl.cli.options import (
    NUMBERS,
    AsJson,
    Covariance,
    ModelFlags,
    PriorName,
    TeacherFlags,
    choices,
    option,
    with_flag_groups,
)
from jaxsl.cli.output import finish

Kind: TypeAlias = choices("Kind", THRESHOLDS | BROKEN_THRESHOLDS)  # type: ignore[valid-type]
Varied: TypeAlias = choices("Varied", NUMBERS)  # type: ignore[valid-type]
Alpha = Annotated[float, option("Model", "The load M/N.")]
Power = Annotated[float, option("Model", "The power of the dilution.")]
KindFlag = Annotated[Kind, option("Theory", "Which threshold.")]
Resolution = Annotated[float, option("Theory", "Multiplies the quadrature nodes.")]
Rsb = Annotated[str, option("Theory", "Steps of replica symmetry breaking, or full.")]


def steps(rsb: str) -> Any:
    """The flag --rsb, as the argument."""
    return int(rsb) if rsb.isdecimal() else rsb


@dataclasses.dataclass(frozen=True)
class RangeFlags:
    """A range of one parameter of the model."""

    parameter: Annotated[Varied, option("Range", "The parameter that varies.")] = Varied.kappa
    start: Annotated[float, option("Range", "Its first value.")] = -3.0
    stop: Annotated[float, option("Range", "Its last value.")] = -0.05
    points: Annotated[int, option("Range", "At least about this many points.")] = 50


def _fields(result: Any) -> dict[str, Any]:
    values = {
        k: v for k, v in vars(result).items() if k[0] != "_" and k != "order" and v is not None
    }
    if (rival := values.pop("rival", None)) and not math.isnan(rival.free_entropy):
        values |= {f"rival_{name}": value for name, value in rival._asdict().items()}
    if not getattr(values.get("sizes"), "size", 0):
        values = {k: v for k, v in values.items() if k not in ("overlaps", "sizes")}
    return values | {"converged": result.converged, "reason": result.reason}


def _as_text(fields: dict[str, Any]) -> str:
    return "\n".join(f"{name:<22}{value}" for name, value in fields.items())


def _report(result: Any, given: dict[str, Any], as_json: bool) -> NoReturn:
    fields = given | _fields(result)
    finish(_as_text(fields), fields, as_json, bool(result.converged))


@with_flag_groups
def solve(
    *,
    model: ModelFlags,
    alpha: Alpha,
    labels: TeacherFlags,
    start: Annotated[float | None, option("Theory", "An overlap to start from.")] = None,
    variance: Covariance = None,
    resolution: Resolution = 1.0,
    rsb: Rsb = "0",
    as_json: AsJson = False,
) -> None:
    """Predict the overlap, the free entropy and the stability at one load."""
    built = model.build()
    point = jaxsl.theory.solve(
        built,
        alpha,
        labels.build(built),
        start=start,
        covariance=variance,
        resolution=resolution,
        rsb=steps(rsb),
    )
    _report(point, {"model": repr(built), "alpha": alpha}, as_json)


@with_flag_groups
def branches(
    *,
    model: ModelFlags,
    alpha: Alpha,
    labels: TeacherFlags,
    variance: Covariance = None,
    resolution: Resolution = 1.0,
    as_json: AsJson = False,
) -> None:
    """List every symmetric saddle point at one load, with the dominant one first."""
    built = model.build()
    found = jaxsl.theory.branches(
        built, alpha, labels.build(built), covariance=variance, resolution=resolution
    )
    given = {"model": repr(built), "alpha": alpha}
    listed = [{"stability": point.stability} | _fields(point) for point in found]
    text = "\n\n".join(map(_as_text, [given | {"branches": len(found)}, *listed]))
    finish(text, given | {"branches": listed}, as_json, any(point.converged for point in found))


@with_flag_groups
def threshold(
    *,
    model: ModelFlags,
    kind: KindFlag = Kind.sl,
    labels: TeacherFlags,
    variance: Covariance = None,
    resolution: Resolution = 1.0,
    rsb: Rsb = "0",
    as_json: AsJson = False,
) -> None:
    """Find the load at which sampling fails, or another threshold."""
    built = model.build()
    found = jaxsl.theory.threshold(
        built,
        kind.value,
        labels.build(built),
        covariance=variance,
        resolution=resolution,
        rsb=steps(rsb),
    )
    _report(found, {"model": repr(built), "kind": kind.value}, as_json)


def trace(
    model: ModelFlags,
    kind: Any,
    span: RangeFlags,
    labels: TeacherFlags,
    resolution: float = 1.0,
    rsb: str = "0",
    covariance: Any = None,
) -> Any:
    """The boundary that these flags describe."""
    model_of = model.along(span.parameter.value)
    teacher: Any = labels.build()
    if model.channel is not None:  # whatever the flags leave open of the teacher follows the model

        def teacher(value: Any) -> Any:
            follows = span.parameter.value == "density" and labels.teacher_density is None
            own = dataclasses.replace(labels, teacher_density=value) if follows else labels
            return own.build(model_of(value))

    return jaxsl.theory.phase_boundary(
        model_of,
        kind.value,
        span.start,
        span.stop,
        teacher,
        covariance=covariance,
        points=span.points,
        resolution=resolution,
        rsb=steps(rsb),
    )


@with_flag_groups
def boundary(
    *,
    model: ModelFlags,
    kind: KindFlag = Kind.sl,
    span: RangeFlags,
    labels: TeacherFlags,
    variance: Covariance = None,
    resolution: Resolution = 1.0,
    rsb: Rsb = "0",
    out: Annotated[Path | None, option("Output", "Also write the points to this CSV file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Trace a threshold along a parameter of the model."""
    from jaxsl.io.archive import FORMAT_VERSION, replacing

    line = trace(model, kind, span, labels, resolution, rsb, variance)
    rows = zip(line.parameter, line.alpha, line.slope, strict=True)
    table = [f"{span.parameter},alpha,slope", *(",".join(f"{x:.10g}" for x in row) for row in rows)]
    text = "\n".join([f"# {kind} threshold; {line.reason}", *table])
    if out is not None:
        with replacing(out) as file:
            file.write(f"# format_version {FORMAT_VERSION}\n{text}\n".encode())
    finish(text, {"kind": kind.value, **vars(line)}, as_json, line.converged)


@with_flag_groups
def critical_dilution(
    *,
    alpha: Alpha,
    p: Power = 1.0,
    kappa: Annotated[float, option("Model", "The margin κ.")] = 0.0,
    labels: TeacherFlags,
    resolution: Resolution = 1.0,
    as_json: AsJson = False,
) -> None:
    """Find the dilution h at which replica symmetry breaks."""
    found = jaxsl.theory.critical_dilution(
        p, alpha, labels.build(), factor=jaxsl.Margin(kappa), resolution=resolution
    )
    _report(found, {"alpha": alpha, "p": p}, as_json)


def design(
    prior: Annotated[
        PriorName, option("Model", "binary, or spherical with κ < 0.")
    ] = PriorName.binary,
    kappa: Annotated[float, option("Model", "The hard margin κ.")] = 0.0,
    n: Annotated[
        int | None, option("Model", "Design for this many binary weights, not for N → ∞.")
    ] = None,
    steps: Annotated[int, option("Run", "The most training steps.")] = 120,
    out: Annotated[Path | None, option("Output", "Save it, for `sample --potential`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Design a potential with a high SL threshold. This takes minutes."""
    from jaxsl.io.records import to_record
    from jaxsl.run.engine import progress_bar

    with progress_bar("Designing", None) as report:
        found = jaxsl.theory.design_potential(
            ModelFlags(prior).build().prior, kappa, n=n, steps=steps, report=report
        )
    if out is not None and found.converged:
        jaxsl.save_potential(out, found.factor)
    fields = {
        name: getattr(found, name)
        for name in ("threshold", "initial_threshold", "converged", "reason")
    }
    fields["potential"] = to_record(found.factor.fn)
    finish(
        "\n".join(f"{name:<19}{value}" for name, value in fields.items()),
        fields,
        as_json,
        found.converged,
    )
