"""Parse delimited text as people save it: with titles, comments, any separator and decimal mark.

The first rows give the separator, the header and the line where the data begin. pandas then parses
the data in one call.
"""

import contextlib
import csv
import dataclasses
import io
import re
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsl.io.files import check_shape
from jaxsl.io.reading.table import LABEL_NAMES, MISSING, NUMBER, TRUTHS, Reading, Sheet, from_frame
from jaxsl.models.layout import Layout

# A comment begins with #. A spreadsheet's errors, such as #DIV/0! and #N/A, are bad cells instead.
_COMMENT = re.compile(r'(?m)^[ \t]*#(?![A-Z/0]+[!?]|N/A|#*[,;\t|])[^"\n]*(?:"[^"\n]*"[^"\n]*)*$')
# This matches a number with a decimal comma between the edges {0} and {1} of a cell. It leaves out
# numbers such as 1,234, whose comma may separate thousands.
_DECIMAL_COMMA = r"{0}[+-]?(?![1-9]\d?\d?,\d\d\d{1})\d*,\d+([eE][+-]?\d+)?{1}"
# A row of the wrong width among this many first lines may be text above the table.
_MOST_TITLES = 100


class _Row(NamedTuple):
    """The cells of one row, and the number, from 1, of the line on which it begins."""

    line: int
    cells: list[str]


def read_delimited(written: str, request: Reading, file: Path | None = None) -> Sheet:
    """Return the table in a text whose lines all end in a line feed.

    If `file` is given, it holds exactly this text. pandas may then parse it on all cores.
    """
    import pandas as pd

    # Skipped lines and comments become blank lines, so that the other lines keep their numbers.
    if request.skip:
        rest = written.split("\n", request.skip)[request.skip :]
        written, file = "\n" * request.skip + "".join(rest), None
    end = written.find("\n", written.rfind("#")) + 1 if "#" in written else 0
    comments = sum(not _is_data(found[0]) for found in _COMMENT.finditer(written, 0, end))
    uncommented = _COMMENT.sub(lambda found: found[0] if _is_data(found[0]) else "", written[:end])
    text = uncommented + written[end:]

    # The head has the first 100 lines that are not blank, or as few as 6 if they are long.
    ends = [found.end() for found in islice(re.finditer(r"\S.*", text), 100)] or [0]
    head = text[: max([*ends[:6], *(end for end in ends if end < 30_000)])].split("\n")
    # Excel may name the separator on a first line such as "sep=;".
    marks = request.separator or "".join(re.findall(r'^"?sep=(.)', head[0])) or "\t;|, "
    _, width, separator, rows = max((_try_separator(head, x) for x in marks), key=lambda x: x[0])
    check_shape(text.count("\n"), width, copies=3)
    rows = rows[1:] if head[0].strip('"').startswith("sep=") else rows
    index, header = _find_start(rows, width, request)
    start, names = rows[index].line - 1, header.cells if header else None
    if comments and not names and request.header is not False:
        # numpy.savetxt writes the names in a comment above the data.
        above = _rows([x.lstrip("# ") for x in written.split("\n", start)[:start]], separator)
        names = next((c for _, c in list(above)[-1:] if len(c) == width and all(c)), None)
    begin = sum(map(len, head[:start])) + start
    # `skiprows` would count the lines of a quoted cell as one, and the file still has its comments.
    file = None if comments or '"' in text[:begin] else file
    decimal = request.decimal or _decimal_mark(text, begin, separator)
    as_text = dict.fromkeys(_text_columns(names, rows[-1].cells, width, request), str)

    def checked_rows() -> Iterator[_Row]:
        """Yield the rows of data, and refuse the first of the wrong width. This is slow."""
        for row in _rows(text.split("\n"), separator, start):
            if len(row.cells) != width:
                why = f"row {row.line} has {len(row.cells)} cells, but others have {width}."
                advice = " If text lies above the table, give its lines as skip (--skip)."
                raise ValueError(why + advice if row.line <= _MOST_TITLES else why)
            yield row

    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                file or io.BytesIO(text[begin:].encode()), skiprows=start if file else 0,
                compression=None, sep=separator.replace(" ", r"\s+"), decimal=decimal, header=None,
                dtype=as_text, na_values=[""], keep_default_na=False,
                skipinitialspace=separator != "\t" and text.find(" ", begin) >= 0,
                # Earlier versions round long numbers wrongly unless they are asked not to.
                **({"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}),
            )  # fmt: skip
    except (pd.errors.ParserError, OverflowError) as error:
        deque(checked_rows(), maxlen=0)  # If a row of the wrong width is the cause, name it.
        raise ValueError(f"a quote is not closed, or a cell is too long ({error}).") from error
    # pandas pads a short row with NaN, so gaps in the last column call for a check of the widths.
    if gaps := frame.iloc[:, -1].hasnans:
        frame = frame.dropna(how="all")
    if frame.shape[1] != width or (gaps and 0 < frame.iloc[:, -1].count() < len(frame)):
        deque(checked_rows(), maxlen=0)
    if frame.shape[1] != width:
        raise ValueError(
            "its cells cannot be told apart: a control character or an unusual space lies among "
            "them. Separate them with commas or plain spaces."
        )

    skipped = [str(row.line) for row in rows[:index] if not header or row.line != header.line]
    notes = [f"rows above the data were skipped: {', '.join(skipped)}"] if skipped else []
    if header and any(map(_is_value, header.cells)) and not request.header:
        notes.append(f"row {header.line} was taken for the header; if it is not, give --no-header")
    notes += [f"lines that begin with # were skipped: {comments}"] if comments else []
    return dataclasses.replace(
        from_frame(frame, decimal, names),
        layout=Layout(notes=tuple(notes)),
        separator=separator,
        locate=lambda row: next(islice(checked_rows(), row, None), (start + row + 1, [])),
    )


def _is_value(cell: str) -> bool:
    """Return whether a cell is a number, True or False."""
    return bool(NUMBER.fullmatch(cell)) or cell.lower() in TRUTHS


def _is_data(line: str) -> bool:
    """Return whether a line that begins with # is a row of data, with a first cell such as #12."""
    marks = "[,;\t|]" if re.search("[,;\t|]", line) else " +"
    first, *others = (cell.strip(' "') for cell in re.split(marks, line.strip()))
    values = sum(map(_is_value, others))
    numeric = 2 * values >= len(others) or first[1:].isdecimal()
    return bool(values and numeric and re.fullmatch(r"#\S.*" if marks != " +" else r"#\d+", first))


def _rows(lines: list[str], separator: str, start: int = 0) -> Iterator[_Row]:
    """Yield the rows that are not blank, from the line with the index `start` on.

    A quoted cell may span several lines. A quote that is never closed is ignored.
    """
    lines = [" ".join(line.split()) for line in lines] if separator == " " else lines
    while start < len(lines):
        cells, span = lines[start].replace('"', "").split(separator), 1
        if '"' in lines[start]:
            rest = (f"{lines[k]}\n" for k in range(start, len(lines)))
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
            with contextlib.suppress(csv.Error):
                cells, span = next(reader), reader.line_num
        if any(cells := [cell.strip() for cell in cells]):
            yield _Row(start + 1, cells)
        start += span


def _try_separator(head: list[str], separator: str) -> tuple[float, int, str, list[_Row]]:
    """Split lines at a separator. Return its score, the usual width, the separator and the rows.

    The score counts the characters that end up in numbers, in rows of the usual width.
    """
    check_shape(1, 1 + max(line.count(separator) for line in head))
    rows = list(_rows(head, separator))
    # On a tie the later rows win, because titles come first.
    width = Counter([len(row.cells) for row in rows[::-1]] or [1]).most_common(1)[0][0]
    cells = [c for _, row in rows if len(row) == width for c in row if not c.endswith(",")]
    score = len("".join(filter(_is_value, cells)).replace(",", "")) if width > 1 else -1
    # A comma, and still more a space, is likelier than the other separators to be part of a cell.
    if separator == " " and any("," in cell for cell in cells):
        score -= len(rows)
    return score * (1 if separator in ", " else 1.5), width, separator, rows


def _decimal_mark(text: str, begin: int, separator: str) -> str:
    """Return "," if any cell from the character `begin` on has a decimal comma, and else "."."""
    if "," not in text or (separator == "," and '"' not in text):
        return "."
    edges = ('"', '"') if separator == "," else (r'(?<![^\s;|"])', r'(?![^\s;|"])')
    return "," if re.compile(_DECIMAL_COMMA.format(*edges)).search(text, begin) else "."


def _text_columns(
    names: list[str] | None, cells: list[str], width: int, request: Reading
) -> Iterator[int]:
    """Yield the columns that may hold labels or levels, judging by the names and one row's cells.

    They are parsed as text, so that a label such as 007 keeps its spelling.
    """
    asked = (str(x).strip().lower() for x in (request.label_column, *request.categories))
    wanted = {*LABEL_NAMES, "y", *asked}
    has_levels = request.like is not None and request.like.levels is not None
    for k, (name, cell) in enumerate(zip(names or [""] * width, cells, strict=False)):
        is_wanted = {name.lower(), str(k), str(k - width)} & wanted
        if has_levels or (cell and (is_wanted or not NUMBER.fullmatch(cell))):
            yield k


def _find_start(rows: list[_Row], width: int, request: Reading) -> tuple[int, _Row | None]:
    """Return the index of the first row of data, and the header if there is one.

    The other rows above the data are taken for titles or units.
    """
    header: _Row | None = None
    for index, (line, cells) in enumerate(rows):
        below = [row.cells for row in rows[index + 1 :] if len(row.cells) == width]
        short = len(cells) == width - 1 > 1 and below
        if short and (request.header or not _is_value(cells[1])):
            # R leaves out the name of the row names; a trailing separator adds an empty column.
            cells = ["", *cells] if below[-1][-1] else [*cells, ""]
        filled = list(filter(None, cells))
        values = sum(map(_is_value, filled))
        is_padded_title = len(filled) == 1 < width and not values and cells[0]
        if len(cells) != width or is_padded_title:
            if 2 * values > len(filled) or (header and values):
                return index, header  # This is a damaged row of data, and not a title.
        elif (
            request.header is False
            or (header and (values or request.header))
            or not (request.header or _is_header(line, cells, below, request))
        ):
            return index, header
        elif not (header and _upper_is_header(header.cells, cells)):
            header = _Row(line, cells)
    raise ValueError("it is empty: it has no rows of numbers.")


def _upper_is_header(above: list[str], below: list[str]) -> bool:
    """Return whether the upper of two rows of words is the header, as above a row of units."""
    upper, lower = (len(set(filter(None, cells))) for cells in (above, below))
    return upper == len(above) > 2 or upper > lower or any(x.lower() in LABEL_NAMES for x in above)


def _is_header(line: int, cells: list[str], below: list[list[str]], request: Reading) -> bool:
    """Return whether a row names the columns, given the rows below it. Raise ValueError in doubt.

    It does if it has a label's name or all the training data's names, or mostly words above
    numbers, or only words above columns that are all categories.
    """
    columns = [set(column) for column in zip(*below, strict=True)] or [{"0"}] * len(cells)
    # A word that recurs in its column is a level, and not a name.
    words = {k: c.casefold() for k, c in enumerate(cells) if not (_is_value(c) or c in columns[k])}
    if {*LABEL_NAMES, str(request.label_column or "label").casefold()} & set(words.values()):
        return True
    trained = {name.casefold() for name in (request.like and request.like.columns) or ()}
    if trained and trained <= {cell.casefold() for cell in cells}:
        return True
    words = {k: word for k, word in words.items() if word not in MISSING}
    if len(words) == len(cells) > 1 and 2 * max(map(len, columns)) <= len(below):
        return True
    above_numbers = [k for k in words if any(map(_is_value, columns[k]))]
    numbers = [cell for cell in cells if _is_value(cell)]
    if len(above_numbers) > len(numbers) or not (below and "".join(numbers).isdecimal()):
        return len(above_numbers) > len(numbers)
    # Whole numbers in order may be names too: wavelengths, years, or pandas' 0, 1, ….
    steps = np.diff(np.array(numbers, float))
    counts = numbers[0] in ("0", "1") and (steps == 1).all()
    if not (counts or (steps.size and ((steps > 0).all() or (steps < 0).all()))):
        return False
    above_classes = any(len(columns[k]) == 2 < len(below) for k in words)
    has_name = above_numbers or not cells[0] or above_classes
    above_decimals = 2 * sum("." in c or "," in c for x in below[:3] for c in x) > 3 * len(numbers)
    if (above_decimals and len(numbers) > 3) or (counts and len(numbers) > 16):
        return True
    if has_name and (above_decimals or counts):
        return True
    if has_name or (
        counts and (len(numbers) > 3 or (above_decimals and numbers[:2] == ["0", "1"]))
    ):
        raise ValueError(f"row {line} may be names or a pattern. Give --header or --no-header.")
    return False
