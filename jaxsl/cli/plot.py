"""`jaxsl plot`."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsl
from jaxsl.cli.options import ModelFlags, TeacherFlags, option, with_flag_groups
from jaxsl.cli.theory import Alpha, Kind, Power, RangeFlags, Rsb, steps, trace

Out = Annotated[Path, option("Output", "The image: .png, .pdf or .svg.")]
Run = Annotated[Path, typer.Argument(help="A file from `jaxsl sample --out` or `fit --out`.")]
# The teacher of the diluted perceptron paper, which is drawn unless another is described.
_PAPER_DENSITY = 0.05
_SYMBOLS = {"kappa": r"$\kappa$", "beta": r"$\beta$", "gamma": r"$\gamma$", "h": "$h$", "p": "$p$"}


@dataclasses.dataclass(frozen=True)
class LoadFlags:
    """A range of α."""

    start: Annotated[float, option("Range", "The least α.")] = 0.1
    stop: Annotated[float, option("Range", "The greatest α.")] = 1.9
    points: Annotated[int, typer.Option(min=2, help="Values of α.", rich_help_panel="Range")] = 30

    def loads(self) -> list[float]:
        return [
            self.start + (self.stop - self.start) * k / (self.points - 1)
            for k in range(self.points)
        ]


@contextlib.contextmanager
def figure_file(out: Path, flag: str = "--out") -> Iterator[Any]:
    """Axes that are saved to `out` afterwards. A path that will not do is refused first."""
    from matplotlib.figure import Figure

    from jaxsl.io.archive import replacing, reserved

    figure, kind = Figure(figsize=(5.5, 4), layout="constrained"), out.suffix.lower()[1:]
    if kind not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"{flag} {out} must end in an image format, such as .png, .pdf or .svg.")
    with reserved(out if flag != "--out" else None):
        yield figure.subplots()
        with replacing(out) as file:
            figure.savefig(file, format=kind, dpi=150)
    print(f"wrote {out}", file=sys.stdout if flag == "--out" else sys.stderr)


@with_flag_groups
def free_entropy(
    *,
    model: ModelFlags,
    alpha: Alpha,
    time: Annotated[list[float] | None, option("Theory", "A time; repeat for more.")] = None,
    labels: TeacherFlags,
    out: Out,
) -> None:
    """φ_t(q) at several times."""
    with figure_file(out) as ax:
        times = time or [0.0, 0.03, 0.1, 0.3]
        jaxsl.plots.free_entropy(
            model.build(), alpha, times, ax, teacher=labels.build(model.build())
        )


@with_flag_groups
def time_diagram(
    *,
    model: ModelFlags,
    start: Annotated[float, option("Range", "The least α.")],
    stop: Annotated[float, option("Range", "The greatest α.")],
    time: Annotated[float, option("Range", "The greatest t.")] = 0.1,
    points: Annotated[int, typer.Option(min=2, help="Values of α.", rich_help_panel="Range")] = 80,
    labels: TeacherFlags,
    out: Out,
) -> None:
    """The maxima of φ_t over the (α, t) plane."""
    with figure_file(out) as ax:
        times = [time * k / 300 for k in range(301)]
        loads = LoadFlags(start, stop, points).loads()
        jaxsl.plots.time_diagram(
            model.build(), loads, times, ax, teacher=labels.build(model.build())
        )


@with_flag_groups
def phase_diagram(
    *,
    model: ModelFlags,
    kind: Annotated[list[Kind] | None, option("Theory", "A line; repeat for more.")] = None,
    span: RangeFlags,
    labels: TeacherFlags,
    out: Out,
) -> None:
    """Thresholds over the (κ, α) plane, or along another parameter."""
    kinds = kind or [Kind.sl, Kind.dynamical, Kind.kauzmann, Kind.dat, Kind.capacity]
    with figure_file(out) as ax:
        lines = {name.value: trace(model, name, span, labels) for name in kinds}
        for name, found in lines.items():
            print(f"{name}: {found.reason}")
        jaxsl.plots.phase_diagram(lines, _SYMBOLS.get(span.parameter, span.parameter.value), ax)


@with_flag_groups
def phases(*, model: ModelFlags, span: RangeFlags, rsb: Rsb = "2", out: Out) -> None:
    """The (κ, α) plane with its phases shaded and named. This takes minutes."""
    with figure_file(out) as ax:
        name, ends = span.parameter.value, (span.start, span.stop)
        options = {"rsb": steps(rsb), "points": span.points}
        jaxsl.plots.phases(model.along(name), *ends, _SYMBOLS.get(name, name), ax, **options)


@with_flag_groups
def overlap_function(
    *, model: ModelFlags, alpha: Alpha, labels: TeacherFlags, rsb: Rsb = "full", out: Out
) -> None:
    """Parisi's q(x), beside the symmetric overlap."""
    with figure_file(out) as ax:
        points = {
            f"rsb = {k}": jaxsl.theory.solve(model.build(), alpha, labels.build(), rsb=steps(k))
            for k in ("0", rsb)
        }
        jaxsl.plots.overlap_function(points, ax)


@with_flag_groups
def branches(
    *,
    model: ModelFlags,
    start: Annotated[float, option("Range", "The least α.")] = 0.05,
    stop: Annotated[float, option("Range", "The greatest α.")] = 2.0,
    points: Annotated[int, typer.Option(min=2, help="Values of α.", rich_help_panel="Range")] = 400,
    labels: TeacherFlags,
    out: Out,
) -> None:
    """The free entropy and the overlap of every branch, against α."""
    with figure_file(out) as ax:
        built = model.build()
        jaxsl.plots.branches(built, LoadFlags(start, stop, points).loads(), labels.build(built), ax)


def coefficients(
    run: Run,
    out: Out,
    level: Annotated[float, option("Output", "What the intervals hold.")] = 0.95,
    standardized: Annotated[bool, option("Output", "Per deviation of each column.")] = False,
) -> None:
    """The coefficients of a fit, with their intervals."""
    with figure_file(out) as ax:
        jaxsl.plots.coefficients(jaxsl.load_result(run), level, standardized, ax)


def stabilities(run: Run, out: Out) -> None:
    """Sampled stabilities, against the predicted density."""
    with figure_file(out) as ax:
        jaxsl.plots.stabilities(jaxsl.load_result(run), ax=ax)


def trajectory(run: Run, out: Out) -> None:
    """The overlap along a run, against the prediction."""
    with figure_file(out) as ax:
        jaxsl.plots.trajectory(jaxsl.load_result(run), ax)


def _sources(labels: TeacherFlags) -> dict[str, Any]:
    return {"random labels": None, "teacher": labels.build() or jaxsl.Teacher(_PAPER_DENSITY)}


@with_flag_groups
def replicon(*, model: ModelFlags, span: LoadFlags, labels: TeacherFlags, out: Out) -> None:
    """The replicon against α, for random labels and a teacher."""
    with figure_file(out) as ax:
        jaxsl.plots.against_load("replicon", model.build(), span.loads(), _sources(labels), ax)


@with_flag_groups
def overlap(*, model: ModelFlags, span: LoadFlags, labels: TeacherFlags, out: Out) -> None:
    """The overlap against α, for random labels and a teacher."""
    with figure_file(out) as ax:
        jaxsl.plots.against_load("overlap", model.build(), span.loads(), _sources(labels), ax)


@with_flag_groups
def critical_dilution(*, p: Power = 1.0, span: LoadFlags, labels: TeacherFlags, out: Out) -> None:
    """h_c against α, for random labels and a teacher."""
    with figure_file(out) as ax:
        lines = {
            name: jaxsl.theory.dilution_boundary(
                p, span.start, span.stop, teacher, points=span.points
            )
            for name, teacher in _sources(labels).items()
        }
        for name, found in lines.items():
            print(f"{name}: {found.reason}")
        jaxsl.plots.critical_dilution(lines, ax)


@with_flag_groups
def generalization(*, p: Power = 1.0, span: LoadFlags, labels: TeacherFlags, out: Out) -> None:
    """The generalization error against α, at h = 0, h_c and infinity, and for the sparse prior."""
    with figure_file(out) as ax:
        jaxsl.plots.generalization(p, span.loads(), _sources(labels)["teacher"], ax)


PLOTS = (
    branches,
    coefficients,
    free_entropy,
    time_diagram,
    phase_diagram,
    phases,
    overlap_function,
    stabilities,
    trajectory,
    replicon,
    overlap,
    critical_dilution,
    generalization,
)
