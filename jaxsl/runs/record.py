"""What is kept of a run. `Result` adds what can be done with it, and the report only reads it."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.inference.transfer import fingerprint
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.runs.deferred import OnFirstUse
from jaxsl.runs.plan import Plan
from jaxsl.sampling.judging import exact_stabilities
from jaxsl.sampling.outcome import Figures, Trajectory


@dataclasses.dataclass(frozen=True)
class Report:
    """What a run noted about itself, beyond its arrays. `Summary` puts it into words."""

    reason: str  # for the choice of method
    independent: bool  # the patterns look independent
    seconds: float
    versions: dict[str, str]
    figures: Figures  # of the samplers

    def to_record(self) -> dict[str, Any]:
        """As JSON values, with the figures among the rest."""
        fields = dict(vars(self))
        return fields.pop("figures") | fields

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Report":
        """The report that `to_record` described."""
        figures = dict(record)
        own = [figures.pop(name) for name in ("reason", "independent", "seconds", "versions")]
        return cls(*own, figures=figures)  # type: ignore[misc]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Record:
    """The fields of a `Result`."""

    weights: np.ndarray
    stabilities: np.ndarray
    ok: np.ndarray
    errors: np.ndarray
    converged: np.ndarray
    draws: np.ndarray | None
    trajectory: Trajectory
    key: PRNGKeyArray
    model: Model
    instance: Instance
    settings: dict[str, Any]
    _report: Report
    _fingerprint: tuple[int, ...] | None = None

    @property
    def _unchanged_instance(self) -> Instance:
        if self._fingerprint not in (None, fingerprint(self.instance)):
            raise ValueError(
                "The patterns were changed in place after the run, so these samples are not "
                "theirs. Restore them, or sample from a copy."
            )
        return self.instance

    @property
    def solved(self) -> np.ndarray:
        """(chains,) `ok`, with no errors."""
        return self.ok & (self.errors == 0)

    @property
    def method(self) -> str:
        """The method that was used."""
        return str(self.settings["method"])

    @property
    def _plan(self) -> Plan:
        return Plan.from_settings(self.settings, self._report.reason, self._report.independent)


Record.stabilities = OnFirstUse(  # type: ignore[assignment]
    "stabilities", lambda record: exact_stabilities(record._unchanged_instance, record.weights)
)
