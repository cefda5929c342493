"""A table, split into its features, its labels or targets, and its other roles."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxsl.io.reading.cells import folded, missing_labels
from jaxsl.io.reading.features import encode, ends_in_totals, missing_cells, read_features
from jaxsl.io.reading.roles import (
    amounts_in,
    classes_or_amounts,
    columns_named,
    find_column,
    guess_answers,
    names_rows,
    ordered_apart,
    read_answers,
    unanswered,
)
from jaxsl.io.reading.table import Contents, Problem, Reading, Sheet, refuse
from jaxsl.models.layout import Layout


class _Roles(NamedTuple):
    """What each column is for. `answers` has the outcome's, or those of its lows and highs."""

    features: list[int]
    answers: list[int]
    others: dict[str, int]
    dropped: set[int]
    notes: list[str]
    doubts: list[Problem]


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
    if not width:
        return next(iter(label), None), []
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


def _present(table: Sheet) -> list[int]:
    """Return the columns, but for those with no name and no cell, as after a trailing separator."""
    numbers, names = table.numbers, table.names
    blank = np.flatnonzero(np.isnan(numbers[0])).tolist() if table.locate else []
    blank = [k for k in blank if k not in table.texts and not (names and names[k])]
    empty = {k for k in blank if np.isnan(numbers[:, k]).all()}
    return [k for k in range(numbers.shape[1]) if k not in empty] or [0]


def _roles(table: Sheet, present: list[int], request: Reading) -> _Roles:
    """Give each column the role that was asked for, and guess only where that is safe."""

    def found(wanted: Any) -> list[int]:
        return [find_column(table, present, x) for x in wanted if x is not None]

    dropped, highs = set(found(request.drop)), found([request.high_column])
    notes = [f"{table.title(k)} was left out" for k in sorted(dropped)]
    doubts: list[Problem] = []
    label = next(iter(found([request.label_column])), None) if table.labels is None else None
    named = {role: x for role, x in (request.roles or {}).items() if np.ndim(x) == 0}
    others = dict(zip(named, found(named.values()), strict=True))
    dropped |= {*highs, *others.values()}
    columns, kept = [k for k in present if k not in dropped and k != label], None
    if request.like is not None:
        label, columns = _like_training(table, columns, request.like, request.width)
        return _Roles(columns, [] if label is None else [label], others, dropped, notes, doubts)
    if request.keep is not None:
        kept = set(found(request.keep))
    for k in [k for k in columns if kept is None and request.row_names and names_rows(table, k)]:
        notes.append(f"{table.title(k)} names the rows, and was left out (--no-row-names)")
        dropped.add(columns.pop(columns.index(k)))
    candidates = [k for k in columns if k not in (kept or ())]
    if label is None and request.labeled and table.labels is None and candidates:
        label, doubts = guess_answers(table, candidates, request)
    if clashes := {*(kept or ()), *others.values()} & {label, *highs}:
        raise ValueError(
            f"{table.title(clashes.pop())} is the outcome, and can have no other role."
        )
    features = [k for k in columns if k != label] if kept is None else sorted(kept)
    dropped = (dropped | set(columns)) - {*features, label}
    answers = [] if label is None else [label, *highs]
    return _Roles(features, answers, others, dropped, notes, doubts)


def _layout(table: Sheet, roles: _Roles, notes: list[str]) -> Layout:
    """Return what has to be known of the columns to read new data alike."""
    names = table.names

    def called(column: int) -> str | int:
        return (names[column] if names else "") or column

    own: dict[str, Any] = {f"{role}_column": called(k) for role, k in roles.others.items()}
    own |= zip(("label_column", "high_column"), map(called, roles.answers), strict=False)
    if roles.answers:
        own["label_position"] = sum(k < roles.answers[0] for k in roles.features)
    return dataclasses.replace(
        table.layout,
        columns=tuple(names[k] for k in roles.features) if names else None,
        notes=(*table.layout.notes, *notes),
        dropped=tuple(sorted(roles.dropped)),
        **own,
    )


def _of_rows(values: Any, rows: np.ndarray, name: str) -> Any:
    """Return those of the rows that are kept, from values that were given apart from the table."""
    if len(values) != len(rows):
        raise ValueError(f"it has {len(rows)} rows, but there are {len(values)} {name}.")
    return values if rows.all() else values[rows]


def split_columns(table: Sheet, request: Reading, given: Any = None) -> Contents:
    """Return a table's contents, with any labels as they were written.

    `given` are labels from elsewhere. In new data, a row may lack its label or its target.
    """
    problems, like = [], request.like
    if request.footer is None and like is None and ends_in_totals(table):
        why = "its last row holds the totals of its columns. If it is a pattern, give --footer 0."
        problems.append(Problem(why, "footer", "1"))
    table = table.without_last(request.footer or len(problems))
    roles = _roles(table, present := _present(table), request)
    for_a_fit = request.roles is not None and (roles.answers or request.keep is not None)
    if not (roles.features or like or for_a_fit):
        raise ValueError("it has no columns of features. Is its separator unusual (--separator)?")
    notes = [f"rows at its end were left out: {request.footer}"] if request.footer else []
    layout = _layout(table, roles, [*notes, *roles.notes])
    problems += roles.doubts

    answers = table.labels if request.labeled and np.size(table.labels) else None
    lacking, absences = np.zeros(len(table.numbers), bool), []
    if roles.answers and not (like and like.high_column is not None):
        answers, gaps, order, own = read_answers(table, roles.answers, request)
        layout = dataclasses.replace(layout, order=order, notes=(*layout.notes, *own))
        is_label = not (request.targets or roles.answers[1:])
        if request.labeled == "required" and request.targets is None and is_label and not order:
            problems += classes_or_amounts(table, roles.answers[0])
        if like is None and gaps.any():
            lacking |= gaps
            row = int(gaps.argmax())
            absences.append(unanswered(table, roles.answers[0], row, is_label, "target"))
    else:
        if given is not None and (apart := ordered_apart(given, request)):
            given, layout = apart.values, dataclasses.replace(layout, order=apart.order)
        answers = answers if given is None else np.asarray(given)
        if request.missing and like is None and getattr(answers, "shape", ()) == lacking.shape:
            lacking = missing_labels(np.asarray(answers))
    others = {role: np.asarray(x, float) for role, x in (request.roles or {}).items() if np.ndim(x)}
    for role, k in roles.others.items():
        others[role] = amounts_in(table, k, request, role)
        if (gaps := np.isnan(others[role])).any():
            lacking |= gaps
            absences.append(unanswered(table, k, gaps.argmax(), False, role))

    forced = {find_column(table, present, wanted) for wanted in request.categories}
    found, faults = read_features(table, roles.features, forced, request)
    holes = [] if request.missing else missing_cells(table, found, lacking)
    if not request.missing or like:  # every new row gets a prediction, or none does
        holes += [x._replace(value=holes[0].value) if holes else x for x in absences]
    refuse([*problems, *faults, *holes], with_flags=like is None)
    patterns, rows, layout = encode(table, roles.features, found, lacking, request, layout)
    if answers is not None and not rows.all():
        answers = _of_rows(answers, rows, "labels")
    others = {role: _of_rows(x, rows, f"values of the {role}") for role, x in others.items()}
    return Contents(patterns, answers, layout, others)
