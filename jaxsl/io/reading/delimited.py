"""Which columns of a table are features, and which holds the labels."""

from typing import NamedTuple

import numpy as np

from jaxsl.io.reading.request import Found, Request
from jaxsl.io.reading.table import Table, is_missing, is_number
from jaxsl.models.layout import Layout

LABEL_NAMES = ("label", "labels", "class", "target")
_INDEX_NAMES = ("", "unnamed: 0", "index", "id")
_HOW = "Give label_column (--label-column), or labeled=False (--no-labels) if there is none."


def _column(table: Table, wanted: str | int) -> int:
    names = table.names or []
    if isinstance(wanted, str):
        for fold in (str, str.casefold):
            found = [k for k, name in enumerate(names) if fold(name) == fold(wanted.strip())]
            if len(found) > 1:
                raise ValueError(f"{len(found)} columns are named {wanted!r}. Give its index.")
            if found:
                return found[0]
        if not wanted.lstrip("-").isdigit():
            shown = ", ".join(names if len(names) <= 12 else [*names[:6], "...", *names[-6:]])
            known = f"Its columns are {shown}." if names else "It has no header; give an index."
            raise ValueError(f"there is no label column named {wanted!r}. {known}")
    width = table.width - (not any(row[-1] for row in table.sample()))
    if not -width <= int(wanted) < width:
        raise ValueError(f"the label column {wanted} is out of range for {width} columns.")
    return int(wanted) % width


def _unused_columns(table: Table) -> tuple[list[int], list[str]]:
    """A column of row names, and the empty one after a trailing separator."""
    unused, notes = [], []
    if table.width > 1 and table.names and table.names[0].lower() in _INDEX_NAMES:
        cells = table.text(0)
        if len(set(cells)) == len(cells) and all(c.isdigit() or not is_number(c) for c in cells):
            unused.append(0)
            notes.append(f"{table.name(0)} names the rows, and was left out")
    for column in (0, table.width - 1):
        unnamed = not (table.names and table.names[column])
        if (
            unnamed
            and not any(row[column] for row in table.sample())
            and not any(table.text(column))
        ):
            unused.append(column)
    return unused, notes


def _guess_label(table: Table, columns: list[int]) -> int | None:
    """The label column, where the file leaves no doubt about it."""
    names = [name.lower() for name in table.names or [""] * table.width]
    named = [k for k in columns if names[k] in LABEL_NAMES]
    if not named:
        named = [k for k in columns if names[k] == "y" and len(set(table.text(k))) == 2]
    sample = table.sample()
    worded = [
        k for k in columns if not any(is_number(row[k]) or is_missing(row[k]) for row in sample)
    ]
    for found in (named, worded):
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{table.name(found[0])} or {table.name(found[1])} may hold the labels. {_HOW}"
            )
    return None


def refuse_hidden_labels(patterns: np.ndarray) -> None:
    """Refuse unlabeled patterns whose first or last column looks like labels."""
    if len(patterns) < 4 or patterns.shape[1] < 2:
        return
    values = np.unique(patterns[:100, 1:-1])
    for index, place in ((-1, "last"), (0, "first")):
        classes = np.unique(patterns[:, index])
        if classes.size == 2 and not np.array_equal(values, classes):
            raise ValueError(
                f"the {place} column (index {index}) holds two values, so it may be the "
                f"labels. {_HOW}"
            )


def _label_of(table: Table, columns: list[int], request: Request) -> int | None:
    if request.like is not None:
        place = request.label_like_training(
            table.names and [table.names[k] for k in columns], len(columns)
        )
        return None if place is None else columns[place]
    if request.label_column is not None:
        return _column(table, request.label_column)
    return _guess_label(table, columns) if request.labeled else None


class Columns(NamedTuple):
    """What each column is for, with notes on those that are left out."""

    features: list[int]
    label: int | None
    notes: list[str]


def choose_columns(table: Table, request: Request) -> Columns:
    """Tell the features from the labels and from the names of the rows."""
    unused, notes = _unused_columns(table)
    label = _label_of(table, [k for k in range(table.width) if k not in unused], request)
    features = [k for k in range(table.width) if k != label and k not in unused]
    if not features:
        raise ValueError("it has no columns of features. Is the separator , ; | a tab or a space?")
    return Columns(features, label, notes)


def read_table(table: Table, request: Request) -> Found:
    """The features and the labels of a table."""
    columns, label, notes = choose_columns(table, request)
    patterns = table.numbers(columns, request.decimal)
    names = tuple(table.names[k] for k in columns) if table.names else None
    if label is None:
        if request.labeled and request.like is None:
            refuse_hidden_labels(patterns)
        return Found(patterns, None, Layout(names, notes=tuple(notes)))

    cells = table.text(label)
    classes = set(cells)
    # "none" may be one of two classes.
    missing = {cell for cell in classes if not cell or (len(classes) > 2 and is_missing(cell))}
    if missing:
        rows = (row for row, cell in zip(table.rows, cells, strict=True) if cell in missing)
        raise ValueError(f"row {next(rows)}, {table.name(label)} has no label.")
    place = table.names[label] if table.names and table.names[label] else label
    layout = Layout(
        names, place, notes=tuple(notes), label_position=sum(k < label for k in columns)
    )
    return Found(patterns, cells, layout, table.name(label))
