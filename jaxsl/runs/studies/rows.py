"""From a group of instances to their rows."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.report.ensemble import ensemble_of
from jaxsl.report.prediction import Prediction, predict
from jaxsl.report.reasons import stage_words
from jaxsl.report.summary import summarize
from jaxsl.runs.planning import Request
from jaxsl.runs.progress import Tick
from jaxsl.runs.result import Result
from jaxsl.runs.studies.grid import Point
from jaxsl.runs.studies.together import Run, alone_on_a_cpu, first_stages, width

Row = dict[str, Any]
Group = tuple[Point, Sequence[int]]  # some instances of a point
Measure = Callable[[Result], Mapping[str, Any]]
# The fields of a summary that become columns, with their values in a row that failed.
_FIELDS = {"method": "", "ok": 0, "solved": 0, "converged": False} | dict.fromkeys(
    (
        *("overlap", "overlap_error", "predicted_overlap"),
        *("generalization_error", "predicted_generalization_error"),
        *("mean_squared_error", "predicted_mean_squared_error", "mean_errors"),
    ),
    math.nan,
)
COLUMNS = (
    "n",
    "alpha",
    "instance",
    "seed",
    "chains",
    *_FIELDS,
    "solved_share",
    "stages",
    "warnings",
    "error",
)
# What a run may die of, without any fault in the study.
_FAILURES = ArithmeticError, MemoryError, RuntimeError, ValueError


class Sampled(NamedTuple):
    """The rows of a group and their results, by their names."""

    rows: dict[str, Row]
    results: dict[str, Result]


@contextlib.contextmanager
def _noted_in(row: Row) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        row["error"] = str(error) or repr(error)


def _predicted(model: Model, instance: Instance, *how: bool) -> Prediction:
    with alone_on_a_cpu():
        return predict(model, instance, *how)


def _own_columns(measure: Measure, result: Result, taken: Row) -> Row:
    with alone_on_a_cpu():
        found = measure(result)
    if not isinstance(found, Mapping):
        raise TypeError(f"measure must return a dict of columns, not {found!r:.60}.")
    for name, value in found.items():
        if name in taken or not isinstance(name, str):
            raise ValueError(f"measure needs another name for its column {name!r}.")
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biufU":
            raise TypeError(
                f"measure must give a number or a text for {name!r}, not {value!r:.60}."
            )
    return {name: np.asarray(value).item() for name, value in found.items()}


@dataclasses.dataclass(frozen=True)
class Worker:
    """What all rows of a study share."""

    key: PRNGKeyArray
    request: Request
    theory: bool
    measure: Measure | None
    instances: int  # at each point
    _predictions: dict[Any, Prediction] = dataclasses.field(default_factory=dict)

    def _measured(self, point: Point, result: Result) -> Row:
        def once(model: Model, instance: Instance, *how: bool) -> Prediction:
            ensemble = ensemble_of(model, instance)
            if ensemble.guessed or ensemble.scale != 1:  # by chance, and unlike the point's others
                return _predicted(model, instance, *how)
            if (point, how) not in self._predictions:
                self._predictions[point, how] = _predicted(model, instance, *how)
            return self._predictions[point, how]

        summary = summarize(result._findings, self.theory, once)
        return {name: getattr(summary, name) for name in _FIELDS} | {
            "solved_share": summary.solved / summary.chains,
            "stages": stage_words(summary.stages),
            "warnings": " ".join(summary.warnings),
        }

    def _blank(self, point: Point, instance: int) -> Row:
        place = {"n": point.n, "alpha": point.alpha, **point.values, "instance": instance}
        place |= {"seed": point.seed(self.key, instance), "chains": self.request.chains}
        return (
            place | _FIELDS | {"solved_share": math.nan, "stages": "", "warnings": "", "error": ""}
        )

    def sampled(self, group: Group, tick: Tick) -> Sampled:
        """One that fails has the reason as its `error`, and no result."""
        point, instances = group
        rows, runs, results = {point.name(k): self._blank(point, k) for k in instances}, {}, {}
        for name, row in rows.items():
            with _noted_in(row):
                runs[name] = Run.planned(point, row["seed"], self.request)
        try:
            firsts = first_stages(
                [*runs.values()], width(point, self.request.chains, self.instances)
            )
        except _FAILURES:  # each then runs alone, and fails alone
            firsts = {}
        for k, (name, run) in enumerate(runs.items()):
            with _noted_in(rows[name]):
                result = run.finished(firsts.get(k), tick)
                rows[name] |= self._measured(point, result)
                results[name] = result
        return Sampled(rows, results)

    def rows(self, sampled: Sampled) -> dict[str, Row]:
        """With the columns of the user's function, which thus runs in the caller's thread."""
        if self.measure is not None:
            for name, result in sampled.results.items():
                sampled.rows[name] |= _own_columns(self.measure, result, sampled.rows[name])
        return sampled.rows
