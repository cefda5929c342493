"""The flags that several commands share, and the objects that they describe."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsl


def option(panel: str, text: str, *names: str) -> Any:
    """A flag, shown in this panel of the help."""
    return typer.Option(*names, help=text, rich_help_panel=panel)


AsJson = Annotated[bool, option("Output", "Print one JSON object, and nothing else.", "--json")]


class PriorName(StrEnum):
    SPHERICAL = "spherical"
    BINARY = "binary"
    DILUTED = "diluted"


class FactorName(StrEnum):
    MARGIN = "margin"
    WINDOW = "window"
    ERROR_COUNT = "error-count"
    CROSS_ENTROPY = "cross-entropy"
    LOG_BARRIER = "log-barrier"
    DESIGNED = "designed"


def _build(kind: Callable[..., Any], flag: str, given: dict[str, Any]) -> Any:
    """Call a class with the flags that were given, and name any that is missing or out of place."""
    given = {
        name: value for name, value in given.items() if value is not None and value is not False
    }
    wanted = inspect.signature(kind.__init__ if isinstance(kind, type) else kind).parameters  # type: ignore[misc]
    for name in given.keys() - wanted.keys():
        raise ValueError(f"--{name} has no meaning for {flag}.")
    for name, slot in wanted.items():
        if (
            slot.default is slot.empty
            and slot.kind is slot.POSITIONAL_OR_KEYWORD
            and name not in (*given, "self")
        ):
            raise ValueError(f"{flag} needs --{name}.")
    return kind(**given)


def _named(name: str) -> type:
    return getattr(jaxsl, name.title().replace("-", ""))


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    """A model, as flags."""

    prior: Annotated[PriorName, option("Model", "The prior on the weights.")] = PriorName.SPHERICAL
    h: Annotated[float | None, option("Model", "The dilution field; inf in the theory.")] = None
    p: Annotated[float | None, option("Model", "The power of the dilution; 1 by default.")] = None
    factor: Annotated[FactorName, option("Model", "The factor on each stability.")] = (
        FactorName.MARGIN
    )
    kappa: Annotated[float | None, option("Model", "The margin κ; 0 by default.")] = None
    beta: Annotated[float | None, option("Model", "β of a soft factor or a barrier.")] = None
    gamma: Annotated[float | None, option("Model", "γ of the cross-entropy.")] = None
    hard: Annotated[bool, option("Model", "Add Θ(s) to the cross-entropy.", "--hard")] = False
    designed_for: Annotated[
        int | None, option("Model", "The N that --factor designed is for; by default N → ∞.")
    ] = None
    potential: Annotated[
        Path | None, option("Model", "A file from `jaxsl design`, as the factor.")
    ] = None

    def _factor(self) -> "jaxsl.Factor":
        numbers = {name: getattr(self, name) for name in ("kappa", "beta", "gamma", "hard")}
        designed = self.factor == FactorName.DESIGNED and self.potential is None
        if self.designed_for is not None and not designed:
            raise ValueError("--designed-for only goes with --factor designed, and no --potential.")
        if self.potential is not None:
            if self.factor not in (FactorName.MARGIN, FactorName.DESIGNED):
                raise ValueError(
                    f"--potential is the factor, and cannot go with --factor {self.factor}."
                )
            return _build(lambda: jaxsl.load_potential(str(self.potential)), "--potential", numbers)
        kind: Callable[..., Any] = (
            (lambda: jaxsl.designed_potential(self.designed_for))
            if designed
            else _named(self.factor)
        )
        return _build(kind, f"--factor {self.factor}", numbers)

    def build(self) -> "jaxsl.Model":
        prior = _build(_named(self.prior), f"--prior {self.prior}", {"h": self.h, "p": self.p})
        return jaxsl.Model(prior, self._factor())

    def along(self, name: str) -> Callable[[Any], "jaxsl.Model"]:
        """The model as a function of one of its numbers."""
        if getattr(self, name) is not None:
            raise ValueError(f"--{name} is the parameter that varies; give --start and --stop.")
        return lambda value: dataclasses.replace(self, **{name: value}).build()


@dataclasses.dataclass(frozen=True)
class TeacherFlags:
    """A teacher, as flags. Any one of them asks for it."""

    teacher: Annotated[
        bool, option("Teacher", "Labels from a teacher, not random.", "--teacher")
    ] = False
    teacher_density: Annotated[
        float | None, option("Teacher", "Its share of non-zero weights.")
    ] = None
    teacher_noise: Annotated[float | None, option("Teacher", "Its label noise.")] = None
    teacher_binary: Annotated[
        bool, option("Teacher", "Its non-zero weights are ±1.", "--teacher-binary")
    ] = False

    def build(self) -> "jaxsl.Teacher | None":
        if self == TeacherFlags():
            return None
        given = {name: getattr(self, f"teacher_{name}") for name in ("density", "noise", "binary")}
        return _build(jaxsl.Teacher, "a teacher", given)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass among a command's arguments as flags."""
    groups: dict[str, Any] = {}
    flat = []
    for name, slot in inspect.signature(command).parameters.items():
        if not dataclasses.is_dataclass(slot.annotation):
            flat.append(slot.replace(kind=slot.KEYWORD_ONLY))
            continue
        groups[name] = slot.annotation
        flat += [
            inspect.Parameter(f.name, slot.KEYWORD_ONLY, default=f.default, annotation=f.type)
            for f in dataclasses.fields(slot.annotation)
        ]

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        built = {
            name: group(**{f.name: flags.pop(f.name) for f in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**built, **flags)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {slot.name: slot.annotation for slot in flat}
    return run
