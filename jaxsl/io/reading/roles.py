"""Which column a name stands for, and which ones seem to be the row names or the answers.

The columns that are no features: the labels or targets, and an offset, exposure or weight.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxsl.io.reading.cells import (
    are_amounts,
    declared_category,
    distinct,
    folded,
    known_category,
    missing_labels,
    read_column,
)
from jaxsl.io.reading.table import LABEL_NAMES, NUMBER, TRUTHS, Problem, Reading, Sheet, from_frame

_IDENTIFIER = re.compile(
    r".*[a-z]I[dD]|(?i:(.*[_ .-])?id|id[_ .-].*|#|index|row[_ .]?names?|unnamed: [\d.]+|level_\d)"
)
_ASK = "Give label_column (--label-column), or labeled=False (--no-labels) if there is none."
_DROP = "To leave the column out, give drop (--drop)."


def columns_named(table: Sheet, columns: list[int], name: Any) -> list[int]:
    """The columns with this name, in its own spelling if there are any."""
    names = table.names or ()
    columns = columns if names else []
    found = [k for k in columns if names[k] == str(name).strip()]
    return found or [k for k in columns if folded(names[k]) == folded(name)]


def find_column(table: Sheet, columns: list[int], wanted: str | int) -> int:
    found = (
        columns_named(table, columns, wanted) if isinstance(wanted, str) or not table.locate else []
    )
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are named {wanted!r}. Give an index.")
    width = columns[-1] + 1
    if found or (re.fullmatch(r"-?\d+", str(wanted)) and -width <= int(wanted) < width):
        return found[0] if found else int(wanted) % width
    known = ", ".join(table.names[:30]) if table.names else f"0 to {columns[-1]}, with no header"
    raise ValueError(f"there is no column {wanted!r}. Its columns are {known}.")


def names_rows(table: Sheet, column: int) -> bool:
    name, values = table.names[column] if table.names else None, table.numbers[:, column]
    named = name is not None and (_IDENTIFIER.fullmatch(name) or (not name and column < 2))
    first = column == 0 and table.locate is not None and len(values) > 9
    if not (named or first) or (np.nan_to_num(values, posinf=0, neginf=0) % 1).any():
        return False
    share = len(set(table.column(column).tolist())) / len(values)
    counts = values[0] in (0, 1) and (np.diff(values) == 1).all()
    if (named and share > 0.9) or (counts and not name):
        return True
    # A column that counts and has a name of its own may be a trend, such as the week.
    large = name is None and share > 0.9 and min(values) > 5e3
    if counts or (named and share * len(values) > 2) or large:
        raise ValueError(
            f"{table.title(column)} may name the rows. {_DROP} To keep it in the analysis, as for "
            "a trend, give row_names=False (--no-row-names)."
        )
    return False


def _guess_label(table: Sheet, columns: list[int]) -> tuple[int | None, list[Problem]]:
    """The labels' column. Where the table leaves doubt about it, the likeliest, and that doubt."""
    found = [k for name in LABEL_NAMES for k in columns_named(table, columns, name)]
    found = found or [
        k for k in columns_named(table, columns, "y") if len(distinct(table.column(k))) == 2
    ]
    if len(found) == 1:
        return found[0], []
    numbers, ends = table.numbers, (columns[-1], columns[0])
    two = (numbers == (low := numbers.min(0))) | (numbers == (high := numbers.max(0)))
    two = two.all(0) & (low != high) & (len(numbers) > 1)
    whole = (np.floor(low) == low) & (np.floor(high) == high)
    rivals = [k for k in columns if two[k] and (len(numbers) > 3 or whole[k])]
    worded = [k for k in columns if k in table.texts and np.isnan(numbers[:, k]).all()]
    worded = [k for k in worded if not NUMBER.fullmatch(table.texts[k][0] or "0")]
    words = [k for k in worded if len(distinct(table.texts[k])) == 2] or worded[-1:]
    truths = [k for k in rivals if k in table.texts and table.texts[k][0].lower() in TRUTHS]
    words = words or [k for k in truths if len(truths) == 1 and (k in ends or not table.names)]
    rivals = [k for k in rivals if k not in words and (len(numbers) > 2 or not words)]
    last = words == [ends[0]] and len(rivals) > 2
    if not found and len(words) == 1 and (not rivals or last or not table.names):
        return words[0], []
    if not (found or words or table.names):  # patterns of ±1 have two values in every column
        inner = np.unique(numbers[:100, 1:-1]).tolist()
        alike = [k for k in ends if [low[k], high[k]] == inner and (low[k] or not table.locate)]
        rivals = [k for k in rivals if k in ends and k not in alike and len(numbers) > 3]
    if doubtful := found or [*words, *rivals[::-1]]:
        likeliest = ends[0] if ends[0] in doubtful else doubtful[0]
        end = "" if table.names else f"the {'last' if doubtful[0] else 'first'} column or another: "
        listed = " or ".join(map(table.title, doubtful[:4]))
        why = f"{end}{listed} may be the labels. {_ASK}"
        return likeliest, [Problem(why, "label-column", table.selector(likeliest))]
    return None, []


def _guess_target(table: Sheet, columns: list[int]) -> tuple[int | None, list[Problem]]:
    found = [
        k for name in (*LABEL_NAMES, "targets", "y") for k in columns_named(table, columns, name)
    ]
    if len(found) == 1:
        return found[0], []
    why = f"which column holds the targets? It may be the last, {table.title(columns[-1])}."
    return columns[-1], [Problem(why, "label-column", table.selector(columns[-1]))]


def _classes(table: Sheet, column: int) -> int:
    cells = table.column(column)
    return len(distinct(cells[~missing_labels(cells)]))


def _guess_either(table: Sheet, columns: list[int]) -> tuple[int | None, list[Problem]]:
    """Where there have to be labels or targets. Only a name, or two words at the end, is sure."""
    names = [*LABEL_NAMES, "targets", *([] if columns_named(table, columns, "z") else ["y"])]
    if len(found := [k for name in names for k in columns_named(table, columns, name)]) == 1:
        return found[0], []
    (label, doubts), last = _guess_label(table, columns), columns[-1]
    if label == last and not doubts and _classes(table, last) == 2:
        return last, []
    ends = [k for k in (last, columns[0]) if _classes(table, k) == 2]
    numeric = [last] if np.isfinite(table.numbers[:, last]).any() else []
    candidates = [*dict.fromkeys([*found, *ends, *numeric, *([] if label is None else [label])])]
    likeliest, *others = candidates or [last]
    why = f"which column is to be predicted? It may be {table.title(likeliest)}"
    why += "".join(f", or {table.title(k)}" for k in others[:3]) + "."
    return likeliest, [Problem(why, "label-column", table.selector(likeliest))]


def guess_answers(
    table: Sheet, columns: list[int], request: Reading
) -> tuple[int | None, list[Problem]]:
    """The column of the labels or the targets, and any doubt about it."""
    if request.targets:
        return _guess_target(table, columns)
    return (_guess_either if request.labeled == "required" else _guess_label)(table, columns)


def classes_or_amounts(table: Sheet, column: int) -> list[Problem]:
    """The doubt about answers that are a few whole numbers, but more than two."""
    values = table.numbers[~missing_labels(table.column(column)), column]
    if not np.isfinite(values).all() or len(np.unique(values)) < 3 or are_amounts(values):
        return []
    why = (
        f"{table.title(column)} holds {len(np.unique(values))} whole numbers. They may be amounts "
        "(--family linear), counts (--family poisson) or ordered classes (--family ordinal). "
        "Classes with no order need jaxsl.estimators.BayesClassifier."
    )
    return [Problem(why, "family", "linear")]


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
