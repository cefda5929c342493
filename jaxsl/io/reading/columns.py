"""A table, split into its features and its labels or targets."""

import dataclasses
from typing import Any

import numpy as np

from jaxsl.io.reading.cells import read_column
from jaxsl.io.reading.features import encode, ends_in_totals, missing_cells, read_features
from jaxsl.io.reading.labels import are_amounts, folded, missing_labels
from jaxsl.io.reading.problems import Problem, refuse
from jaxsl.io.reading.roles import (
    classes_or_amounts,
    columns_named,
    find_column,
    guess_answers,
    names_rows,
)
from jaxsl.io.reading.table import Reading, Sheet
from jaxsl.models.layout import Layout


def _answers(table: Sheet, columns: list[int], request: Reading) -> tuple[np.ndarray, np.ndarray]:
    """The targets, or the labels as written, and which rows have none. Two columns are the lows and
    the highs, which alone may be infinite."""
    cells = table.column(columns[0])
    gaps = missing_labels(cells, request.like and request.like.classes)
    unsaid = request.targets is None and are_amounts(table.numbers[~gaps, columns[0]])
    if not (request.targets or unsaid or columns[1:]):
        return cells, gaps
    found = []
    for k in columns:
        read = read_column(table, k, request.decimal, amounts=True)
        if isinstance(read, Problem) and not (columns[1:] and "not a finite" in read.words):
            raise ValueError(f"the targets must be numbers, but {read.words.partition(' If')[0]}")
        found.append(table.numbers[:, k] if isinstance(read, Problem) else read.values)
    numbers = np.transpose(found).astype(float)
    return numbers if columns[1:] else numbers[:, 0], np.isnan(numbers).any(axis=1)


def _unanswered(table: Sheet, columns: list[int], row: int, request: Reading) -> Problem:
    column = next((k for k in columns if np.isnan(table.numbers[row, k])), columns[0])
    place, cell = table.cell(row, column)
    if request.targets or columns[1:]:
        why = f"has no target: it {f'holds {cell!r}' if cell else 'is empty'}."
        why += " For an open end, write inf or -inf." * len(columns[1:])
    else:
        word = f": it holds {cell!r}. If that is a class, give it another name" if cell else ""
        why = f"has no label{word}."
    return Problem(f"{place} {why}", "missing", "drop")


def _like_training(table: Sheet, columns: list[int], like: Layout, width: int) -> tuple[Any, Any]:
    """The labels' column if there is one, and the features in the training set's order."""
    label = (
        columns_named(table, columns, like.label_column)
        if isinstance(like.label_column, str)
        else []
    )
    label = [k for k in label if table.names and table.names[k] not in (like.columns or ())]
    rest, names = [k for k in columns if k not in label], table.names or ()
    counted = [names[k] for k in rest if names] == [str(k) for k in range(len(rest))]
    if like.columns and names and not (counted and set(like.columns) - set(names)):
        places: dict[str, list[int]] = {}
        exact = set(like.columns) <= set(names)
        for k in rest:
            places.setdefault(names[k] if exact else folded(names[k]), []).append(k)
        found = [(places.get(x if exact else folded(x)) or [-1]).pop(0) for x in like.columns]
        if missing := [name for name, k in zip(like.columns, found, strict=True) if k < 0]:
            raise ValueError(f"it lacks the training data's columns {', '.join(missing[:10])}.")
        return next(iter(label), None), found
    if len(columns) == width + len(like.dropped) + (like.label_position is not None):
        rest = [k for k in rest if k not in like.dropped]
    elif len(rest) > width and like.dropped and names_rows(table, rest[0]):
        rest = rest[1:]
    if len(rest) == width + 1 and like.label_position is not None and table.labels is None:
        label = [rest.pop(like.label_position)]
    if len(rest) != width:
        raise ValueError(f"it has {len(rest)} features, and the training data had {width}.")
    return next(iter(label), None), rest


def split_columns(
    table: Sheet, request: Reading, given: Any = None
) -> tuple[np.ndarray, Any, Layout]:
    """A table's features; its targets, or its labels as written, or None; and what was decided.

    `given` are labels from elsewhere.
    """
    problems = []
    if request.footer is None and request.like is None and ends_in_totals(table):
        why = "its last row holds the totals of its columns. If it is a pattern, give --footer 0."
        problems.append(Problem(why, "footer", "1"))
    table = table.without_last(request.footer or len(problems))
    numbers, names, label, notes = table.numbers, table.names, None, [*table.layout.notes]
    blank = np.flatnonzero(np.isnan(numbers[0])).tolist() if table.locate else []
    blank = [k for k in blank if k not in table.texts and not (names and names[k])]
    empty = {k for k in blank if np.isnan(numbers[:, k]).all()}  # as after a trailing separator
    present = [k for k in range(numbers.shape[1]) if k not in empty] or [0]
    dropped = {find_column(table, present, wanted) for wanted in request.drop}
    notes += [f"rows at its end were left out: {request.footer}"] * bool(request.footer)
    notes += [f"{table.title(k)} was left out" for k in sorted(dropped)]
    if request.label_column is not None and table.labels is None:
        label = find_column(table, present, request.label_column)
    highs = (
        [] if request.high_column is None else [find_column(table, present, request.high_column)]
    )
    dropped |= set(highs)
    columns = [k for k in present if k not in dropped and k != label]
    if request.like is not None:
        label, columns = _like_training(table, columns, request.like, request.width)
    else:
        for k in [k for k in columns if request.row_names and names_rows(table, k)]:
            notes.append(f"{table.title(k)} names the rows, and was left out (--no-row-names)")
            dropped.add(columns.pop(columns.index(k)))
        if label is None and request.labeled and table.labels is None and columns:
            label, doubts = guess_answers(table, columns, request)
            problems += doubts
    if request.labeled == "required" and request.targets is None and not (label is None or highs):
        problems += classes_or_amounts(table, label)
    if not (features := [k for k in columns if k != label]):
        raise ValueError("it has no columns of features. Is its separator unusual (--separator)?")
    layout = dataclasses.replace(
        table.layout, columns=tuple(names[k] for k in features) if names else None,
        notes=tuple(notes), dropped=tuple(sorted(dropped)),
    )  # fmt: skip
    answers = table.labels if request.labeled and np.size(table.labels) else None
    unlabelled, unanswered = np.zeros(len(numbers), bool), []
    if label is not None:
        own = [(names[k] if names else "") or k for k in (label, *highs)]
        position, high = sum(k < label for k in features), own[1] if highs else None
        layout = dataclasses.replace(
            layout, label_column=own[0], label_position=position, high_column=high
        )
    if label is not None and not (request.like and request.like.high_column is not None):
        answers, unlabelled = _answers(table, [label, *highs], request)
        unanswered = [
            _unanswered(table, [label, *highs], k, request) for k in np.flatnonzero(unlabelled)[:1]
        ]
    else:
        answers = answers if given is None else np.asarray(given)
        if (
            request.missing
            and request.like is None
            and getattr(answers, "shape", ()) == unlabelled.shape
        ):
            unlabelled = missing_labels(np.asarray(answers))

    forced = {find_column(table, present, wanted) for wanted in request.categories}
    found, faults = read_features(table, features, forced, request)
    gaps = [] if request.missing else missing_cells(table, found, unlabelled)
    if not request.missing or request.like:  # every new row gets a prediction, or none does
        gaps += [x._replace(value=gaps[0].value) if gaps else x for x in unanswered]
    refuse([*problems, *faults, *gaps], with_flags=request.like is None)
    patterns, rows, layout = encode(table, features, found, unlabelled, request, layout)
    if answers is not None and not rows.all():
        if len(answers) != len(rows):
            raise ValueError(f"it has {len(rows)} rows, but there are {len(answers)} labels.")
        answers = answers[rows]
    return patterns, answers, layout
