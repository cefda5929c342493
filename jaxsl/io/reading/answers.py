"""The columns that are no features: the labels or targets, and an offset, exposure or weight."""

from typing import Any, NamedTuple

import numpy as np

from jaxsl.io.reading.cells import declared_category, known_category, read_column
from jaxsl.io.reading.labels import are_amounts, missing_labels
from jaxsl.io.reading.problems import Problem
from jaxsl.io.reading.table import Reading, Sheet, from_frame

# There are at most so many ordered classes.
MOST_CLASSES = 1000


class Answers(NamedTuple):
    """The targets, or the labels as written.

    Attributes:
        gaps: the rows that have none.
        order: the names of the classes 0, 1, …, if they are ordered and were written otherwise.
    """

    values: np.ndarray
    gaps: np.ndarray
    order: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()


def amounts_in(table: Sheet, column: int, request: Reading, role: str, ends: bool = False) -> Any:
    """Return a column that has to hold numbers, with NaN for a gap. Only `ends` may be infinite."""
    read = read_column(table, column, request, amounts=True)
    if not isinstance(read, Problem):
        return read.values.astype(float)
    if ends and np.isinf(table.numbers[:, column]).any() and read.flag == "drop":
        cells = table.column(column)[np.isnan(table.numbers[:, column])]
        if missing_labels(cells).all():
            return table.numbers[:, column].astype(float)
    raise ValueError(f"the {role} must be numbers, but {read.words.partition(' If')[0]}")


def _intervals(table: Sheet, columns: list[int], request: Reading) -> Answers:
    """Return the lows and the highs. A row that has only one of them says nothing of the other."""
    ends = np.transpose([amounts_in(table, k, request, "targets", True) for k in columns])
    gaps = np.isnan(ends).all(axis=1)
    open_ends = np.isnan(ends) & ~gaps[:, None]
    notes = (f"missing lows or highs were read as open ends: {open_ends.sum()}",)
    ends = np.where(open_ends, [[-np.inf, np.inf]], ends)
    return Answers(ends, gaps, notes=notes if open_ends.any() else ())


def _ordered(table: Sheet, column: int, request: Reading) -> Answers:
    """Return ordered classes as 0, 1, …. Whole numbers that are not negative stay as they are."""
    order = request.like.order if request.like else request.order
    if not order and column in table.ordered:
        order = declared_category(table, column, False).levels
    if order:
        found = known_category(table, column, tuple(str(name).strip() for name in order))
        if isinstance(found, Problem):
            raise ValueError(found.words.replace("the training data lack. They have", "is not in"))
        return Answers(found.values, np.isnan(found.values), found.levels)
    if isinstance(words := read_column(table, column, request, False), Problem) or not words.levels:
        values = amounts_in(table, column, request, "classes")
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if low < 0 and high - low < MOST_CLASSES and not np.nansum(values % 1):
            names = tuple(map(str, range(int(low), int(high) + 1)))
            return Answers(values - low, np.isnan(values), names)
        return Answers(values, np.isnan(values))
    raise ValueError(
        f"{table.title(column)} holds words, whose order is not known. List them from the lowest "
        f"to the highest, with order (--order). They are: {','.join(words.levels[:20])}"
    )


def read_answers(table: Sheet, columns: list[int], request: Reading) -> Answers:
    """Return what a column of labels or targets holds. Two columns are the lows and the highs."""
    if columns[1:]:
        return _intervals(table, columns, request)
    column, like = columns[0], request.like
    declared = column in table.ordered and len(table.categories[column]) > 2
    if (
        request.ordinal
        or request.order
        or (like.order if like else declared and request.targets is None)
    ):
        return _ordered(table, column, request)
    cells = table.column(column)
    gaps = missing_labels(cells, (like and like.classes) or table.categories.get(column))
    unsaid = request.targets is None and are_amounts(table.numbers[~gaps, column])
    if not (request.targets or unsaid):
        return Answers(cells, gaps)
    values = amounts_in(table, column, request, "targets")
    return Answers(values, np.isnan(values))


def ordered_apart(labels: Any, request: Reading) -> Answers | None:
    """Return labels that were given apart from the table, if they are ordered classes."""
    kind = getattr(labels, "dtype", None)
    declared = getattr(kind, "ordered", False) and len(kind.categories) > 2  # type: ignore[union-attr]
    if not (request.ordinal or request.order or (declared and request.targets is None)):
        return None
    import pandas as pd

    return _ordered(from_frame(pd.DataFrame({"labels": labels}), names=["labels"]), 0, request)


def unanswered(table: Sheet, column: int, row: int, is_label: bool, role: str) -> Problem:
    """Return the problem of a row that lacks its label, or the number of this role."""
    place, cell = table.cell(row, column)
    if is_label:
        word = f": it holds {cell!r}. If that is a class, give it another name" if cell else ""
        return Problem(f"{place} has no label{word}.", "missing", "drop")
    why = f"{place} has no {role}: it {f'holds {cell!r}' if cell else 'is empty'}."
    return Problem(why, "missing", "drop")


def added_to_the_field(roles: dict[str, np.ndarray]) -> Any:
    """Return the offset plus the log of the exposure, or 0 if there is neither."""
    for role, values in roles.items():
        least = {"offset": -np.inf, "exposure": 0.0, "weights": -5e-324}[role]
        for row in np.flatnonzero(~((values > least) & (values < np.inf)))[:1]:
            kind = {"offset": "finite", "exposure": "positive", "weights": "0 or more"}[role]
            raise ValueError(f"The {role} must be {kind}, but row {row + 1} has {values[row]:g}.")
    return roles.get("offset", 0.0) + np.log(roles.get("exposure", 1.0))
