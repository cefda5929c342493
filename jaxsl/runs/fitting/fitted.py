"""The result of `fit`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxsl.report.fit import fit_text, fit_warnings
from jaxsl.report.summary import Summary
from jaxsl.runs.result import Result

# Predictions average over about this many draws, spaced out so that they are nearly independent.
_VOTERS = 512


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fit(Result):
    """A `Result` that also knows what was chosen and how well it predicts. Print it.

    Attributes:
        scale: what the prior's weight is multiplied by, to give a standardized coefficient.
        chosen: the names of what the evidence chose. The likelihood's are in `.model.factor`.
        log_evidence: by EP, at what was chosen. It is exact for linear regression.
        leave_one_out: the mean of −log p(a row's label or target | all the other rows), by EP.
        leave_one_out_error: the share of labels that this gets wrong, or the root mean square
            that it misses the targets by. These three are NaN where EP gives none.
        settled: whether the search for what was chosen has converged.
        notes: what the user should know of the prior and the columns.
    """

    scale: float
    chosen: tuple[str, ...]
    log_evidence: float
    leave_one_out: float
    leave_one_out_error: float
    settled: bool
    notes: tuple[str, ...]
    # How the coefficients follow each independent error of what was not sampled.
    _shifts: tuple[tuple[float, ...], ...]

    @property
    def _voters(self) -> np.ndarray:
        draws = self._by_chain
        every = max(1, draws.shape[0] * draws.shape[1] // _VOTERS)
        return draws[:, ::-every].reshape(-1, self.instance.n)

    @property
    def _coefficients(self) -> tuple[list[str], np.ndarray]:
        names, values = super()._coefficients
        shifts = np.reshape(self._shifts, (-1, len(names)))
        random = np.random.default_rng(np.asarray(jax.random.key_data(self.key)))
        errors = random.standard_normal((*values.shape[:2], len(shifts)))
        return names, values + (errors - errors.mean(axis=(0, 1))) @ shifts

    @property
    def _own_record(self) -> dict[str, Any]:
        return {"fit": {name: getattr(self, name) for name in Fit.__annotations__}}

    def summary(self, theory: bool = False) -> Summary:
        """That of the run. It has not converged unless the choice of the scale has too."""
        found = super().summary(theory)
        return dataclasses.replace(
            found,
            converged=found.converged and self.settled,
            notes=(*found.notes, *self.notes),
            warnings=(*found.warnings, *fit_warnings(self)),
            sl_threshold=np.nan,
        )

    def __repr__(self) -> str:
        return fit_text(self)
