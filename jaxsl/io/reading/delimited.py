"""Where the data of a text file begin, below its titles and the names of its columns.

Delimited text as people save it. Its first rows give the dialect, and pandas parses it once.
"""

import contextlib
import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from jaxsl.io.files import check_shape
from jaxsl.io.reading.table import LABEL_NAMES, MISSING, NUMBER, TRUTHS, Reading, Sheet, from_frame
from jaxsl.models.layout import Layout

Row = tuple[int, list[str]]  # the number of its first line, and its cells


def is_value(cell: str) -> bool:
    """Whether a cell is a number, True or False."""
    return bool(NUMBER.fullmatch(cell)) or cell.lower() in TRUTHS


def _is_header(line: int, cells: list[str], below: list[list[str]], request: Reading) -> bool:
    columns = [set(column) for column in zip(*below, strict=True)] or [{"0"}] * len(cells)
    words = {k: c.casefold() for k, c in enumerate(cells) if not (is_value(c) or c in columns[k])}
    names = {*LABEL_NAMES, str(request.label_column or "label").casefold()}
    known = {name.casefold() for name in (request.like and request.like.columns) or ["\n"]}
    if names & set(words.values()) or known <= {cell.casefold() for cell in cells}:
        return True
    words = {k: word for k, word in words.items() if word not in MISSING}
    if len(words) == len(cells) > 1 and 2 * max(map(len, columns)) <= len(below):
        return True  # above columns that are all categories
    strays = [k for k in words if any(map(is_value, columns[k]))]  # words above numbers
    numbers = [cell for cell in cells if is_value(cell)]
    if len(strays) > len(numbers) or not (below and "".join(numbers).isdecimal()):
        return len(strays) > len(numbers)
    # Columns may be named by wavelengths or years, and pandas counts those that have no name.
    steps = np.diff(np.array(numbers, float))
    counted = numbers[0] in ("0", "1") and (steps == 1).all()
    if not (counted or (steps.size and ((steps > 0).all() or (steps < 0).all()))):
        return False
    novel = strays or not cells[0] or any(len(columns[k]) == 2 < len(below) for k in words)
    unlike = 2 * sum("." in c or "," in c for row in below[:3] for c in row) > 3 * len(numbers)
    if (unlike and (novel or len(numbers) > 3)) or (counted and (novel or len(numbers) > 16)):
        return True
    if novel or (counted and (len(numbers) > 3 or (unlike and numbers[:2] == ["0", "1"]))):
        raise ValueError(f"row {line} may be names or a pattern. Give --header or --no-header.")
    return False


def _has_the_names(above: list[str], below: list[str]) -> bool:
    """Whether the upper of two rows of words is the header, as it is above a row of units."""
    distinct = [len(set(filter(None, cells))) for cells in (above, below)]
    whole = distinct[0] == len(above) > 2
    return whole or distinct[0] > distinct[1] or any(x.lower() in LABEL_NAMES for x in above)


def find_start(rows: list[Row], width: int, request: Reading) -> tuple[int, Row | None]:
    """The index of the first row of data, and the header if there is one."""
    header: Row | None = None
    for index, (line, cells) in enumerate(rows):
        below = [row for _, row in rows[index + 1 :] if len(row) == width]
        short = len(cells) == width - 1 > 1 and below
        if short and (request.header or not is_value(cells[1])):
            # R leaves out the name of the row names; a trailing separator adds an empty column.
            cells = ["", *cells] if below[-1][-1] else [*cells, ""]
        filled = list(filter(None, cells))
        values = sum(map(is_value, filled))
        if len(cells) != width or (len(filled) == 1 < width and not values and cells[0]):
            if 2 * values > len(filled) or (header and values):
                return index, header  # a damaged row, and not a title
        elif (
            request.header is False
            or (header and (values or request.header))
            or not (request.header or _is_header(line, cells, below, request))
        ):
            return index, header
        elif not (header and _has_the_names(header[1], cells)):
            header = line, cells
    raise ValueError("it is empty: it has no rows of numbers.")


# A spreadsheet's errors, such as #DIV/0! and #N/A, are bad cells and not comments.
_COMMENT = re.compile(r'(?m)^[ \t]*#(?![A-Z/0]+[!?]|N/A|#*[,;\t|])[^"\n]*(?:"[^"\n]*"[^"\n]*)*$')
# A whole cell with a decimal comma, unless it could as well be thousands, as 1,234 could.
_COMMA = r"{0}[+-]?(?![1-9]\d?\d?,\d\d\d{1})\d*,\d+([eE][+-]?\d+)?{1}"
# A fault among so many first lines may be text above the table.
_MOST_TITLES, _SKIP = 100, " If text lies above the table, give its lines as skip (--skip)."


def _is_data(line: str) -> bool:
    """Whether a line that begins with # is a row whose first cell does, such as #12."""
    marks = "[,;\t|]" if re.search("[,;\t|]", line) else " +"
    first, *others = (cell.strip(' "') for cell in re.split(marks, line.strip()))
    values = sum(map(is_value, others))
    numeric = 2 * values >= len(others) or (values and first[1:].isdecimal())
    return bool(values and numeric and re.fullmatch(r"#\S.*" if marks != " +" else r"#\d+", first))


def _rows(lines: list[str], separator: str, start: int = 0) -> Iterator[Row]:
    """Those that are not blank. A quoted cell may span lines."""
    lines = [" ".join(line.split()) for line in lines] if separator == " " else lines
    while start < len(lines):
        cells, span = lines[start].replace('"', "").split(separator), 1
        rest = (f"{lines[k]}\n" for k in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        with contextlib.suppress(csv.Error):
            cells, span = (next(reader), reader.line_num) if '"' in lines[start] else (cells, 1)
        if any(cells := [cell.strip() for cell in cells]):
            yield start + 1, cells
        start += span


def _dialect(head: list[str], separator: str) -> tuple[float, int, str, list[Row]]:
    """How much of the text a separator cuts into numbers, the usual width, and the rows."""
    check_shape(1, 1 + max(line.count(separator) for line in head))
    rows = list(_rows(head, separator))
    # On a tie the later rows win, because titles come first.
    width = Counter([len(row) for _, row in rows[::-1]] or [1]).most_common(1)[0][0]
    cells = [c for _, row in rows if len(row) == width for c in row if not c.endswith(",")]
    score = len("".join(filter(is_value, cells)).replace(",", "")) if width > 1 else -1
    # A comma, and still more a space, is likelier than the others to be part of a cell.
    score -= len(rows) * (separator == " ") * any("," in cell for cell in cells)
    return score * (1 if separator in ", " else 1.5), width, separator, rows


def read_delimited(written: str, request: Reading, file: Path | None = None) -> Sheet:
    """The table in a text whose lines end in a line feed. `file` holds just that text, if given."""
    import pandas as pd

    if request.skip:  # blank lines keep the numbers of the others
        written, file = (
            "\n" * request.skip + "".join(written.split("\n", request.skip)[request.skip :]),
            None,
        )
    end = written.find("\n", written.rfind("#")) + 1 if "#" in written else 0
    comments = sum(not _is_data(found[0]) for found in _COMMENT.finditer(written, 0, end))
    uncommented = _COMMENT.sub(lambda found: found[0] if _is_data(found[0]) else "", written[:end])
    text = uncommented + written[end:]
    first = [found.end() for found in islice(re.finditer(r"\S.*", text), 100)] or [0]
    head = text[: max([*first[:6], *(end for end in first if end < 30_000)])].split("\n")
    marks = request.separator or "".join(re.findall(r'^"?sep=(.)', head[0])) or "\t;|, "
    _, width, separator, rows = max((_dialect(head, mark) for mark in marks), key=lambda x: x[0])
    check_shape(text.count("\n"), width, copies=3)
    rows = rows[head[0].strip('"').startswith("sep=") :]
    index, header = find_start(rows, width, request)
    start, names = rows[index][0] - 1, header and header[1]
    if comments and not names and request.header is not False:  # as numpy.savetxt writes them
        above = _rows([x.lstrip("# ") for x in written.split("\n", start)[:start]], separator)
        names = next((c for _, c in list(above)[-1:] if len(c) == width and all(c)), None)
    begin = sum(map(len, head[:start])) + start
    # pandas parses a file on all cores, but skips a quoted cell's lines as one.
    file = None if comments or '"' in text[:begin] else file

    def checked() -> Iterator[Row]:
        for line, cells in _rows(text.split("\n"), separator, start):
            if len(cells) != width:
                advice = _SKIP if line <= _MOST_TITLES else ""
                raise ValueError(
                    f"row {line} has {len(cells)} cells, but others have {width}.{advice}"
                )
            yield line, cells

    edges = ('"', '"') if separator == "," else (r'(?<![^\s;|"])', r'(?![^\s;|"])')
    possible = "," in text and (separator != "," or '"' in text)
    comma = possible and re.compile(_COMMA.format(*edges)).search(text, begin)
    decimal = request.decimal or ("," if comma else ".")
    wanted = {str(x).strip().lower() for x in (request.label_column, *request.categories)}
    coded = request.like is not None and request.like.levels is not None
    spelled = [  # columns that may hold labels or levels keep their spelling
        k
        for k, (name, cell) in enumerate(zip(names or [""] * width, rows[-1][1], strict=False))
        if (cell and {name.lower(), str(k), str(k - width)} & {*LABEL_NAMES, "y", *wanted})
        or (cell and not NUMBER.fullmatch(cell))
        or coded
    ]
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                file or io.BytesIO(text[begin:].encode()), skiprows=start if file else 0,
                compression=None, sep=separator.replace(" ", r"\s+"), decimal=decimal, header=None,
                dtype=dict.fromkeys(spelled, str), na_values=[""], keep_default_na=False,
                skipinitialspace=separator != "\t" and text.find(" ", begin) >= 0,
                # Earlier versions round long numbers wrongly unless they are asked.
                **({"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}),
            )  # fmt: skip
    except (pd.errors.ParserError, OverflowError) as error:
        sum(1 for _ in checked())
        raise ValueError(f"a quote is not closed, or a cell is too long ({error}).") from error
    if gaps := frame.iloc[:, -1].hasnans:
        frame = frame.dropna(how="all")
    if frame.shape[1] != width or (gaps and 0 < frame.iloc[:, -1].count() < len(frame)):
        sum(1 for _ in checked())
    if frame.shape[1] != width:
        raise ValueError(
            "its cells cannot be told apart: a control character or an unusual space lies among "
            "them. Separate them with commas or plain spaces."
        )
    skipped = [str(line) for line, _ in rows[:index] if not header or line != header[0]]
    notes = [f"rows above the data were skipped: {', '.join(skipped)}"] if skipped else []
    if header and any(map(is_value, header[1])) and not request.header:
        notes.append(f"row {header[0]} was taken for the header; if it is not, give --no-header")
    notes += [f"lines that begin with # were skipped: {comments}"] if comments else []
    return from_frame(
        frame, decimal, names=names, layout=Layout(notes=tuple(notes)), separator=separator,
        locate=lambda row: next(islice(checked(), row, None), (start + row + 1, [])),
    )  # fmt: skip
