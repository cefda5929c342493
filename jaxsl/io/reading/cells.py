"""What one column holds: amounts, or the levels of a category."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

from jaxsl.io.reading.labels import VAGUE, class_key, folded
from jaxsl.io.reading.problems import Problem
from jaxsl.io.reading.table import MISSING, NUMBER, Sheet

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}([-/.])\d\d?\2\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d+|{_MONTH} \d\d?,? \d{{4}})"
    r"([t ].*)?"
)
# Words among numbers are strays unless fewer than this share of the cells are numbers.
_FEW_NUMBERS = 0.1
# A column is free text if its values, beyond the first two, are over this share of its cells.
_MOST_DISTINCT = 0.5


class Column(NamedTuple):
    """Amounts, or each row's index among the `levels`. A missing cell is NaN."""

    values: np.ndarray
    levels: tuple[str, ...] | None = None


def _spellings(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each row's index among the distinct cells, and those as they were written."""
    import pandas as pd

    codes, found = pd.factorize(cells, use_na_sentinel=False)
    plain = cells.dtype.kind == "f"
    return codes, [str(cell).removesuffix(".0" * plain) for cell in found.tolist()]


def _grouped(words: list[str], decimal: str) -> list[float] | None:
    """Their values, if all are numbers with this decimal mark, and perhaps thousands separators."""
    marks, point = "[,' ’]" if decimal == "." else "[.' ’]", re.escape(decimal)
    form = re.compile(rf"[+-]?([1-9]\d?\d?({marks})\d{{3}}(\2\d{{3}})*|\d+)({point}\d+)?", re.A)
    if not all(map(form.fullmatch, words)):
        return None
    return [float(re.sub(marks, "", word).replace(decimal, ".")) for word in words]


def _with_thousands(words: list[str], decimal: str | None) -> list[float] | None:
    """None unless there is just one way to read them."""
    readings = [found for mark in decimal or ".," if (found := _grouped(words, mark))]
    return readings[0] if readings and readings[0] == readings[-1] else None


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


def _is_absent(word: str, among_numbers: bool) -> bool:
    """Words such as "none" can be levels beside other words."""
    return among_numbers if folded(word) in VAGUE else folded(word) in MISSING


def as_category(table: Sheet, column: int, known: tuple[str, ...] | None) -> Column | Problem:
    """With the `known` levels; or with those that it has, in their declared or sorted order."""
    codes, words = _spellings(table.column(column))
    keys = [None if _is_absent(word, False) else class_key(word) for word in words]
    found = {key: word for key, word in reversed([*zip(keys, words, strict=True)]) if key}
    order: Any = [class_key(x) for x in table.categories.get(column, ())] or sorted(found)
    levels = known or tuple(found[key] for key in dict.fromkeys(order) if key in found)
    places = {class_key(level): k for k, level in enumerate(levels)}
    if unseen := [k for k, key in enumerate(keys) if key and key not in places]:
        place, cell = table.cell(int(np.argmax(codes == unseen[0])), column)
        shown = ", ".join(levels[:10]) + ", ..." * (len(levels) > 10)
        why = f"{place} holds {cell!r}, a level that the training data lack. They have {shown}."
        return Problem(why, "drop", table.selector(column))
    return Column(np.array([places[key] if key else np.nan for key in keys])[codes], levels)


def _no_category(words: list[str], cells: int) -> str | None:
    """Why these distinct words, of so many cells, are not levels."""
    if 2 * sum(bool(_DATE.fullmatch(folded(word))) for word in words) > len(words):
        return "the column has dates. To use them, make them numbers"
    if all(
        word.startswith(("[", "{", "array(")) and word.endswith(("]", "}", "])")) for word in words
    ):
        return "the column has lists or records"
    if len(words) == 1:
        return "the column has no other value"
    if len(words) - 2 > _MOST_DISTINCT * (cells - 2) or len(words) == cells > 1:
        return f"the column is free text, with {len(words)} values in {cells} cells"
    return None


def _checked_for_slips(table: Sheet, column: int, found: Column | Problem) -> Column | Problem:
    """A level of one row may be another one, with a stop after it or in full-width letters."""
    if isinstance(found, Problem) or not found.levels:
        return found
    names = {folded(level): level for level in found.levels}
    for k, level in enumerate(found.levels):
        meant = names.get(folded(unicodedata.normalize("NFKC", level)).rstrip(".,;"), level)
        if meant != level and len(rows := np.flatnonzero(found.values == k)) == 1:
            why = f"{table.cell(int(rows[0]), column)[0]} holds {level!r}, which may be {meant!r}."
            return Problem(
                f"{why} If they differ, give --category.", "drop", table.selector(column)
            )
    return found


def read_column(table: Sheet, column: int, decimal: str | None, amounts: bool) -> Column | Problem:
    """As a category if it is one of words, unless it has to hold `amounts`."""
    numbers = table.numbers[:, column]
    bad = np.isinf(numbers)
    if column in table.texts and np.isnan(numbers).any():
        codes, words = _spellings(table.texts[column])
        present = ~np.array([_is_absent(word, True) for word in words])
        kept, rows = (
            [word for word, there in zip(words, present, strict=True) if there],
            present[codes],
        )
        bad |= rows & np.isnan(numbers)
        if bad.any() and (values := _with_thousands(kept, decimal)):
            by_code = np.full(len(words), np.nan)
            by_code[present] = values
            return Column(by_code[codes])
        numeric = np.array([bool(NUMBER.fullmatch(word)) for word in words]) & present
        if bad.any() and not amounts and numeric[codes].sum() < _FEW_NUMBERS * rows.sum():
            if why := _no_category(kept, int(rows.sum())):
                place, cell = table.cell(int(bad.argmax()), column)
                return Problem(f"{place} holds {cell!r}: {why}.", "drop", table.selector(column))
            return _checked_for_slips(table, column, as_category(table, column, None))
    return (
        _bad_cell(table, int(bad.argmax()), column, int(bad.sum()))
        if bad.any()
        else Column(numbers)
    )
