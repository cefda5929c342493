"""Read the cells of one column: as labels of two classes, as amounts, or as a category's levels."""

import collections
import re
import unicodedata
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jaxsl.io.reading.table import MISSING, NUMBER, Objection, Reading, Sheet, as_number

# Beside numbers, these words mark a missing cell. Beside other words they can be classes or
# levels, as "none" is beside "some".
_VAGUE = {"none", "-", "--", ".", "missing", "unknown"}
_SURELY_MISSING = set(MISSING) - _VAGUE
_MAYBE_MISSING = set(MISSING) | _VAGUE
# Whole numbers with at most this many values may be classes, so they are targets only on request.
_MOST_CLASSES = 10
# A column of words and numbers is a category if less than this fraction of it is numbers.
# Otherwise its words are bad cells.
_FEW_NUMBERS = 0.1
# A column is free text if its distinct values, beyond the first two, exceed this fraction of its
# cells.
_MOST_DISTINCT = 0.5
# Among spellings that differ only in case, those with under this fraction of the rows look like
# typing errors.
_RARE_SPELLING = 0.1

_TIME_UNIT = r"(days?|hours?|hrs?|min(ute)?s?|sec(ond)?s?)"
_DURATION = re.compile(
    rf"(-?\d+ days?,? )?[+-]?\d+:\d\d:\d\d(\.\d+)?|(-?\d+(\.\d+)? ?{_TIME_UNIT} ?)+", re.A
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d+|{_MONTH} \d\d?,? \d{{4}})"
    r"([t ].*)?"
)


class Column(NamedTuple):
    """One column that has been read, as amounts or as a category.

    Attributes:
        values: each row's amount, or its index among the levels. A missing cell is NaN.
        levels: the levels of a category, and None for amounts.
        unit: the unit that the amounts were converted to, if they were written with one.
    """

    values: np.ndarray
    levels: tuple[str, ...] | None = None
    unit: str | None = None


def _composed(word: str) -> str:
    """Return a word in Unicode's composed form, which has one spelling for each accent."""
    return unicodedata.normalize("NFC", word)


def folded(text: object) -> str:
    """Return a text in the form in which names are compared: stripped, composed and caseless."""
    return _composed(str(text).strip()).casefold()


def _class_key(label: object) -> tuple[bool, float | str]:
    """Return a key that identifies and orders classes: whether a label is a word, and its value.

    The labels 1 and 1.0 have the same key, and so have Yes and yes. Numbers sort before words.
    """
    text = folded(label)
    if NUMBER.fullmatch(text) and "nan" not in text:
        return False, float(f"{float(text.replace(',', '.')):.15g}")
    return True, text


def distinct(labels: np.ndarray) -> dict[tuple[bool, float | str], str]:
    """Return the first spelling of each class among these labels, under the class's key."""
    cells = np.unique(labels) if labels.dtype.kind == "f" else dict.fromkeys(labels.tolist())
    spelled = [str(x).removesuffix("" if isinstance(x, str) else ".0") for x in cells]
    return {_class_key(label): label for label in reversed(spelled)}


def missing_labels(labels: np.ndarray, known: Sequence[str] | None = None) -> np.ndarray:
    """Return a mask of the rows that have no label. A `known` class never counts as missing."""
    if labels.dtype.kind == "f":
        return np.isnan(labels)
    are_words = [is_word for is_word, value in distinct(labels) if value not in _SURELY_MISSING]
    words = _SURELY_MISSING if are_words == [True, True] else _MAYBE_MISSING
    words = words - set(map(folded, known or ()))
    if absent := {x for x in set(labels.tolist()) if x is None or folded(x) in words}:
        return np.array([x in absent for x in labels.tolist()])
    return np.zeros(len(labels), bool)


def are_amounts(values: np.ndarray) -> bool:
    """Return whether these numbers are surely targets, and not the names of classes."""
    found = np.unique(values)
    many = len(found) > (_MOST_CLASSES if (found == np.round(found)).all() else 2)
    return many and bool(np.isfinite(found).all())


def to_numbers(cells: np.ndarray, decimal: str) -> np.ndarray:
    """Return the cells as floats, with NaN for any that is not a number."""
    if cells.dtype.kind in "fiub":
        return cells.astype(float)
    written = cells.ravel().tolist()
    values = {cell: as_number(cell, decimal) for cell in set(written)}
    return np.reshape([values[cell] for cell in written], cells.shape)


def to_signs(
    labels: np.ndarray, where: str, known: tuple[str, str] | None = None
) -> tuple[np.ndarray, tuple[str, str]]:
    """Return labels of two classes as ±1, and the names of the classes −1 and +1.

    The classes are the `known` ones if those are given. Otherwise the lesser label becomes −1.
    `where` names the labels in a message.
    """
    if labels.ndim != 1 and not (labels.ndim == 2 and 1 in labels.shape):
        raise ValueError(f"{where} have shape {labels.shape}, not (M,).")
    labels = labels.ravel().astype(str) if labels.dtype.kind == "S" else labels.ravel()
    for row in np.flatnonzero(missing_labels(labels, known)):
        raise ValueError(f"row {row + 1} has no label: {where} holds {str(labels[row])!r} there.")
    numeric = labels.dtype.kind == "f"
    cells = np.unique(labels) if numeric else np.array([*dict.fromkeys(labels.tolist())], object)
    found = distinct(cells.astype(str) if numeric else cells)
    names = [found[key] for key in sorted(found)]
    classes = known or names
    if len(classes) != 2 or found.keys() - set(map(_class_key, classes)):
        wanted = f"the training classes, {' and '.join(known)}" if known else "exactly two classes"
        raise ValueError(
            f"the labels must be {wanted}, but {where} holds {len(found)}: {_listed(names)}. For "
            "other labels give --label-column, and to leave a column out give --drop. To take "
            "numbers as targets, give targets=True (--channel)."
        )
    positive = cells[np.array([_class_key(x) == _class_key(classes[1]) for x in cells], bool)]
    return np.where(np.isin(labels, positive), 1.0, -1.0), (classes[0], classes[1])


def _listed(names: Sequence[str]) -> str:
    """Return the first ten names, for a message."""
    return ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")


def _spellings(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return each row's index among the distinct cells, and those cells as text."""
    import pandas as pd

    codes, found = pd.factorize(cells, use_na_sentinel=False)
    suffix = ".0" if cells.dtype.kind == "f" else ""
    return codes, [str(cell).removesuffix(suffix) for cell in found.tolist()]


def read_column(table: Sheet, column: int, request: Reading, amounts: bool) -> Column | Objection:
    """Read a column whose kind nobody has declared.

    Numbers are amounts, also if they have thousands separators or are percentages or durations.
    A column of words is a category, unless it has to hold `amounts`.
    """
    numbers = table.numbers[:, column]
    bad = np.isinf(numbers)
    if column in table.texts and np.isnan(numbers).any():
        codes, words = _spellings(table.texts[column])
        present = np.array([folded(word) not in _MAYBE_MISSING for word in words])
        bad |= present[codes] & np.isnan(numbers)
        if not bad.any():
            return Column(numbers)
        kept = [word for word, there in zip(words, present, strict=True) if there]
        readings = _with_thousands(kept, request.decimal)
        if len(readings) > 1:
            return _ask_for_decimal_mark(table, int(bad.argmax()), column)
        values, unit = (readings[0], None) if readings else _with_units(kept, request.decimal)
        if values:
            by_code = np.full(len(words), np.nan)
            by_code[present] = values
            return Column(by_code[codes], unit=unit)
        numeric = np.array([bool(NUMBER.fullmatch(word)) for word in words]) & present
        if not amounts and numeric[codes].sum() < _FEW_NUMBERS * present[codes].sum():
            return _inferred_category(table, column, codes, words, request)
    return _bad_cells(table, column, bad) if bad.any() else Column(numbers)


def _with_thousands(words: list[str], decimal: str | None) -> list[tuple[float, ...]]:
    """Return each way to read all these words as numbers that may have thousands separators.

    There are two ways if the decimal mark is not given and the words fit both, as 1,250 does.
    """
    readings = []
    for point in decimal or ".,":
        marks = "[,' ’]" if point == "." else "[.' ’]"
        form = re.compile(
            rf"[+-]?([1-9]\d?\d?({marks})\d{{3}}(\2\d{{3}})*|\d+)([{point}]\d+)?", re.A
        )
        if words and all(map(form.fullmatch, words)):
            readings.append(tuple(float(re.sub(marks, "", x).replace(point, ".")) for x in words))
    return [*dict.fromkeys(readings)]


def _with_units(words: list[str], decimal: str | None) -> tuple[tuple[float, ...], str | None]:
    """Return the values and the unit of percentages or durations. Other words have no values."""
    import pandas as pd

    if all(word.endswith("%") for word in words):
        readings = _with_thousands([word[:-1].strip() for word in words], decimal)
        if readings:  # 1.250% is far more likely to mean 1.25% than 1250%.
            return tuple(x / 100 for x in min(readings, key=max)), "fractions, so that 100% is 1"
    if all(map(_DURATION.fullmatch, words)):
        spans = pd.to_timedelta([word.replace("hrs", "hr") for word in words], errors="coerce")
        if not spans.hasnans:
            return tuple(spans.total_seconds()), "seconds"
    return (), None


def _bad_cells(table: Sheet, column: int, bad: np.ndarray) -> Objection:
    """Object to the first of a column's `bad` cells, which are not finite numbers."""
    (place, cell), advice = table.cell(int(bad.argmax()), column), ""
    others = f" So do {bad.sum() - 1} more of its cells." if bad.sum() > 1 else ""
    if not NUMBER.fullmatch(cell):
        why = f"{place} holds {cell!r}, which is not a number.{others}"
        if column == 0 and cell.startswith("#"):
            advice += " If the row is a comment, put a space after the #."
        advice += " If the column is a category, give --category."
    elif np.isinf(float(cell.replace(",", "."))):
        why = f"{place} is {cell}, not a finite number.{others}"
    else:
        why = f"{place} holds {cell!r}: a thousands separator, or another decimal mark (--decimal)."
    return Objection(why, "drop", table.selector(column), advice)


def _ask_for_decimal_mark(table: Sheet, row: int, column: int) -> Objection:
    """Ask whether the comma in a cell such as 1,250 is the decimal mark."""
    place, cell = table.cell(row, column)
    has_points = (np.nan_to_num(table.numbers, posinf=0, neginf=0) % 1).any()
    why = f"{place} holds {cell!r}. Its comma may be the decimal mark (--decimal ,) or a "
    why += "thousands separator (--decimal .)."
    return Objection(why, "decimal", "," if table.separator == ";" and not has_points else ".")


def _category(
    codes: np.ndarray, words: list[str], keys: Sequence[Hashable], order: Sequence[Hashable]
) -> Column:
    """Return the category in which words with the same key are one level.

    Row i holds `words[codes[i]]`, and a word whose key is None is missing. The levels are in the
    `order` of their keys, and each keeps its first spelling.
    """
    found = {key: word for key, word in reversed([*zip(keys, words, strict=True)]) if key}
    places = {key: k for k, key in enumerate(x for x in dict.fromkeys(order) if x in found)}
    values = np.array([places.get(key, np.nan) for key in keys])[codes]
    return Column(values, tuple(found[key] for key in places))


def declared_category(table: Sheet, column: int, ignore_case: bool) -> Column:
    """Read a column that the user or the frame calls a category. Each spelling is a level.

    Only an empty cell is missing, or a word such as NA among codes that are all numbers.
    """
    codes, words = _spellings(table.column(column))
    declared, key = table.categories.get(column), folded if ignore_case else _composed
    gaps = {word for word in words if folded(word) in _SURELY_MISSING}
    if declared or not all(NUMBER.fullmatch(word) for word in words if word not in gaps):
        gaps = {""}
    keys = [None if word in gaps else key(word) for word in words]
    order = declared or sorted(words, key=lambda word: (_class_key(word), word))
    return _category(codes, words, keys, [*map(key, order)])


def known_category(
    table: Sheet, column: int, levels: tuple[str, ...], unknown: str
) -> Column | Objection:
    """Read a column as a category with these levels, such as those of the training data.

    A cell may be spelled in another case, or as 1.0 for 1, if only one level is like it. In the
    objection to any other cell, the words `unknown` lead up to the list of the levels.
    """
    codes, words = _spellings(table.column(column))
    alike = collections.Counter(map(_class_key, levels))
    exact = {_composed(level): k for k, level in enumerate(levels)}
    loose = {_class_key(x): k for k, x in enumerate(levels) if alike[_class_key(x)] == 1}
    found = [exact.get(_composed(word), loose.get(_class_key(word), np.nan)) for word in words]
    for code, word in enumerate(words):
        if np.isnan(found[code]) and folded(word) not in _SURELY_MISSING:
            place, cell = table.cell(int(np.argmax(codes == code)), column)
            why = f"{place} holds {cell!r}, {unknown} {_listed(levels)}."
            return Objection(why, "drop", table.selector(column))
    return Column(np.array(found, float)[codes], levels)


def _inferred_category(
    table: Sheet, column: int, codes: np.ndarray, words: list[str], request: Reading
) -> Column | Objection:
    """Read a column of words as a category, unless its levels are in doubt.

    Row i holds `words[codes[i]]`.
    """
    present = np.array([folded(word) not in _SURELY_MISSING for word in words])
    counts = dict(zip(words, np.bincount(codes).tolist(), strict=True))
    if "NA" in counts and not request.missing:  # It may stand for North America.
        why = (
            f"{table.title(column)} holds 'NA' in {counts['NA']} rows. If that is a "
            "level, give --category. If those cells are missing, give --missing drop or mean."
        )
        return Objection(why, "category", table.selector(column))
    counts = {word: counts[word] for word, there in zip(words, present, strict=True) if there}
    if why_not := _why_not_levels([*counts], sum(counts.values())):
        place, cell = table.cell(int(present[codes].argmax()), column)
        return Objection(f"{place} holds {cell!r}: {why_not}.", "drop", table.selector(column))
    if not request.ignore_case and (question := _ask_about_case(table, column, counts)):
        return question
    keys = [_class_key(word) if word in counts else None for word in words]
    found = _category(codes, words, keys, sorted(filter(None, keys)))
    return _ask_about_typo(table, column, found) or found


def _why_not_levels(words: list[str], cells: int) -> str | None:
    """Return why these distinct words, which fill this many cells, are not levels, or None."""
    if 2 * sum(bool(_DATE.fullmatch(folded(word))) for word in words) > len(words):
        return "the column has dates. To use them, make them numbers"
    if all(re.fullmatch(r"\d+:\d\d", word) for word in words) and len(words) > 12:
        return "the column has hours and minutes, or minutes and seconds. Write them as h:mm:ss"
    if all(x.startswith(("[", "{", "array(")) and x.endswith(("]", "}", "])")) for x in words):
        return "the column has lists or records"
    if len(words) == 1:
        return "the column has no other value"
    if len(words) - 2 > _MOST_DISTINCT * (cells - 2) or len(words) == cells > 1:
        return f"the column is free text, with {len(words)} values in {cells} cells"
    return None


def _ask_about_case(table: Sheet, column: int, counts: dict[str, int]) -> Objection | None:
    """Ask whether spellings that differ only in case are different levels, if there are any."""
    spellings: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for word, count in counts.items():
        spellings[folded(word)][_composed(word)] += count
    if not (groups := [group for group in spellings.values() if len(group) > 1]):
        return None
    why = (
        f"{table.title(column)} holds {', '.join(map(repr, groups[0]))}, which differ only in "
        "case. If they are different levels, give --category, and if they are one, --ignore-case."
    )
    if all(max(group.values()) > (1 - _RARE_SPELLING) * group.total() for group in groups):
        return Objection(why, "ignore-case")
    return Objection(why, "category", table.selector(column))


def _ask_about_typo(table: Sheet, column: int, found: Column) -> Objection | None:
    """Ask about a level of a single row that looks like a mistyped form of another level.

    It does so if it differs only by punctuation at its end, or by full-width letters.
    """
    names = {folded(level): level for level in found.levels or ()}
    for k, level in enumerate(found.levels or ()):
        meant = names.get(folded(unicodedata.normalize("NFKC", level)).rstrip(".,;"), level)
        if meant != level and len(rows := np.flatnonzero(found.values == k)) == 1:
            why = f"{table.cell(int(rows[0]), column)[0]} holds {level!r}, which may be {meant!r}."
            why += " If so, correct the cell. If they differ, give --category."
            return Objection(why, "category", table.selector(column))
    return None
