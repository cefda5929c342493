"""The rows that `fit` is given, with their offsets and their weights."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxsl.io.reading.answers import added_to_the_field
from jaxsl.io.reading.load import read_table
from jaxsl.io.reading.table import Reading
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.layout import Layout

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
