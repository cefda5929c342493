"""Fields of a frozen dataclass that are costly, and seldom read.

A judged run, as the report sees it.

What several warnings advise, in words that work as they stand.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsl.mcmc.stages import geometries
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, is_mirrored
from jaxsl.stage import Figures, Stage, Trajectory


class OnFirstUse:
    """A field that `compute` works out when it is first read, if it was given as None."""

    def __init__(self, name: str, compute: Callable[[Any], Any]) -> None:
        self.name, self.compute = name, compute

    def __get__(self, owner: Any, kind: type) -> Any:
        if owner is None:
            return self
        if vars(owner)[self.name] is None:
            self.__set__(owner, self.compute(owner))
        return vars(owner)[self.name]

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self.name] = value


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


ALLOW_ERRORS = (
    "To allow errors, use CrossEntropy(beta=1, gamma=1) (--factor cross-entropy --beta 1 "
    "--gamma 1, and no --kappa) or ErrorCount(beta=2) (--factor error-count --beta 2)."
)
USE_FIT = "For classes that overlap, use jaxsl.fit (jaxsl fit FILE), which is logistic regression. "


def exact_moves_advice(model: Model, instance: Instance) -> str | None:
    """How to ask for exact moves, if there are any."""
    found = geometries(model, instance)
    if "whitened" in found:
        return (
            'For exact samples, use method="hmc" with geometry="whitened" '
            "(--method hmc --geometry whitened)."
        )
    return "For exact moves of single weights, use refine=20 (--refine 20)." if found else None
