"""The records that describe a run: the `Request` of the caller, and the `Plan` that answers it.

A plan has every default resolved and every refusal made. Its settings are arguments of `sample`, so
they are also what a saved run stores.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.backend.hardware import require_memory, room_on
from jaxsl.backend.padding import padded_rows
from jaxsl.catalog import FOR_ATOMS, GEOMETRIES, METHODS, check_choice, look_up
from jaxsl.devices import Placement
from jaxsl.inference.fixed_point import DRIFTS
from jaxsl.models.instance import Instance
from jaxsl.models.parameters import count
from jaxsl.sl.schedule import SCHEDULES
from jaxsl.stage import COPIES, Options, Settings, Source, Stage, check_chains


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `sample` that decide its samples. "auto" and None leave a choice open."""

    method: str
    chains: int
    batch: int | None
    options: Options

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("auto", *METHODS))
        if self.method == "hmc" and self.options.geometry in FOR_ATOMS:
            raise ValueError(
                'The method "hmc" has the geometries "whitened" and "sphere". For moves of single '
                "weights, which need a prior with atoms, leave the method out and give refine=20."
            )
        if self.method in DRIFTS and self.options.drift not in (None, self.method):
            raise ValueError(
                f"The method {self.method!r} cannot have the drift {self.options.drift!r}."
            )
        object.__setattr__(self, "chains", count("chains", self.chains))

    @property
    def moves(self) -> bool | None:
        """Whether the caller asks for exact moves, or None if that is left open."""
        if self.method == "hmc" or self.options.refine or self.options.draws:
            return True
        return None if self.method == "auto" and self.options.refine is None else False

    def settled_as(self, settings: Settings) -> "Request":
        """Return the request with its open choices made as in the settings of an earlier run."""
        names = "refine", "draws", "drift", "geometry", "budget", "precision"
        unset = [x for x in names if x in settings and getattr(self.options, x) in (None, "auto")]
        options = dataclasses.replace(self.options, **{name: settings[name] for name in unset})
        method = settings["method"] if self.method == "auto" else self.method
        return Request(method, self.chains, self.batch or settings["batch"], options)


def stage_kind(name: str) -> type[Stage]:
    """Return the class of a stage, which is named after a method or a geometry."""
    return look_up("method", name, METHODS | GEOMETRIES)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run with no choice left to make.

    Attributes:
        stages: the stages by name, in order. Each continues from the samples of the one before.
        batch: the number of chains that run together.
        reason: why this method was chosen, in words.
        independent: whether the patterns look as if their entries were independent.
        corrects: whether it replaces a run of SL alone, whose samples failed their checks.
    """

    method: str
    stages: Mapping[str, Stage]
    chains: int
    batch: int
    reason: str
    independent: bool
    corrects: bool = False

    @property
    def samplers(self) -> tuple[Stage, ...]:
        """The stages in their order, without their names."""
        return tuple(self.stages.values())

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments with which `sample` does this run."""
        settings = {"chains": self.chains, "batch": self.batch, "method": self.method}
        if next(iter(self.stages)) in DRIFTS:  # No exact moves follow, unless a stage says so.
            settings |= {"refine": 0, "draws": 0}
        for sampler in self.samplers:
            settings |= sampler.settings()
        return settings

    @classmethod
    def stored(
        cls, names: tuple[str, ...], settings: Settings, reason: str, independent: bool
    ) -> "Plan":
        """Rebuild a plan from the names of its stages and from its settings."""
        stages = {name: stage_kind(name).from_settings(settings) for name in names}
        sizes = settings["chains"], settings["batch"]
        return cls(settings["method"], stages, *sizes, reason, independent)

    def check_host_memory(self, m: int, n: int) -> None:
        """Raise MemoryError if a run that takes place on the host alone cannot fit there."""
        check_chains(self.chains)
        size = sum(sampler.host_memory(m, n, self.chains) for sampler in self.samplers)
        require_memory(size, f"A run of {self.chains} chains with N = {n} and M = {m}")

    def check_memory(self, instance: Instance, placement: Placement) -> None:
        """Raise MemoryError unless the results fit on the host, and a batch on its device."""
        m, n = padded_rows(instance.m, instance.n), instance.n
        copy = 4 * m * n if m > instance.m else 0
        size = 4 * 3 * self.chains * n
        if placement.home.platform == "cpu":
            size += copy + 4 * COPIES * self.batch * (m + n)
            size += sum(sampler.memory(m, n, self.chains) for sampler in self.samplers)
        else:
            size += sum(sampler.host_memory(m, n, self.chains) for sampler in self.samplers)
        require_memory(size, f"A run of {self.chains} chains with N = {n} and M = {instance.m}")
        size = copy + 4 * m * n // placement.pattern_shards
        size += 4 * COPIES * self.batch * (m + n) // len(placement.devices)
        size += (
            max(sampler.memory(m, n, self.batch) for sampler in self.samplers)
            // placement.pattern_shards
        )
        if size > (room := room_on(placement.home)):
            raise MemoryError(
                f"A batch of {self.batch} chains needs about {size / 1e9:,.1f} GB on its device, "
                f"which has {room / 1e9:,.1f} GB. Lower batch (--batch), or use more devices."
            )
        check_chains(self.chains)


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that is ready to be executed, with its key, its problem, its request and its plan."""

    key: PRNGKeyArray
    source: Source
    request: Request
    plan: Plan


def settings_record(settings: Settings) -> Settings:
    """Return the settings as JSON values."""
    if isinstance(settings.get("schedule", ""), str):
        return settings
    schedule = settings["schedule"]
    kind = next(name for name, kind in SCHEDULES.items() if isinstance(schedule, kind))
    fields = {name: np.asarray(value).tolist() for name, value in vars(schedule).items()}
    return {**settings, "schedule": {"kind": kind, **fields}}


def settings_from(record: Settings) -> dict[str, Any]:
    """Return the settings that `settings_record` described."""
    if isinstance(record.get("schedule", ""), str):
        return dict(record)
    fields = dict(record["schedule"])
    return {**record, "schedule": SCHEDULES[fields.pop("kind")](**fields)}


def completed(record: Settings) -> Settings:
    """Return stored settings with those added that format 1 lacks, at the values they had then."""
    if record.get("method") == "hmc" and record.get("geometry") in FOR_ATOMS:
        # Release f90a270 stored "hmc" for these moves, although `sample` refuses that combination.
        record = {**record, "method": "auto"}
    if record.get("refine") or record.get("draws"):
        record = {"geometry": "sphere", "budget": 0, **record}
    return {"precision": "float32", **record} if "schedule" in record else record


def stages_of(record: Settings) -> list[str]:
    """Return the names of the stages of a file of format 1 or 2, which has only their settings."""
    first = record["drift"] if record["method"] == "hmc" else record["method"]
    return [name for name in (first, record.get("geometry")) if name]
