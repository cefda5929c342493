"""Decide the role of each column: a feature, the outcome, a row's name, an offset or a weight."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from jaxsl.io.reading.cells import distinct, folded, missing_labels
from jaxsl.io.reading.table import LABEL_NAMES, NUMBER, TRUTHS, Objection, Reading, Sheet
from jaxsl.models.layout import Layout

# An outcome has at most this many ordered classes.
MOST_CLASSES = 1000

# These are the usual names of a column that identifies the rows, such as "patient_id".
_IDENTIFIER = re.compile(
    r".*[a-z]I[dD]|(?i:(.*[_ .-])?id|id[_ .-].*|#|index|row[_ .]?names?|unnamed: [\d.]+|level_\d)"
)


class Roles(NamedTuple):
    """The role of each column of a table. Columns are given by their indices.

    Attributes:
        features: the columns that become the patterns.
        answers: the column of the labels or targets, if there is one. A censored outcome has two
            columns, for its lows and its highs.
        others: the columns of the "offset", the "exposure" and the "weights".
        categories: the columns that the user declared to be categories.
        layout: the record of these roles, by which new data are read alike.
        doubt: the objection to the outcome's column, if that is only a guess.
    """

    features: list[int]
    answers: list[int]
    others: dict[str, int]
    categories: set[int]
    layout: Layout
    doubt: Objection | None


def assign_roles(table: Sheet, request: Reading) -> Roles:
    """Give each column the role that was asked for, and guess only where that is safe."""
    present = _nonblank_columns(table)

    def find(*wanted: object) -> list[int]:
        return [_find_column(table, present, x) for x in wanted if x is not None]

    dropped, highs = set(find(*request.drop)), find(request.high_column)
    notes = [f"rows at its end were left out: {request.footer}"] if request.footer else []
    notes += [f"{table.title(k)} was left out" for k in sorted(dropped)]
    label = find(request.label_column) if table.labels is None else []
    named = {role: x for role, x in (request.roles or {}).items() if np.ndim(x) == 0}
    others = dict(zip(named, find(*named.values()), strict=True))
    dropped |= {*highs, *others.values()}
    columns, doubt = [k for k in present if k not in dropped and k not in label], None
    if request.like is not None:
        answers, features = _match_training(table, columns, request.like, request.width)
    else:
        kept = set() if request.keep is None else set(find(*request.keep))
        may_name_rows = request.keep is None and request.row_names
        row_names = [k for k in columns if may_name_rows and _names_rows(table, k)]
        for k in row_names:
            notes.append(f"{table.title(k)} names the rows, and was left out (--no-row-names)")
        free = [k for k in columns if k not in kept and k not in row_names]
        if not label and request.labeled and table.labels is None and free:
            guess, doubt = _guess_outcome(table, free, request)
            label = [] if guess is None else [guess]
        for k in {*kept, *others.values()} & {*label, *highs}:
            raise ValueError(f"{table.title(k)} is the outcome, and can have no other role.")
        features = [k for k in free if k not in label] if request.keep is None else sorted(kept)
        answers = [*label, *highs] if label else []
        dropped = (dropped | set(columns)) - {*features, *label}
    # A fit can do without features, since it has an intercept.
    for_a_fit = request.roles is not None and (answers or request.keep is not None)
    if not (features or request.like or for_a_fit):
        raise ValueError("it has no columns of features. Is its separator unusual (--separator)?")

    names = table.names
    recorded = others | dict(zip(("label", "high"), answers, strict=False))
    fields: dict[str, Any] = {f"{x}_column": (names and names[k]) or k for x, k in recorded.items()}
    layout = dataclasses.replace(
        table.layout,
        columns=tuple(names[k] for k in features) if names else None,
        label_position=sum(k < answers[0] for k in features) if answers else None,
        notes=(*table.layout.notes, *notes),
        dropped=tuple(sorted(dropped)),
        **fields,
    )
    return Roles(features, answers, others, set(find(*request.categories)), layout, doubt)


def _nonblank_columns(table: Sheet) -> list[int]:
    """Return all columns but those with no name and no cells, as a trailing separator makes."""
    numbers, names = table.numbers, table.names
    blank = np.flatnonzero(np.isnan(numbers[0])).tolist() if table.locate else []
    blank = [k for k in blank if k not in table.texts and not (names and names[k])]
    empty = {k for k in blank if np.isnan(numbers[:, k]).all()}
    return [k for k in range(numbers.shape[1]) if k not in empty] or [0]


def _columns_named(table: Sheet, columns: list[int], *wanted: object) -> list[int]:
    """Return the columns with these names. Case counts only if a name has an exact match."""
    if not (names := table.names):
        return []
    found = []
    for name in wanted:
        exact = [k for k in columns if names[k] == str(name).strip()]
        found += exact or [k for k in columns if folded(names[k]) == folded(name)]
    return found


def _find_column(table: Sheet, columns: list[int], wanted: object) -> int:
    """Return the column that a user means by a name or an index. A name takes precedence.

    In a frame even an integer may be a name, but in delimited text it is always an index.
    """
    may_be_name = isinstance(wanted, str) or not table.locate
    if found := _columns_named(table, columns, wanted) if may_be_name else []:
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are named {wanted!r}. Give an index.")
        return found[0]
    width, text = columns[-1] + 1, str(wanted)
    if re.fullmatch(r"-?\d+", text) and -width <= int(text) < width:
        return int(text) % width
    known = ", ".join(table.names[:30]) if table.names else f"0 to {columns[-1]}, with no header"
    raise ValueError(f"there is no column {wanted!r}. Its columns are {known}.")


def _match_training(
    table: Sheet, columns: list[int], like: Layout, width: int
) -> tuple[list[int], list[int]]:
    """Return new data's column of labels, if any, and its features in the training data's order.

    Columns are matched by name if both tables have names, and otherwise by position.
    """
    names, trained = table.names or (), like.columns or ()
    wanted = [like.label_column] if isinstance(like.label_column, str) else []
    label = [k for k in _columns_named(table, columns, *wanted) if names[k] not in trained]
    if not width:
        return label[:1], []
    rest = [k for k in columns if k not in label]
    # The names 0, 1, … are those that pandas gives to columns that have none.
    numbered = [names[k] for k in rest if names] == [str(k) for k in range(len(rest))]
    exact = set(trained) <= set(names)
    if trained and names and (exact or not numbered):
        places: dict[str, list[int]] = {}
        for k in rest:
            places.setdefault(names[k] if exact else folded(names[k]), []).append(k)
        found = [(places.get(x if exact else folded(x)) or [-1]).pop(0) for x in trained]
        if missing := [name for name, k in zip(trained, found, strict=True) if k < 0]:
            raise ValueError(f"it lacks the training data's columns {', '.join(missing[:10])}.")
        return label[:1], found
    if len(columns) == width + len(like.dropped) + (like.label_position is not None):
        rest = [k for k in rest if k not in like.dropped]
    elif len(rest) > width and like.dropped and _names_rows(table, rest[0]):
        rest = rest[1:]
    if len(rest) == width + 1 and like.label_position is not None and table.labels is None:
        label = [rest.pop(like.label_position)]
    if len(rest) != width:
        raise ValueError(f"it has {len(rest)} features, and the training data had {width}.")
    return label[:1], rest


def _names_rows(table: Sheet, column: int) -> bool:
    """Return whether a column only identifies the rows. Raise ValueError if that is in doubt.

    The candidates are a column that is named like an identifier, and a text file's first column.
    """
    name, values = table.names[column] if table.names else None, table.numbers[:, column]
    named = name is not None and (_IDENTIFIER.fullmatch(name) or (not name and column < 2))
    first = column == 0 and table.locate is not None and len(values) > 9
    if not (named or first) or (np.nan_to_num(values, posinf=0, neginf=0) % 1).any():
        return False
    different = len(set(table.column(column).tolist()))
    nearly_unique = different / len(values) > 0.9
    counts = values[0] in (0, 1) and (np.diff(values) == 1).all()
    if (named and nearly_unique) or (counts and not name):
        return True
    # A column that counts and has a name of its own may be a trend, such as the week.
    large = name is None and nearly_unique and min(values) > 5e3
    if counts or (named and different > 2) or large:
        raise ValueError(
            f"{table.title(column)} may name the rows. To leave the column out, give drop (--drop)."
            " To keep it in the analysis, as for a trend, give row_names=False (--no-row-names)."
        )
    return False


def _guess_outcome(
    table: Sheet, columns: list[int], request: Reading
) -> tuple[int | None, Objection | None]:
    """Return the likeliest column of the labels or targets, and an objection if it is in doubt."""
    if not (request.targets or request.labeled == "required"):
        return _guess_label(table, columns)
    # Beside a column named z, one named y is probably a coordinate.
    is_coordinate = not request.targets and _columns_named(table, columns, "z")
    names = [*LABEL_NAMES, "targets"] if is_coordinate else [*LABEL_NAMES, "targets", "y"]
    found, last = _columns_named(table, columns, *names), columns[-1]
    if len(found) == 1:
        return found[0], None
    if request.targets:
        why = f"which column holds the targets? It may be the last, {table.title(last)}."
        return last, Objection(why, "label-column", table.selector(last))
    # Either labels or targets will do. Without a name, only two classes at the end are sure.
    label, doubt = _guess_label(table, columns)
    if label == last and not doubt and _has_two_classes(table.column(last)):
        return last, None
    found += [k for k in (last, columns[0]) if _has_two_classes(table.column(k))]
    found += [last] if np.isfinite(table.numbers[:, last]).any() else []
    found += [] if label is None else [label]
    candidates = [*dict.fromkeys(found)] or [last]
    listed = ", or ".join(map(table.title, candidates[:4]))
    why = f"which column is to be predicted? It may be {listed}."
    return candidates[0], Objection(why, "label-column", table.selector(candidates[0]))


def _has_two_classes(cells: np.ndarray) -> bool:
    return len(distinct(cells[~missing_labels(cells)])) == 2


def _guess_label(table: Sheet, columns: list[int]) -> tuple[int | None, Objection | None]:
    """Return the likeliest column of labels, if any, and an objection if it is in doubt.

    A column is sure if it alone has a label's name, or if it alone holds words and no column of
    two numbers competes with it. Two numbers alone are never sure, since they may be a feature.
    """
    named = _columns_named(table, columns, *LABEL_NAMES) or [
        k for k in _columns_named(table, columns, "y") if len(distinct(table.column(k))) == 2
    ]
    if len(named) == 1:
        return named[0], None
    # Find the columns of exactly two numbers. In a table of a few rows, that is often by chance.
    numbers, first, last = table.numbers, columns[0], columns[-1]
    low, high, ends = numbers.min(0), numbers.max(0), (first, last)
    two = ((numbers == low) | (numbers == high)).all(0) & (low != high) & (len(numbers) > 1)
    whole = (np.floor(low) == low) & (np.floor(high) == high)
    binary = [k for k in columns if two[k] and (len(numbers) > 3 or whole[k])]
    # Find the columns of two words, or else the last one of words, or else one of True and False.
    texts = [k for k in columns if k in table.texts and np.isnan(numbers[:, k]).all()]
    texts = [k for k in texts if not NUMBER.fullmatch(table.texts[k][0] or "0")]
    words = [k for k in texts if len(distinct(table.texts[k])) == 2] or texts[-1:]
    truths = [k for k in binary if k in table.texts and table.texts[k][0].lower() in TRUTHS]
    words = words or [k for k in truths if len(truths) == 1 and (k in ends or not table.names)]
    binary = [k for k in binary if k not in words and (len(numbers) > 2 or not words)]
    after_binary_features = words == [last] and len(binary) > 2
    if not named and len(words) == 1 and (not binary or after_binary_features or not table.names):
        return words[0], None
    if not (named or words or table.names):
        # Patterns of ±1 have two values in every column, so only an end that differs is suspect.
        inner = np.unique(numbers[:100, 1:-1]).tolist()
        alike = [k for k in ends if [low[k], high[k]] == inner and (low[k] or not table.locate)]
        binary = [k for k in binary if k in ends and k not in alike and len(numbers) > 3]
    if not (candidates := named or [*words, *binary[::-1]]):
        return None, None
    likeliest = last if last in candidates else candidates[0]
    end = "" if table.names else f"the {'last' if candidates[0] else 'first'} column or another: "
    why = (
        f"{end}{' or '.join(map(table.title, candidates[:4]))} may be the labels. Give "
        "label_column (--label-column), or labeled=False (--no-labels) if there is none."
    )
    return likeliest, Objection(why, "label-column", table.selector(likeliest))


def added_to_the_field(roles: dict[str, np.ndarray]) -> np.ndarray:
    """Return each row's offset plus the log of its exposure, or 0 if there is neither.

    Raise ValueError if an offset, an exposure or a weight is outside its range.
    """
    for role, values in roles.items():
        ranges = {"offset": (True, "finite"), "exposure": (values > 0, "positive")}
        allowed, kind = ranges.get(role, (values >= 0, "0 or more"))
        for row in np.flatnonzero(~(np.isfinite(values) & allowed)):
            raise ValueError(f"The {role} must be {kind}, but row {row + 1} has {values[row]:g}.")
    return roles.get("offset", 0.0) + np.log(roles.get("exposure", 1.0))
