"""The plan of a run: its stages, with every default resolved and every refusal made.

A run's settings as plain data, and back.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsl.backend.memory import require_memory, room_on
from jaxsl.backend.padding import padded_rows
from jaxsl.catalog import KERNELS, METHODS, look_up
from jaxsl.inference.fixed_point import DRIFTS
from jaxsl.mcmc.independent import Independent
from jaxsl.mcmc.stages import exact_moves
from jaxsl.models.instance import Instance
from jaxsl.run.devices import Placement
from jaxsl.sl.schedule import SCHEDULES
from jaxsl.stage import COPIES, Stage, check_chains


def stage_kind(name: str) -> type[Stage]:
    """The class of a stage, which is named after a kernel or a method."""
    if name == Independent.family:
        return Independent
    return exact_moves(name) if name in KERNELS else look_up("method", name, METHODS)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run with no choice left to make.

    Attributes:
        stages: their names. Each continues from the samples of the one before.
        samplers: those stages, with their settings.
        reason: why this method, in words.
        independent: whether the patterns look as if their entries were independent.
    """

    method: str
    stages: tuple[str, ...]
    samplers: tuple[Stage, ...]
    chains: int
    batch: int
    reason: str
    independent: bool

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments with which `sample` does this run."""
        settings = {"chains": self.chains, "batch": self.batch, "method": self.method}
        if self.stages[0] in DRIFTS:  # no exact moves follow, unless they say otherwise
            settings |= {"refine": 0, "draws": 0}
        for sampler in self.samplers:
            settings |= sampler.settings()
        return settings

    @classmethod
    def stored(
        cls, stages: tuple[str, ...], settings: Mapping[str, Any], reason: str, independent: bool
    ) -> "Plan":
        """The plan that these were taken from."""
        samplers = tuple(stage_kind(name).from_settings(settings) for name in stages)
        sizes = settings["chains"], settings["batch"]
        return cls(settings["method"], stages, samplers, *sizes, reason, independent)

    def check_host_memory(self, m: int, n: int) -> None:
        """Refuse a run that takes place on the host alone, and cannot fit there."""
        check_chains(self.chains)
        size = sum(sampler.host_memory(m, n, self.chains) for sampler in self.samplers)
        require_memory(size, f"A run of {self.chains} chains with N = {n} and M = {m}")

    def check_memory(self, instance: Instance, placement: Placement) -> None:
        """Refuse a run that cannot fit: its results on the host, or a batch on its device."""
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


def settings_record(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as JSON values."""
    if isinstance(settings.get("schedule", ""), str):
        return settings
    schedule = settings["schedule"]
    kind = next(name for name, kind in SCHEDULES.items() if isinstance(schedule, kind))
    fields = {name: np.asarray(value).tolist() for name, value in vars(schedule).items()}
    return settings | {"schedule": {"kind": kind, **fields}}


def settings_from(record: dict[str, Any]) -> dict[str, Any]:
    """The settings that `settings_record` described."""
    if isinstance(record.get("schedule", ""), str):
        return record
    fields = dict(record["schedule"])
    return record | {"schedule": SCHEDULES[fields.pop("kind")](**fields)}


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """A stored record, with the settings that format 1 is too old to have, as they were then."""
    if record.get("refine") or record.get("draws"):
        record = {"geometry": "sphere", "budget": 0} | record
    return {"precision": "float32"} | record if "schedule" in record else record


def stages_of(record: dict[str, Any]) -> list[str]:
    """Those of a completed record of format 1 or 2, which do not name them."""
    first = record["drift"] if record["method"] == "hmc" else record["method"]
    return [name for name in (first, record.get("geometry")) if name]
