"""A judged run, as the report sees it."""

import dataclasses
import functools
import math

import numpy as np

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, is_mirrored
from jaxsl.report.advice import USE_FIT
from jaxsl.sampling.outcome import Figures, Trajectory
from jaxsl.sampling.sampler import Stage


@dataclasses.dataclass(frozen=True)
class Findings:
    """The fields are those of a `Result` and its plan, with the targets in the model.

    Attributes:
        stages: by name, in the order in which they ran.
        separable: if hardly any chain is ok, whether weights could be; None if that is not known.
        corrected: a later stage has removed whatever bias the one in question left.
    """

    model: Model
    instance: Instance
    weights: np.ndarray
    ok: np.ndarray
    errors: np.ndarray
    converged: np.ndarray
    trajectory: Trajectory
    method: str
    stages: dict[str, Stage]
    reason: str
    independent: bool
    seconds: float
    figures: Figures
    separable: bool | None = None
    corrected: bool = False

    @functools.cached_property
    def aligned(self) -> np.ndarray:
        """The `ok` samples. Of two mirror states, all are turned to one."""
        weights = self.weights[self.ok]
        if len(weights) < 2 or not is_mirrored(self.model, self.instance.offsets):
            return weights
        sides = np.linalg.svd(weights, full_matrices=False)[0][:, :1]
        return np.where(sides < 0, -weights, weights)

    @property
    def failed(self) -> str:
        """How many chains are not ok, as the start of a sentence."""
        chains, failed = len(self.ok), int((~self.ok).sum())
        return "No chain is ok" if failed == chains else f"{failed} of {chains} chains are not ok"

    @property
    def for_a_table(self) -> str:
        """The sentence for labels that were read from a table, and that nothing separates."""
        return USE_FIT if self.instance.layout and self.instance.layout.classes else ""

    @property
    def exact(self) -> bool:
        """Whether exact moves have mixed, and so have removed any bias of the stage before."""
        judged = not math.isnan(self.figure("rhat")) or "independent" in self.stages
        return judged and bool(self.converged.any())

    @property
    def moves(self) -> int:
        """The exact moves of a chain. Format 1 has only the number that was planned."""
        settings = [*self.stages.values()][-1].settings()
        return int(self.figures.get("moves", settings.get("refine", 0) + settings.get("draws", 0)))

    def figure(self, name: str) -> float:
        """One of the stages' figures; NaN if there is none."""
        value = self.figures.get(name)
        return math.nan if value is None else value
