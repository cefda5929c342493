"""`jaxsl plot`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsl
from jaxsl.cli.options import ModelFlags, TeacherFlags, option, with_flag_groups
from jaxsl.cli.theory import Alpha, Kind, RangeFlags, trace

Out = Annotated[Path, option("Output", "The image: .png, .pdf or .svg.")]
Run = Annotated[Path, typer.Argument(help="A file from `jaxsl sample --out`.")]


@contextlib.contextmanager
def _figure(out: Path) -> Iterator[Any]:
    """Axes that are saved to `out` afterwards. A path that will not do is refused first."""
    from matplotlib.figure import Figure

    from jaxsl.io.archive import check_writable, replacing

    figure, kind = Figure(figsize=(5.5, 4), layout="constrained"), out.suffix.lower()[1:]
    if kind not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--out {out} must end in an image format, such as .png, .pdf or .svg.")
    check_writable(out)
    yield figure.subplots()
    with replacing(out) as file:
        figure.savefig(file, format=kind, dpi=150)
    print(f"wrote {out}")


@with_flag_groups
def free_entropy(
    *,
    model: ModelFlags,
    alpha: Alpha,
    time: Annotated[list[float] | None, option("Theory", "A time; repeat for more.")] = None,
    out: Out,
) -> None:
    """φ_t(q) at several times."""
    with _figure(out) as ax:
        jaxsl.plots.free_entropy(model.build(), alpha, time or [0.0, 0.03, 0.1, 0.3], ax)


@with_flag_groups
def time_diagram(
    *,
    model: ModelFlags,
    start: Annotated[float, option("Range", "The least α.")],
    stop: Annotated[float, option("Range", "The greatest α.")],
    time: Annotated[float, option("Range", "The greatest t.")] = 0.1,
    points: Annotated[int, typer.Option(min=2, help="Values of α.", rich_help_panel="Range")] = 80,
    out: Out,
) -> None:
    """The maxima of φ_t over the (α, t) plane."""
    import numpy as np

    with _figure(out) as ax:
        loads, times = np.linspace(start, stop, points), np.linspace(0, time, 300)
        jaxsl.plots.time_diagram(model.build(), list(loads), list(times), ax)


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
    with _figure(out) as ax:
        lines = {name.value: trace(model, name, span, labels) for name in kinds}
        for name, found in lines.items():
            print(f"{name}: {found.reason}")
        jaxsl.plots.phase_diagram(lines, rf"$\{span.parameter}$", ax)


def stabilities(run: Run, out: Out) -> None:
    """Sampled stabilities, against the predicted density."""
    with _figure(out) as ax:
        jaxsl.plots.stabilities(jaxsl.load_result(run), ax=ax)


def trajectory(run: Run, out: Out) -> None:
    """The overlap along a run, against the prediction."""
    with _figure(out) as ax:
        jaxsl.plots.trajectory(jaxsl.load_result(run), ax)


PLOTS = (free_entropy, time_diagram, phase_diagram, stabilities, trajectory)
