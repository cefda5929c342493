"""The rows that `fit` is given, with their offsets and their weights.

A raw table as the sampler gets it: centred, scaled, and with a wide intercept.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jaxsl.io.reading.load import read_table
from jaxsl.io.reading.roles import added_to_the_field
from jaxsl.io.reading.table import Reading
from jaxsl.models.channel import Channel
from jaxsl.models.factor import Factor
from jaxsl.models.instance import Instance, offsets_of, row_blocks
from jaxsl.models.layout import Layout, varies

_PREPARATIONS = {"center", "standardize", "normalize", "bias"}


class Data(NamedTuple):
    """A raw table, which may have no columns.

    Attributes:
        outcomes: an instance with its labels or targets and its offsets, and a column of ones.
        counts: how many times each row counts; None for once.
    """

    patterns: np.ndarray
    outcomes: Instance
    layout: Layout
    counts: np.ndarray | None = None

    @classmethod
    def of(cls, patterns: Any, layout: Layout | None, counts: Any = None, **rows: Any) -> "Data":
        """Return a table whose `rows` are an instance's labels, targets and offsets."""
        outcomes = Instance(np.ones((len(patterns), 1)), **rows)
        return cls(np.asarray(patterns), outcomes, layout or Layout(), counts)

    @property
    def size(self) -> float:
        """The number of rows, each as often as it counts."""
        return len(self.patterns) if self.counts is None else float(self.counts.sum())


def as_counts(weights: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Return weights as numbers of rows, and a note if they had to be rescaled for that."""
    if not weights.any():
        raise ValueError("The weights must hold at least one that is not zero.")
    if (mean := weights[weights > 0].mean()) >= 1 - 1e-9:
        return weights, None
    why = f"the weights have a mean of {mean:.3g}, so they cannot be counts of rows"
    return weights / mean, f"{why}, and were rescaled to a mean of 1"


def _of_instance(instance: Instance, roles: dict[str, Any]) -> Data:
    if instance.layout and instance.layout.preparation:
        raise ValueError("fit centres and scales the table itself. Give it as it is.")
    if not np.isfinite(offsets_of(instance)).all():
        raise ValueError("fit needs finite offsets. Leave the other rows out.")
    for role, values in roles.items():
        if np.shape(values) != (instance.m,):
            raise ValueError(f"With an Instance, give the {role} as one number for each row.")
    rows = {name: getattr(instance, name) for name in ("labels", "targets", "offsets")}
    return Data.of(instance.patterns, instance.layout, **rows)


def _with_roles(data: Data, roles: dict[str, np.ndarray]) -> Data:
    """Return the table with these offsets and weights. A row whose weight is 0 is left out."""
    own, layout, counts, kept = data.outcomes, data.layout, None, slice(None)
    added, offsets = added_to_the_field(roles), own.offsets
    if roles.keys() - {"weights"}:
        offsets = offsets_of(own) - own.labels * added  # s = y·z − b
    if "weights" in roles:
        counts, note = as_counts(roles["weights"])
        layout = dataclasses.replace(layout, notes=(*layout.notes, *filter(None, [note])))
        kept = kept if counts.all() else counts > 0  # type: ignore[assignment]
    rows = {"labels": own.labels, "targets": own.targets, "offsets": offsets, "counts": counts}
    rows = {name: x if x is None else x[kept] for name, x in rows.items()}
    return Data.of(data.patterns[kept], layout, **rows)


def read_data(source: Any, roles: dict[str, Any], asked: dict[str, Any], **known: Any) -> Data:
    """Return the data of a fit, from a source and the arguments that were `asked` of the reader.

    `known` are further arguments, which follow from the likelihood.
    """
    if "offsets" in asked:
        raise ValueError(
            "fit has no offsets (--offsets), which are taken off a stability. Give offset "
            "(--offset) or exposure (--exposure), a column that is added to the linear predictor."
        )
    if any(asked.pop(name) for name in _PREPARATIONS & asked.keys()):
        raise ValueError("fit centres and scales the table itself. Give it as it is.")
    for name in asked.keys() - {*Reading._fields, "labels"}:
        raise TypeError(f"fit has no argument {name!r}.")
    roles = {role: x for role, x in roles.items() if x is not None}
    if not isinstance(source, Instance):
        known |= {"labeled": "required"} if asked.get("labels") is None else {}
        patterns, answers, layout, roles = read_table(source, roles=roles, **known | asked)
        data = Data.of(patterns, layout, **{"labels" if layout.classes else "targets": answers})
    elif asked:
        raise TypeError(f"{', '.join(asked)} is for reading a table, and this is an Instance.")
    else:
        data = _of_instance(source, roles)
    data = _with_roles(data, {role: np.asarray(x, float) for role, x in roles.items()})
    labels, targets = np.asarray(data.outcomes.labels), data.outcomes.targets
    if targets is None and np.ptp(labels) == 0:
        raise ValueError("The labels hold only one class, and two are needed.")
    if targets is not None and targets.ndim == 1 and np.ptp(targets) == 0:
        raise ValueError(f"Every target is {targets[0]:g}, so there is nothing to fit.")
    return data


# The deviation of the intercept's prior, in units of the field.
WIDE = 10.0
# Under heavy tails, a target counts for the spread only up to so many median distances.
_OUTLYING = 10.0


def _moments(values: np.ndarray, counts: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the deviation of each column. That of a constant is exactly 0."""
    if not values.shape[1]:
        return np.zeros(0), np.zeros(0)
    shares = np.ones(len(values)) if counts is None else counts
    first, sums = values[0].astype(float), np.zeros((2, values.shape[1]))
    for rows in row_blocks(values):
        block = np.subtract(values[rows], first, dtype=float, order="C")
        sums[0] += shares[rows] @ block
        sums[1] += shares[rows] @ np.square(block, out=block)
    shift, square = sums / shares.sum()
    varying = varies(values[:100].min(axis=0), values[:100].max(axis=0))
    doubtful = values[:, ~varying]
    varying[~varying] = varies(doubtful.min(axis=0), doubtful.max(axis=0))
    return first + varying * shift, varying * np.sqrt(np.maximum(square - shift**2, 0))


def _field_unit(likelihood: Factor | Channel, data: Data) -> tuple[float, float]:
    """Return where the fields lie, and how far they spread, roughly."""
    if not getattr(likelihood, "additive", False):
        own = (np.abs(getattr(likelihood, name, 0)).max() for name in ("noise", "cuts"))
        return 0.0, float(max(1.0, *own))
    outcomes = data.outcomes
    values = outcomes.targets.reshape(outcomes.m, -1) + offsets_of(outcomes)[:, None]
    rows, _ = seen = np.nonzero(np.isfinite(values))
    if not len(rows):
        raise ValueError("Every target is the whole line, so there is nothing to fit.")
    values, middle = values[seen], np.median(values[seen])
    if not likelihood.log_concave and (distances := np.abs(values - middle)).any():
        reach = _OUTLYING * np.median(distances[distances > 0])
        values = np.clip(values, middle - reach, middle + reach)
    mean, deviation = _moments(values[:, None], None if data.counts is None else data.counts[rows])
    return mean.item(), deviation.item() or abs(mean.item()) or 1.0


@dataclasses.dataclass(frozen=True)
class DesignMatrix:
    """The field is origin + constant·w₀ + scale·Σ wᵢ (xᵢ − centreᵢ)/deviationᵢ.

    Attributes:
        deviation: infinite for a column that is left out.
        unit: the usual size of a field: the deviation of the targets, or 1 for labels and counts.
        constant: None if the intercept is not sampled.
        additive: the origin is taken off the targets, which keeps their digits in float32.
    """

    data: Data
    centre: np.ndarray | None
    deviation: np.ndarray
    unit: float
    origin: float
    constant: float | None
    additive: bool

    @classmethod
    def of(cls, data: Data, likelihood: Factor | Channel, intercept: bool) -> "DesignMatrix":
        """With no intercept nothing is centred, and a column's root mean square is its unit."""
        if not (intercept or data.patterns.shape[1]):
            raise ValueError("With no columns and no intercept, there is nothing to fit.")
        centre, deviation = _moments(data.patterns, data.counts)
        origin, unit = _field_unit(likelihood, data)
        additive = getattr(likelihood, "additive", False)
        deviation = deviation if intercept else np.hypot(deviation, centre)
        deviation = np.where(deviation > 0, deviation, np.inf)
        if intercept:
            return cls(data, centre, deviation, unit, origin, WIDE * unit, additive)
        return cls(data, None, deviation, math.hypot(origin, unit), 0.0, None, additive)

    @property
    def columns(self) -> int:
        """The number of columns, where a category has one for each level but its first."""
        return len(self.deviation)

    @property
    def n(self) -> int:
        """The number of weights."""
        return self.columns + (self.constant is not None)

    @property
    def used(self) -> int:
        """The number of coefficients that the rows have to determine."""
        return int(np.isfinite(self.deviation).sum()) + (self.centre is not None)

    def layout(self, scale: float) -> Layout:
        """What prepares a raw row. It makes up for the √N that a field is divided by."""
        return dataclasses.replace(
            self.data.layout,
            center=None if self.centre is None else tuple(self.centre.tolist()),
            scale=tuple((self.deviation / (scale * self.n**0.5)).tolist()),
            bias=self.constant is not None,
            constant=(self.constant or 1.0) * self.n**0.5,
            origin=self.origin,
        )

    def instance(self, scale: float) -> Instance:
        """Return the prepared table, for a prior of this scale in the units of the field."""
        own, layout = self.data.outcomes, self.layout(scale)
        given: dict[str, Any] = {"targets": own.targets, "offsets": own.offsets}
        if self.additive:
            given["targets"] = own.targets - self.origin
        elif self.origin:
            given["offsets"] = offsets_of(own) - np.asarray(own.labels, float) * self.origin
        return Instance(layout.prepare(self.data.patterns), own.labels, **given, layout=layout)
