"""Two classes, however they are written, as −1 and +1; or numbers, as targets.

Numbers that are written with thousands separators, as percentages, or as durations.

What one column holds: amounts, or the levels of a category.
"""

import collections
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

from jaxsl.io.reading.table import MISSING, NUMBER, Problem, Reading, Sheet, as_number

# These can be classes beside another word, as "none" is beside "some", but not beside a number.
VAGUE = ("none", "-", "--", ".", "missing", "unknown")
# Whole numbers with up to so many values may be classes, and are targets only if that is said.
_MOST_CLASSES = 10


def folded(text: Any) -> str:
    """Without its case, and with one spelling of each accent."""
    return unicodedata.normalize("NFC", str(text).strip()).casefold()


def class_key(label: Any) -> tuple[int, Any]:
    """What makes two labels one class, and orders the classes: 1 is 1.0, and Yes is yes."""
    text = folded(label)
    is_number = NUMBER.fullmatch(text) and "nan" not in text
    return (0, float(f"{float(text.replace(',', '.')):.15g}")) if is_number else (1, text)


def distinct(labels: np.ndarray) -> dict[tuple[int, Any], str]:
    """Each class, as it was first written."""
    cells = np.unique(labels) if labels.dtype.kind == "f" else dict.fromkeys(labels.tolist())
    spelled = [str(x).removesuffix("" if isinstance(x, str) else ".0") for x in cells]
    return {class_key(label): label for label in reversed(spelled)}


def missing_labels(labels: np.ndarray, known: Any = None) -> np.ndarray:
    """Which rows have no label. The `known` classes are all labels."""
    if labels.dtype.kind == "f":
        return np.isnan(labels)
    classes = {key for key in distinct(labels) if key[1] not in set(MISSING) - set(VAGUE)}
    beside_word = len(classes) == 2 and all(is_word for is_word, _ in classes)
    words = set(MISSING) - set(VAGUE) if beside_word else {*MISSING, *VAGUE}
    words -= set(map(folded, known or ()))
    absent = {x for x in set(labels.tolist()) if x is None or folded(x) in words}
    return (
        np.array([x in absent for x in labels.tolist()]) if absent else np.zeros(len(labels), bool)
    )


def are_amounts(values: np.ndarray) -> bool:
    """Whether numbers leave no doubt that they are targets, and not the names of classes."""
    found = np.unique(values)
    many = len(found) > (_MOST_CLASSES if (found == np.round(found)).all() else 2)
    return many and bool(np.isfinite(found).all())


def to_numbers(labels: Any, decimal: str) -> np.ndarray:
    """With NaN for what is none."""
    cells = np.asarray(labels)
    if cells.dtype.kind in "fiub":
        return cells.astype(float)
    written = cells.ravel().tolist()
    values = {cell: as_number(cell, decimal) for cell in set(written)}
    numbers = [values[cell] for cell in written]
    return np.reshape(numbers, cells.shape)


def to_signs(labels: Any, where: str, known: Any = None) -> tuple[np.ndarray, tuple[str, str]]:
    """The labels as ±1, and the classes: those `known`, or with the lesser as −1."""
    labels = np.asarray(labels)
    if labels.ndim != 1 and not (labels.ndim == 2 and 1 in labels.shape):
        raise ValueError(f"{where} have shape {labels.shape}, not (M,).")
    labels = labels.ravel().astype(str) if labels.dtype.kind == "S" else labels.ravel()
    for row in np.flatnonzero(missing_labels(labels, known)):
        raise ValueError(f"row {row + 1} has no label: {where} holds {str(labels[row])!r} there.")
    numeric = labels.dtype.kind == "f"
    cells = np.unique(labels) if numeric else np.array([*dict.fromkeys(labels.tolist())], object)
    found = distinct(cells.astype(str) if numeric else cells)
    classes = known or [found[key] for key in sorted(found)]
    if len(classes) != 2 or found.keys() - set(map(class_key, classes)):
        shown = ", ".join(found[key] for key in sorted(found)[:10]) + ", ..." * (len(found) > 10)
        wanted = f"the training classes, {' and '.join(known)}" if known else "exactly two classes"
        raise ValueError(
            f"the labels must be {wanted}, but {where} holds {len(found)}: {shown}. For other "
            "labels give --label-column, and to leave a column out give --drop. To take numbers as "
            "targets, give targets=True (--channel)."
        )
    positive = cells[np.array([class_key(cell) == class_key(classes[1]) for cell in cells], bool)]
    return np.where(np.isin(labels, positive), 1.0, -1.0), (classes[0], classes[1])


_TIME_UNIT = r"(days?|hours?|hrs?|min(ute)?s?|sec(ond)?s?)"
_DURATION = re.compile(
    rf"(-?\d+ days?,? )?[+-]?\d+:\d\d:\d\d(\.\d+)?|(-?\d+(\.\d+)? ?{_TIME_UNIT} ?)+", re.A
)


def _grouped(words: list[str], decimal: str) -> tuple[float, ...] | None:
    """Return their values, if all are numbers with this decimal mark."""
    marks, point = "[,' ’]" if decimal == "." else "[.' ’]", re.escape(decimal)
    form = re.compile(rf"[+-]?([1-9]\d?\d?({marks})\d{{3}}(\2\d{{3}})*|\d+)({point}\d+)?", re.A)
    if not all(map(form.fullmatch, words)):
        return None
    return tuple(float(re.sub(marks, "", word).replace(decimal, ".")) for word in words)


def with_thousands(words: list[str], decimal: str | None) -> list[tuple[float, ...]]:
    """Return each way to read these words as numbers that may have thousands separators."""
    return [*dict.fromkeys(filter(None, (_grouped(words, mark) for mark in decimal or ".,")))]


def with_units(words: list[str], decimal: str | None) -> tuple[tuple[float, ...], str | None]:
    """Return the values and the unit of percentages or durations, and else no values."""
    import pandas as pd

    if all(word.endswith("%") for word in words):
        readings = with_thousands([word[:-1].strip() for word in words], decimal)
        if readings:  # a percentage such as 1.250 is far likelier than one of thousands
            return tuple(x / 100 for x in min(readings, key=max)), "fractions, so that 100% is 1"
    if all(map(_DURATION.fullmatch, words)):
        spans = pd.to_timedelta([word.replace("hrs", "hr") for word in words], errors="coerce")
        if not spans.hasnans:
            return tuple(spans.total_seconds()), "seconds"
    return (), None


_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d+|{_MONTH} \d\d?,? \d{{4}})"
    r"([t ].*)?"
)
# Words among numbers are strays unless fewer than this share of the cells are numbers.
_FEW_NUMBERS = 0.1
# A column is free text if its values, beyond the first two, are over this share of its cells.
_MOST_DISTINCT = 0.5
# A spelling looks like a slip if it has under this share of the rows that differ only in case.
_RARE_SPELLING = 0.1


class Column(NamedTuple):
    """Amounts, or each row's index among the `levels`. A missing cell is NaN."""

    values: np.ndarray
    levels: tuple[str, ...] | None = None
    unit: str | None = None  # of amounts that were written with one


def _spellings(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each row's index among the distinct cells, and those as they were written."""
    import pandas as pd

    codes, found = pd.factorize(cells, use_na_sentinel=False)
    plain = cells.dtype.kind == "f"
    return codes, [str(cell).removesuffix(".0" * plain) for cell in found.tolist()]


def _bad_cell(table: Sheet, row: int, column: int, count: int) -> Problem:
    (place, cell), selector = table.cell(row, column), table.selector(column)
    others = f" So do {count - 1} more of its cells." * (count > 1)
    if not NUMBER.fullmatch(cell):
        words = f"{place} holds {cell!r}, which is not a number.{others}"
        if column == 0 and cell.startswith("#"):
            words += " If the row is a comment, put a space after the #."
        return Problem(f"{words} If the column is a category, give --category.", "drop", selector)
    if np.isinf(float(cell.replace(",", "."))):
        return Problem(f"{place} is {cell}, not a finite number.{others}", "drop", selector)
    words = f"{place} holds {cell!r}: a thousands separator, or another decimal mark (--decimal)."
    return Problem(words, "drop", selector)


def _which_mark(table: Sheet, row: int, column: int) -> Problem:
    """Ask whether the comma in a cell such as 1,250 is the decimal mark."""
    place, cell = table.cell(row, column)
    has_points = (np.nan_to_num(table.numbers, posinf=0, neginf=0) % 1).any()
    why = f"{place} holds {cell!r}. Its comma may be the decimal mark (--decimal ,) or a "
    why += "thousands separator (--decimal .)."
    return Problem(why, "decimal", "," if table.separator == ";" and not has_points else ".")


def _is_absent(word: str, among_numbers: bool) -> bool:
    """Words such as "none" can be levels beside other words."""
    return among_numbers if folded(word) in VAGUE else folded(word) in MISSING


def _composed(word: str) -> str:
    return unicodedata.normalize("NFC", word)


def _coded(codes: np.ndarray, keys: list[Any], words: list[str], order: list[Any]) -> Column:
    """Return a category with a level for each key in `order`, spelled as it first was."""
    found = {key: word for key, word in reversed([*zip(keys, words, strict=True)]) if key}
    places = {key: k for k, key in enumerate(x for x in dict.fromkeys(order) if x in found)}
    values = np.array([places.get(key, np.nan) for key in keys])[codes]
    return Column(values, tuple(found[key] for key in places))


def declared_category(table: Sheet, column: int, ignore_case: bool) -> Column:
    """Return a column that the user or the frame calls a category. Each spelling is a level.

    Only an empty cell is missing, or a word such as NA among codes that are all numbers.
    """
    codes, words = _spellings(table.column(column))
    declared, key = table.categories.get(column), folded if ignore_case else _composed
    gaps = {word for word in words if _is_absent(word, False)}
    if declared or not all(NUMBER.fullmatch(word) for word in words if word not in gaps):
        gaps = {""}
    keys = [None if word in gaps else key(word) for word in words]
    order = declared or sorted(words, key=lambda word: (class_key(word), word))
    return _coded(codes, keys, words, [*map(key, order)])


def known_category(table: Sheet, column: int, levels: tuple[str, ...]) -> Column | Problem:
    """Return a column of new data, coded by the levels of the training data.

    A cell may be spelled in another case, or 1.0 for 1, if only one level is like it.
    """
    codes, words = _spellings(table.column(column))
    alike = collections.Counter(map(class_key, levels))
    places: dict[Any, int] = {_composed(level): k for k, level in enumerate(levels)}
    places |= {class_key(x): k for k, x in enumerate(levels) if alike[class_key(x)] == 1}
    found = [places.get(_composed(word), places.get(class_key(word), np.nan)) for word in words]
    for code, word in enumerate(words):
        if np.isnan(found[code]) and not _is_absent(word, False):
            place, cell = table.cell(int(np.argmax(codes == code)), column)
            shown = ", ".join(levels[:10]) + (", ..." if len(levels) > 10 else "")
            why = f"{place} holds {cell!r}, a level that the training data lack. They have {shown}."
            return Problem(why, "drop", table.selector(column))
    return Column(np.array(found, float)[codes], levels)


def _question_of_case(table: Sheet, column: int, words: list[str], counts: Any) -> Problem | None:
    """Ask whether spellings that differ only in case are different levels, if there are any."""
    spellings: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for word, count in zip(words, counts, strict=True):
        if not _is_absent(word, False):
            spellings[folded(word)][_composed(word)] += count
    if not (groups := [group for group in spellings.values() if len(group) > 1]):
        return None
    why = (
        f"{table.title(column)} holds {', '.join(map(repr, groups[0]))}, which differ only in "
        "case. If they are different levels, give --category, and if they are one, --ignore-case."
    )
    if all(max(group.values()) > (1 - _RARE_SPELLING) * group.total() for group in groups):
        return Problem(why, "ignore-case")
    return Problem(why, "category", table.selector(column))


def _of_words(table: Sheet, column: int, request: Reading) -> Column | Problem:
    """Return a column of words as a category, unless it leaves doubt about its levels."""
    codes, words = _spellings(table.texts[column])
    counts, present = np.bincount(codes), np.array([not _is_absent(x, False) for x in words])
    if "NA" in words and not request.missing:  # as in North America
        why = (
            f"{table.title(column)} holds 'NA' in {counts[words.index('NA')]} rows. If that is a "
            "level, give --category. If those cells are missing, give --missing drop or mean."
        )
        return Problem(why, "category", table.selector(column))
    kept = [word for word, there in zip(words, present, strict=True) if there]
    if why_not := _no_category(kept, int(counts[present].sum())):
        place, cell = table.cell(int(present[codes].argmax()), column)
        return Problem(f"{place} holds {cell!r}: {why_not}.", "drop", table.selector(column))
    if not request.ignore_case and (question := _question_of_case(table, column, words, counts)):
        return question
    keys = [class_key(word) if there else None for word, there in zip(words, present, strict=True)]
    found = _coded(codes, keys, words, sorted(filter(None, keys)))
    return _checked_for_slips(table, column, found)


def _no_category(words: list[str], cells: int) -> str | None:
    """Why these distinct words, of so many cells, are not levels."""
    if 2 * sum(bool(_DATE.fullmatch(folded(word))) for word in words) > len(words):
        return "the column has dates. To use them, make them numbers"
    if all(re.fullmatch(r"\d+:\d\d", word) for word in words) and len(words) > 12:
        return "the column has hours and minutes, or minutes and seconds. Write them as h:mm:ss"
    if all(
        word.startswith(("[", "{", "array(")) and word.endswith(("]", "}", "])")) for word in words
    ):
        return "the column has lists or records"
    if len(words) == 1:
        return "the column has no other value"
    if len(words) - 2 > _MOST_DISTINCT * (cells - 2) or len(words) == cells > 1:
        return f"the column is free text, with {len(words)} values in {cells} cells"
    return None


def _checked_for_slips(table: Sheet, column: int, found: Column) -> Column | Problem:
    """A level of one row may be another one, with a stop after it or in full-width letters."""
    if not found.levels:
        return found
    names = {folded(level): level for level in found.levels}
    for k, level in enumerate(found.levels):
        meant = names.get(folded(unicodedata.normalize("NFKC", level)).rstrip(".,;"), level)
        if meant != level and len(rows := np.flatnonzero(found.values == k)) == 1:
            why = f"{table.cell(int(rows[0]), column)[0]} holds {level!r}, which may be {meant!r}."
            why += " If so, correct the cell. If they differ, give --category."
            return Problem(why, "category", table.selector(column))
    return found


def read_column(table: Sheet, column: int, request: Reading, amounts: bool) -> Column | Problem:
    """Return a column as a category if it is one of words, unless it has to hold `amounts`."""
    numbers = table.numbers[:, column]
    bad = np.isinf(numbers)
    if column in table.texts and np.isnan(numbers).any():
        codes, words = _spellings(table.texts[column])
        present = ~np.array([_is_absent(word, True) for word in words])
        kept = [word for word, there in zip(words, present, strict=True) if there]
        bad |= present[codes] & np.isnan(numbers)
        if bad.any():
            readings = with_thousands(kept, request.decimal)
            values, unit = (readings[0], None) if readings else with_units(kept, request.decimal)
            if readings[1:]:
                return _which_mark(table, int(bad.argmax()), column)
            if values:
                by_code = np.full(len(words), np.nan)
                by_code[present] = values
                return Column(by_code[codes], unit=unit)
        numeric = np.array([bool(NUMBER.fullmatch(word)) for word in words]) & present
        if bad.any() and not amounts and numeric[codes].sum() < _FEW_NUMBERS * present[codes].sum():
            return _of_words(table, column, request)
    if bad.any():
        return _bad_cell(table, int(bad.argmax()), column, int(bad.sum()))
    return Column(numbers)
