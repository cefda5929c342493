"""Delimited text as people save it: the separator, the header and the numbers."""

import csv
import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

_SEPARATORS = ("\t", ";", "|", ",", None)  # None is any run of white space
_SAMPLE_ROWS = 30
_FILLER = " \t,;|\"'"
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?|inf(inity)?|nan)", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# A spreadsheet's errors, such as #DIV/0! and #N/A, are bad cells and not comments.
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A|#+[,;\t|])")
_MISSING = ("", "na", "n/a", "null", "none", "?", "#n/a")


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    """Whether a cell is one of the usual ways to write no value."""
    return cell.lower() in _MISSING


def _cells(line: str, separator: str | None) -> list[str]:
    if '"' in line:
        line, delimiter = (line, separator) if separator else (" ".join(line.split()), " ")
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"))
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


@dataclasses.dataclass(frozen=True)
class Table:
    """The data rows of a file, still as text, with their row numbers from 1."""

    lines: list[str]
    rows: list[int]
    separator: str | None
    width: int
    names: list[str] | None

    def sample(self) -> list[list[str]]:
        """The cells of a few rows, spread over the file."""
        lines = self.lines[:: max(1, len(self.lines) // _SAMPLE_ROWS)]
        rows = (_cells(line, self.separator) for line in lines)
        return [cells for cells in rows if len(cells) == self.width]

    def name(self, column: int) -> str:
        """A column as a message names it."""
        title = f" ({self.names[column]!r})" if self.names and self.names[column] else ""
        return f"column {column + 1}{title}"

    def text(self, column: int) -> list[str]:
        """One column, as written."""
        cells = []
        for row, line in zip(self.rows, self.lines, strict=True):
            if '"' in line or self.separator is None:
                parts = _cells(line, self.separator)
                found, cell = len(parts), parts[min(column, len(parts) - 1)]
            else:  # split off no more than is needed, from the nearer end
                found, after = line.count(self.separator) + 1, self.width - 1 - column
                if found == self.width and after < column:
                    cell = line.rsplit(self.separator, after + 1)[1]
                else:
                    cell = line.split(self.separator, column + 1)[min(column, found - 1)]
            self._check_width(row, found)
            cells.append(cell.strip())
        return cells

    def _check_width(self, row: int, found: int) -> None:
        if found != self.width:
            raise ValueError(f"row {row} has {found} cells, but the other rows have {self.width}.")

    def numbers(self, columns: Sequence[int], decimal: str | None) -> np.ndarray:
        """These columns in float64. A cell that is no finite number is reported by its place."""
        decimal = decimal or self.decimal_mark(columns)
        skipped: Any = dict.fromkeys(set(range(self.width)) - set(columns), lambda _: 0.0)
        lines = self.lines
        if decimal == "," and self.separator != ",":
            lines = [line.replace(".", "\0").replace(",", ".") for line in lines]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                values = np.loadtxt(
                    lines, delimiter=self.separator, quotechar='"', comments=None, ndmin=2,
                    converters=skipped,
                )  # fmt: skip
            if values.shape == (len(lines), self.width) and np.isfinite(values).all():
                return np.delete(values, list(skipped), axis=1) if skipped else values
        except ValueError:
            pass
        return np.array([self.row(k, columns, decimal) for k in range(len(self.lines))])

    def row(self, index: int, columns: Sequence[int], decimal: str) -> list[float]:
        """One row, cell by cell: slow, but it can say what is wrong."""
        cells = _cells(self.lines[index], self.separator)
        self._check_width(self.rows[index], len(cells))
        other = "," if decimal == "." else "."
        for column in columns:
            cell, problem = cells[column], ""
            if not is_number(cell):
                problem = f"holds {cell!r}, which is not a number" if cell else "is empty"
            elif other in cell:
                problem = f"holds {cell!r}, but the file's decimal mark is {decimal!r}"
            elif not np.isfinite(float(cell.replace(",", "."))):
                problem = f"is {'NaN' if 'nan' in cell.lower() else cell}, not a finite number"
            if problem:
                raise ValueError(f"row {self.rows[index]}, {self.name(column)} {problem}.")
        return [float(cells[column].replace(",", ".")) for column in columns]

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """The point, unless some number in these columns has a decimal comma."""
        doubtful = None
        for row, line in zip(self.rows, self.lines, strict=True):
            if "," not in line or (self.separator == "," and '"' not in line):
                continue
            cells = _cells(line, self.separator)
            for column in columns if len(cells) == self.width else ():
                if "," in cells[column] and is_number(cells[column]):
                    if not _GROUPED.fullmatch(cells[column]):
                        return ","
                    doubtful = doubtful or f"row {row}, {self.name(column)} holds {cells[column]!r}"
        if doubtful:
            raise ValueError(
                f"{doubtful}, where the comma may be a decimal mark or a thousands separator. "
                "Give decimal=',' (--decimal ,) for the first, or remove it for the second."
            )
        return "."


def _separator(lines: list[str]) -> tuple[str | None, int]:
    """The separator that cuts the last rows into the largest share of numbers, and their width."""
    best: tuple[float, str | None, int] = (-1.0, None, 1)
    for separator in _SEPARATORS:
        rows = [_cells(line, separator) for line in lines[-_SAMPLE_ROWS:]]
        # On a tie the later rows win, because titles come first.
        width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
        cells = [cell for row in rows if len(row) == width for cell in row]
        score = sum(map(is_number, cells)) / len(cells)
        if width > 1 and score > best[0]:
            best = (score, separator, width)
    return best[1], best[2]


def _is_header(cells: list[str], worded: set[int], wanted: str | None) -> bool:
    """Whether a row names the columns. `worded` are the columns whose data is text."""
    if wanted is not None and not is_number(wanted) and wanted.lower() in map(str.lower, cells):
        return True
    numbers = [cell for cell in cells if is_number(cell)]
    words = [
        k for k, c in enumerate(cells) if k not in worded and not (is_number(c) or is_missing(c))
    ]
    # pandas and spreadsheets number the columns that have no name.
    counted = any(numbers == [str(k + first) for k in range(len(numbers))] for first in (0, 1))
    return (counted and (len(numbers) > 3 or len(words) > 0)) or len(words) > len(numbers)


def find_table(lines: list[str], label_name: str | None = None) -> Table:
    """Find the data among titles, comments, a header and blank rows."""
    kept = [(row, line) for row, line in enumerate(lines, 1) if line.strip(_FILLER)]
    data = [(row, line) for row, line in kept if not _COMMENT.match(line)]
    if not data:
        raise ValueError("the file is empty: it has no rows of data.")
    separator, width = _separator([line for _, line in data])
    last = _cells(data[-1][1], separator)
    worded = {k for k, cell in enumerate(last) if not is_number(cell)} if len(data) > 1 else set()
    if len(worded) == len(last):  # no data to compare with
        worded = set()

    names = None
    for first, (row, line) in enumerate(data):  # noqa: B007
        cells = _cells(line, separator)
        if len(cells) == width - 1 and _is_header(cells, set(), label_name) and len(cells) > 1:
            # R leaves out the name of the row labels; a trailing separator adds an empty column.
            cells = [*cells, ""] if last[-1] == "" else ["", *cells]
        filled = [cell for cell in cells if cell]
        if len(cells) == width and (len(filled) > 1 or width == 1):
            if not _is_header(cells, worded, label_name) or (names and is_number(cells[1 % width])):
                break
            names = cells
        elif 2 * sum(map(is_number, filled)) > len(filled):
            break  # a damaged row of data, not a title
        else:
            names = None if len(filled) > 1 else names
    else:
        raise ValueError("the file has no rows of numbers: it is empty below its header.")
    if names is None:  # numpy.savetxt writes its header as a comment
        above = [_cells(text.lstrip("# "), separator) for number, text in kept if number < row]
        if above and len(above[-1]) == width and all(above[-1]):
            names = above[-1]
    rows, texts = zip(*data[first:], strict=True)
    return Table(list(texts), list(rows), separator, width, names)
