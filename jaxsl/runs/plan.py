"""The plan of a run: its samplers, with every default resolved and every refusal made."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jaxsl.catalog import METHODS, look_up
from jaxsl.io.memory import require_memory, room_on
from jaxsl.models.instance import Instance
from jaxsl.numerics.padding import padded_rows
from jaxsl.runs.devices import Placement
from jaxsl.sampling.localization.sampler import Localization
from jaxsl.sampling.mcmc.hmc import Hmc
from jaxsl.sampling.mcmc.single.sampler import SingleWeights
from jaxsl.sampling.mcmc.whitened.sampler import WhitenedHmc
from jaxsl.sampling.sampler import Sampler

# A batch holds about this many arrays of shape (chains, N + M).
COPIES = 10
_MOST_CHAINS = 10_000_000
# The settings of SL, for a run that has none.
WITHOUT_SL = {"drift": None, "schedule": "tuned", "variances": "scalar", "precision": "float32"}
GEOMETRIES: dict[str, type[Sampler[Any]]] = {
    kind.geometry: kind for kind in (Hmc, WhitenedHmc, SingleWeights)
}


def sampler_kinds(settings: Mapping[str, Any]) -> list[type[Sampler[Any]]]:
    """The sampler that is named, after SL if that starts it, and before any exact moves."""
    named = look_up("method", settings["method"], METHODS)
    exact = GEOMETRIES[settings.get("geometry") or Hmc.geometry]
    if named is Hmc:
        exact = WhitenedHmc if exact is SingleWeights else exact  # which then says why it cannot
        return [Localization, exact] if settings["drift"] else [exact]
    kinds = [Localization, named] if named.needs_start else [named]
    refined = settings.get("refine") or settings.get("draws")
    return [*kinds, exact] if refined and "draws" not in named.option_names() else kinds


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run with no choice left to make.

    Attributes:
        samplers: each continues from the samples of the one before.
        reason: why this method, in words.
        independent: whether the patterns look as if their entries were independent.
    """

    method: str
    samplers: tuple[Sampler[Any], ...]
    chains: int
    batch: int
    reason: str
    independent: bool

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments with which `sample` does this run."""
        settings = {"chains": self.chains, "batch": self.batch, "method": self.method}
        settings |= WITHOUT_SL if self.method == "hmc" else {}
        for sampler in self.samplers:
            settings |= sampler.settings()
            if sampler.localizes:  # which says that no HMC follows, unless HMC then says otherwise
                settings |= {"refine": 0, "draws": 0}
        return settings

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], reason: str, independent: bool) -> "Plan":
        """The plan that these `settings` were made from."""
        samplers = tuple(kind.from_settings(settings) for kind in sampler_kinds(settings))
        sizes = settings["chains"], settings["batch"]
        return cls(settings["method"], samplers, *sizes, reason, independent)

    def check_memory(self, instance: Instance, placement: Placement) -> None:
        """Refuse a run that cannot fit."""
        m, n = padded_rows(instance.m, instance.n), instance.n
        copy = 4 * m * n if m > instance.m else 0
        size = copy + 4 * (3 * self.chains * n + COPIES * self.batch * (m + n))
        size += sum(sampler.memory(m, n, self.chains) for sampler in self.samplers)
        require_memory(size, f"A run of {self.chains} chains with N = {n} and M = {instance.m}")
        size = copy + 4 * m * n // placement.pattern_shards
        size += 4 * COPIES * self.batch * (m + n) // len(placement.devices)
        size += (
            max(sampler.memory(m, n, self.batch) for sampler in self.samplers)
            // placement.pattern_shards
        )
        local = [x for x in placement.devices if x.process_index == jax.process_index()]
        if size > (room := room_on(local[0])):
            raise MemoryError(
                f"A batch of {self.batch} chains needs about {size / 1e9:,.1f} GB on its device, "
                f"which has {room / 1e9:,.1f} GB. Lower batch (--batch), or use more devices."
            )
        if self.chains > _MOST_CHAINS:
            raise ValueError(f"{self.chains:,} chains are past the limit of {_MOST_CHAINS:,}.")
