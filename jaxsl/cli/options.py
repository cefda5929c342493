"""The flags that several commands share, and the objects that they describe.

Where a command runs: its devices, and other hosts.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

import jaxsl
from jaxsl.catalog import CHANNELS, FACTORS, PRIORS, Part


def option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    """Return a flag that the help shows in this panel, with `metavar` in place of its type."""
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar)


AsJson = Annotated[bool, option("Output", "Print one JSON object, and nothing else.", "--json")]


def choices(title: str, names: Iterable[str]) -> Any:
    """An enumeration for Typer, whose members are reached by their own spelling."""
    return StrEnum(title, {name: name for name in names})  # type: ignore[call-overload]


PriorName: TypeAlias = choices("PriorName", PRIORS)  # type: ignore[valid-type]
FactorName: TypeAlias = choices("FactorName", [*FACTORS, "designed"])  # type: ignore[valid-type]
ChannelName: TypeAlias = choices("ChannelName", CHANNELS)  # type: ignore[valid-type]


def argument_flags(parts: Mapping[str, Part]) -> dict[str, Any]:
    """The flag of each argument of these parts, as a field of a dataclass."""
    fields: dict[str, Any] = {}
    for part in parts.values():
        for name, text in part.arguments.items():
            kind: Any
            kind, default = (bool, False) if name in part.switches else (float | None, None)
            kind = str | None if name in part.lists else kind
            flag = Annotated[kind, option("Model", text, f"--{name.replace('_', '-')}")]  # type: ignore[valid-type]
            fields.setdefault(name, (name, flag, default))
    return fields


_PRIOR_ARGUMENTS, _FACTOR_ARGUMENTS = argument_flags(PRIORS), argument_flags(FACTORS | CHANNELS)
# An argument that both a prior and a factor may take also has a flag for each of them.
_SHARED = sorted(_PRIOR_ARGUMENTS.keys() & _FACTOR_ARGUMENTS.keys())
_OWN = {
    f"{side}_{x}": f"--{x}, for the {side} alone." for x in _SHARED for side in ("prior", "factor")
}
_ARGUMENTS = _PRIOR_ARGUMENTS | _FACTOR_ARGUMENTS | argument_flags({"": Part("", (), (), **_OWN)})
_LISTS = [name for part in (PRIORS | FACTORS | CHANNELS).values() for name in part.lists]
# The numbers of a model, any of which can be varied along a line.
NUMBERS = [
    name for name, _, default in _ARGUMENTS.values() if default is None and name not in _LISTS
]


def numbers_in(name: str, text: str) -> list[float]:
    """Those of one flag."""
    try:
        return [float(item) for item in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"--{name} takes numbers with commas between, not {text!r}.") from None


def built_from(kind: Callable[..., Any], flag: str, given: dict[str, Any]) -> Any:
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
    return kind(**{k: numbers_in(k, x) if k in _LISTS else x for k, x in given.items()})


@dataclasses.dataclass(frozen=True)
class _ModelChoice:
    """A model, as flags. `ModelFlags` adds one for each argument of a prior or a factor."""

    prior: Annotated[PriorName, option("Model", "The prior on the weights.")] = PriorName.spherical
    factor: Annotated[FactorName, option("Model", "The factor on each stability.")] = (
        FactorName.margin
    )
    channel: Annotated[
        ChannelName | None, option("Model", "For targets that are numbers, in the factor's place.")
    ] = None
    designed_for: Annotated[
        int | None, option("Model", "The N that --factor designed is for; by default N → ∞.")
    ] = None
    potential: Annotated[
        Path | None, option("Model", "A file from `jaxsl design`, as the factor.")
    ] = None

    def _given(self, side: str, names: Iterable[str]) -> dict[str, Any]:
        """The flags that go to the prior, or to the factor."""
        given = {name: getattr(self, name) for name in names}
        second = CHANNELS[self.channel] if self.channel else FACTORS.get(self.factor, Part(""))
        parts = {"prior": PRIORS[self.prior], "factor": second}
        for name in _SHARED:
            takers = [taker for taker, part in parts.items() if name in part.arguments]
            own = getattr(self, f"{side}_{name}")
            if given[name] is not None and (
                len(takers) > 1 or (own is not None and side in takers)
            ):
                raise ValueError(f"--{name} is ambiguous. Give --prior-{name} or --factor-{name}.")
            if own is not None or (takers and side not in takers):
                given[name] = own
        return given

    def _factor(self) -> "jaxsl.Factor | jaxsl.Channel":
        numbers = self._given("factor", _FACTOR_ARGUMENTS)
        if self.channel is not None:
            if (self.factor, self.potential, self.designed_for) != (FactorName.margin, None, None):
                raise ValueError("--channel takes the place of a factor. Give only one of them.")
            return built_from(CHANNELS[self.channel].load(), f"--channel {self.channel}", numbers)
        designed = self.factor == FactorName.designed and self.potential is None
        if self.designed_for is not None and not designed:
            raise ValueError("--designed-for only goes with --factor designed, and no --potential.")
        if self.potential is not None:
            if self.factor not in (FactorName.margin, FactorName.designed):
                raise ValueError(
                    f"--potential is the factor, and cannot go with --factor {self.factor}."
                )
            return built_from(
                lambda: jaxsl.load_potential(str(self.potential)), "--potential", numbers
            )
        kind: Callable[..., Any] = (
            (lambda: jaxsl.designed_potential(self.designed_for))
            if designed
            else FACTORS[self.factor].load()
        )
        return built_from(kind, f"--factor {self.factor}", numbers)

    def build(self) -> "jaxsl.Model":
        numbers = self._given("prior", _PRIOR_ARGUMENTS)
        prior = built_from(PRIORS[self.prior].load(), f"--prior {self.prior}", numbers)
        return jaxsl.Model(prior, self._factor())

    def along(self, name: str) -> Callable[[Any], "jaxsl.Model"]:
        """The model as a function of one of its numbers."""
        if getattr(self, name) is not None:
            raise ValueError(f"--{name} is the parameter that varies; give --start and --stop.")
        return lambda value: dataclasses.replace(self, **{name: value}).build()


if TYPE_CHECKING:
    ModelFlags = _ModelChoice
else:
    ModelFlags = dataclasses.make_dataclass(
        "ModelFlags", _ARGUMENTS.values(), bases=(_ModelChoice,), frozen=True
    )


Covariance = Annotated[
    list[float] | None,
    option(
        "Random instance", "The variance of an equal share of the columns; repeat it.", "--variance"
    ),
]


@dataclasses.dataclass(frozen=True)
class TeacherFlags:
    """A teacher, as flags. Any one of them asks for it, and so does a model with a channel."""

    teacher: Annotated[
        bool, option("Teacher", "Labels from a teacher, not random.", "--teacher")
    ] = False
    teacher_density: Annotated[
        float | None, option("Teacher", "Its share of non-zero weights.")
    ] = None
    teacher_noise: Annotated[
        float | None, option("Teacher", "Its label noise, or its channel's.")
    ] = None
    teacher_binary: Annotated[
        bool, option("Teacher", "Its non-zero weights are ±1.", "--teacher-binary")
    ] = False

    def build(self, model: "jaxsl.Model | None" = None) -> "jaxsl.Teacher | None":
        """It has the model's channel, if there is one."""
        channel = None if model is None else model.channel
        if self == TeacherFlags() and channel is None:
            return None
        given = {name: getattr(self, f"teacher_{name}") for name in ("density", "noise", "binary")}
        if channel is not None and hasattr(channel, "noise") and given["noise"] is not None:
            own = {name: value for name, value in vars(channel).items() if name[0] != "_"}
            channel = type(channel)(**own | {"noise": given.pop("noise")})
        return built_from(jaxsl.Teacher, "a teacher", given | {"channel": channel})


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


@dataclasses.dataclass(frozen=True)
class DeviceFlags:
    """Where a run takes place."""

    devices: Annotated[int | None, option("Devices", "How many to use; all by default.")] = None
    pattern_shards: Annotated[
        int | None, option("Devices", "Blocks of patterns; by default, as few as fit.")
    ] = None
    distributed: Annotated[
        bool,
        option("Devices", "Join the other processes of a Slurm, MPI or TPU job.", "--distributed"),
    ] = False
    coordinator: Annotated[
        str | None, option("Devices", "HOST:PORT of process 0, to join processes by hand.")
    ] = None
    processes: Annotated[int | None, option("Devices", "How many join it.")] = None
    process_id: Annotated[int | None, option("Devices", "Which this one is, from 0.")] = None

    def join(self) -> bool:
        """Connect to the other processes, if any. Returns whether this one writes and prints."""
        import jax

        by_hand = self.coordinator, self.processes, self.process_id
        if not self.distributed and by_hand == (None,) * 3:
            return True
        if not self.distributed and None in by_hand:
            raise ValueError("--coordinator, --processes and --process-id go together.")
        if None not in by_hand and not 0 <= (self.process_id or 0) < (self.processes or 0):
            raise ValueError("--process-id must be at least 0, and less than --processes.")
        if self.devices is not None:
            raise ValueError("Several processes use all their devices, so leave out --devices.")
        # The library that connects CPUs chatters on descriptor 1, which is for the answer alone.
        sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
        os.dup2(2, 1)
        # Only process 0 would write the cache. Without a shared folder, the others would then
        # compile alone on the next run, and wait for ever for its share of a GPU's autotuning.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.distributed.initialize(*by_hand)
        return jax.process_index() == 0
