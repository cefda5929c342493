"""The result of `fit`.

`load_result`: a run or a fit from its file.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxsl.io import records
from jaxsl.io.archive import PathLike, opened_archive
from jaxsl.models.model import Model
from jaxsl.patterns.linear_map import fingerprint
from jaxsl.regression.report import fit_text, fit_warnings
from jaxsl.run.plan import completed, settings_from, stages_of
from jaxsl.run.prediction import Forecast, linear_forecast
from jaxsl.run.record import Log
from jaxsl.run.report.summary import Summary
from jaxsl.run.result import PER_CHAIN, Result
from jaxsl.stage import Trajectory

# Predictions average over about this many draws, spaced out so that they are nearly independent.
_VOTERS = 512


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fit(Result):
    """A `Result` that also knows what was chosen and how well it predicts. Print it.

    Attributes:
        scale: what the prior's weight is multiplied by, to give a standardized coefficient. For
            numbers it is in units of their spread.
        chosen: the names of what the evidence chose. The likelihood's are in `.model.factor`.
        log_evidence: at what was chosen. It is exact for linear regression, and else is that of the
            independent proposals or of EP.
        leave_one_out: the mean of −log p(a row's label or target | all the other rows).
        leave_one_out_error: the share of labels that this gets wrong, or the root mean square
            that it misses the targets by. These three are NaN where EP gives none.
        settled: whether the search for what was chosen has converged.
        notes: what the user should know of the prior and the columns.
        misfits: what the checks of the model against the table have found. They are warnings too.
        row_weights: how many times each row of `instance` counts; None for once.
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
    misfits: tuple[str, ...] = ()
    row_weights: tuple[float, ...] | None = None
    # The unit of `scale`. In the files of format 3 it is that of the targets.
    _unit: float = 1.0
    # The degrees of freedom of a noise that was chosen, if they widen the intervals.
    _degrees: float | None = None
    # The mode, if the coefficients are to be moved there. Under a flat prior their mean lies beyond
    # it, by as much again as the mode's own bias. To first order, Jeffreys' prior makes that move.
    _centre: tuple[float, ...] | None = None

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
        if self._centre is not None:
            values = values + (np.array(self._centre) - values.mean(axis=(0, 1)))
        if self._degrees is not None and values.size:
            # The samples take the noise as known, and their spread is in proportion to it.
            count = values.shape[0] * values.shape[1]
            squares = scipy.special.chdtri(self._degrees, (random.permutation(count) + 0.5) / count)
            ratios = np.sqrt(self._degrees / squares).reshape(*values.shape[:2], 1)
            added = (ratios - 1) * (values - values.mean(axis=(0, 1)))
            values = values + (added - added.mean(axis=(0, 1)))
        errors = random.standard_normal((*values.shape[:2], len(shifts)))
        return names, values + (errors - errors.mean(axis=(0, 1))) @ shifts

    def _forecast(self, patterns: np.ndarray, truth: Any, added: Any, level: float) -> Forecast:
        channel = self.model.channel
        if (
            channel is None
            or channel.gaussian_noise is None
            or self.model.prior.gaussian_scale is None
        ):
            return super()._forecast(patterns, truth, added, level)
        draws, noise = self._by_chain.reshape(-1, self.instance.n), float(channel.gaussian_noise)
        return linear_forecast(draws, noise, self._degrees, patterns, truth, added, level)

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
            warnings=(*found.warnings, *fit_warnings(self), *self.misfits),
            ess=min(found.ess, self._by_chain.size / self.instance.n),
            sl_threshold=np.nan,
        )

    def __repr__(self) -> str:
        return fit_text(self)


def load_result(path: PathLike, model: Model | None = None) -> Result:
    """Read a file written by `Result.save` or `--out`. Nothing is unpickled.

    A file holds no code, so a run with a prior, factor or potential of your own needs `model`.
    """
    with opened_archive(path, "run") as (header, arrays):
        return _unpacked(header, arrays, model)


def _unpacked(header: dict[str, Any], arrays: dict[str, np.ndarray], model: Model | None) -> Result:
    if model is None:
        try:
            model = records.from_record(header["model"])
        except records.NeedsCodeError as error:
            raise ValueError(f"{error}. Pass the model: load_result(path, model).") from None
    elif records.to_record(model) != header["model"]:
        raise ValueError(f"it was made with another model than {model!r}: {header['model']}")
    instance, settings = (
        records.unpack_instance(header["instance"], arrays),
        completed(header["settings"]),
    )
    shapes = [(settings["chains"], instance.n), *[(settings["chains"],)] * 3]
    if [arrays[name].shape for name in PER_CHAIN] != shapes or (
        settings.get("draws") and "draws" not in arrays
    ):
        raise ValueError("it is damaged: its arrays do not fit together.")
    log = header["report"]
    own: dict[str, Any] = {
        name: records.with_tuples(value) for name, value in header.get("fit", {}).items()
    }
    own |= {name: arrays[name] for name in PER_CHAIN}
    return (Fit if "fit" in header else Result)(
        **own,
        draws=arrays.get("draws"),
        stabilities=None,  # type: ignore[arg-type]
        trajectory=Trajectory._make(arrays[f"trajectory_{name}"] for name in Trajectory._fields),
        key=jax.random.wrap_key_data(jnp.asarray(arrays["key"]), impl=header["generator"]),
        model=model,
        instance=instance,
        settings=settings_from(settings),
        _log=Log.from_record(log if "stages" in log else log | {"stages": stages_of(settings)}),
        _fingerprint=fingerprint(instance),
    )
