"""What a caller asks of the samplers, checked before any of them sees it."""

import dataclasses
from typing import Any

from jaxsl.catalog import GEOMETRIES, check_choice
from jaxsl.inference.drifts import DRIFTS, Variances
from jaxsl.models.parameters import count, positive

_EFFORT_RANGE = 1000


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `sample` that belong to its samplers. None is a choice that is left open."""

    effort: float = 1.0
    refine: int | None = None
    draws: int | None = None
    drift: str | None = None
    schedule: Any = "tuned"  # a name, or a `Schedule`
    variances: Variances = "scalar"
    precision: str = "auto"
    geometry: str | None = None
    budget: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "effort", float(positive("effort", self.effort)))
        if not 1 / _EFFORT_RANGE <= self.effort <= _EFFORT_RANGE:
            raise ValueError(
                f"effort must be within the limits of {1 / _EFFORT_RANGE:g} and {_EFFORT_RANGE}, "
                f"not {self.effort:g}."
            )
        for name in ("refine", "draws", "budget"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, count(name, getattr(self, name), least=0))
        if self.drift is not None:
            check_choice("drift", self.drift, DRIFTS)
        if self.geometry is not None:
            check_choice("geometry", self.geometry, GEOMETRIES)
        check_choice("variances", self.variances, ("scalar", "site"))
        check_choice("precision", self.precision, ("auto", "float32", "bfloat16"))

    def asked_for(self) -> list[str]:
        """The names of those that would change a run."""
        idle = {"refine": 0, "draws": 0, "precision": "float32"}
        return [
            field.name
            for field in dataclasses.fields(self)
            if getattr(self, field.name) not in (field.default, idle.get(field.name, field.default))
        ]
