"""Where the data of a text file begin, below its titles and the names of its columns."""

import numpy as np

from jaxsl.io.reading.table import LABEL_NAMES, MISSING, NUMBER, TRUTHS, Reading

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
