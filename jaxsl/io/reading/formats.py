"""Parse objects in memory, and files of NumPy, LIBSVM, xlsx, Parquet, Stata and ARFF.

A file's format is told from its content, never from its name. All but LIBSVM go through a library.
"""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsl.io.files import NUMPY_MARKS, check_shape, check_unpacked, load_numpy
from jaxsl.io.reading.cells import folded
from jaxsl.io.reading.delimited import read_delimited
from jaxsl.io.reading.table import LABEL_NAMES, NO_LABELS, Reading, Sheet, from_frame
from jaxsl.models.instance import Instance
from jaxsl.models.layout import Layout

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

# Stata's files begin with a tag from version 13 on, and before that with their version's number.
_STATA = re.compile(rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01")
# openpyxl reads about 10⁵ cells a second, and a sheet of a few bytes can claim to have 10¹⁰.
_MOST_CELLS = 50_000_000
# Each of jaxsl's extras installs one package.
_PACKAGES = {"xlsx": "openpyxl", "parquet": "pyarrow", "arff": "liac-arff"}

# A row of LIBSVM has a label, perhaps a query id, and then pairs of the form index:value.
_MORE_THAN_A_LABEL = re.compile(r"(?m)^(?![ \t]*+[^\s:,;|#]*+[ \t]*+(#|$)).+")
_LIBSVM_START = re.compile(r"\s*([^\s:,;]+\s+)?(qid|\d+):[-+.\w]+(\s+\d+:|\s*(#|$))")
_LIBSVM_ROW = re.compile(r"\s*([^\s:]++(?!:))?\s*(?:qid:\d+)?(.*)")
_LIBSVM_PAIRS = re.compile(r"(\s*+\d++:[-+]?(\d++\.?\d*+|\.\d++)([eE][-+]?\d+)?(?!\S))*+", re.A)

ARFF_START = re.compile(r"(\s*+%.*+)*+\s*+@relation\s", re.IGNORECASE)
_ARFF_COMMENT = re.compile(r"""('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")|[ \t]*%.*""")
_ARFF_DATE = re.compile(r"""(?im)^(@attribute (?:'[^']*'|"[^"]*"|\S+)\s+)date\b.*""")
_ARFF_WEIGHT = re.compile(r"(?m),[ \t]*\{[^{}\n]*\}[ \t]*$")


def read_object(source: Any, request: Reading) -> Sheet:
    """Return the table of a frame, a sparse matrix, or anything that NumPy takes as an array."""
    if hasattr(source, "iloc") and hasattr(source, "columns") and source.size:
        # The index only names the rows, unless it holds the labels or a training feature.
        like = request.like or Layout()
        wanted = {*LABEL_NAMES, request.label_column, like.label_column, *(like.columns or ())}
        absent = set(map(folded, wanted - {None})) - set(map(folded, source.columns))
        if levels := [x for x in source.index.names if x is not None and folded(x) in absent]:
            source = source.reset_index(levels)
        return from_frame(source, request.decimal or ".", [str(x).strip() for x in source.columns])
    if hasattr(source, "toarray"):
        check_shape(*source.shape)
        source = source.toarray()
    matrix = np.ma.filled(source.astype(float), np.nan) if np.ma.is_masked(source) else source
    matrix = np.atleast_2d(np.asarray(matrix)) if request.like else np.asarray(matrix)
    if matrix.ndim == 2 and matrix.size and matrix.dtype.kind in "OU":
        import pandas as pd

        return from_frame(pd.DataFrame(matrix), request.decimal or ".")
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind in "cmMS" or matrix.dtype.names:
        Instance(matrix)  # This raises the error that says what is wrong.
    return Sheet(matrix)


def read_binary(content: bytes, request: Reading) -> Sheet | None:
    """Return the table in a NumPy, sparse NPZ, xlsx, Parquet or Stata file, and else None."""
    if _STATA.match(content):
        return _read_stata(content, request)
    if content.startswith(b"PAR1") and b"\0" in content:
        return _read_parquet(content, request)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("it is an old or locked Excel file. Save it as xlsx or CSV.")
    if content.startswith(b"PK\x03\x04"):
        with _through_library("NPZ or xlsx, so it is damaged or cut short"):
            sizes = {x.filename: x.file_size for x in zipfile.ZipFile(io.BytesIO(content)).filelist}
        if sum(sizes.values()) > 2 * len(content):
            check_unpacked(sum(sizes.values()))
        if "xl/workbook.xml" in sizes:
            return _read_xlsx(content, request)
        if {"format.npy", "shape.npy"} <= sizes.keys():
            return _read_sparse(content, request)
    if not content.startswith(NUMPY_MARKS):
        return None
    arrays = load_numpy(io.BytesIO(content))
    return _read_npz(arrays, request) if isinstance(arrays, dict) else read_object(arrays, request)


@contextlib.contextmanager
def _through_library(kind: str, extra: str = "") -> Iterator[None]:
    """Turn a library's errors into a ValueError that names the format or the missing extra.

    These libraries raise errors of all kinds on a damaged file. Their warnings are silenced.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ImportError as error:
        raise ValueError(
            f"{kind} needs jaxsl's {extra} extra: pip install {_PACKAGES.get(extra, error.name)}."
        ) from error
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"it cannot be read as {kind}: {error}") from error


def _find_array(arrays: dict[str, np.ndarray], axes: int, *names: str) -> str | None:
    """Return the key that has the first of these names, or else the only one with so many axes."""
    named = [key for name in names for key in arrays if key.lower() == name]
    found = named[:1] or [key for key in arrays if arrays[key].ndim == axes]
    if len(found) > 1:
        raise ValueError(f"any of {', '.join(found)} may be the {names[0]}. Name one {names[0]!r}.")
    return next(iter(found), None)


def _read_npz(arrays: dict[str, np.ndarray], request: Reading) -> Sheet:
    """Return the table of an NPZ file, whose labels may be an array of their own."""
    if (name := _find_array(arrays, 2, "patterns", "x", "data", "features")) is None:
        raise ValueError(f"it has no (M, N) array of patterns, only: {', '.join(arrays)}.")
    table, key = read_object(arrays.pop(name), request), request.label_column
    if request.targets is not False and key is None and "targets" in arrays:
        key = "targets"
    if request.labeled and key is None:
        key = _find_array(arrays, 1, "labels", "y", "label", "target")
    if not (isinstance(key, str) and key in arrays):
        return table
    # Labels that are all 1 mean that the patterns have been multiplied by their labels already.
    signed = np.array_equal(arrays[key], np.ones(len(table.numbers)))
    if signed and not (request.like or request.targets):
        return dataclasses.replace(table, labels=NO_LABELS)
    return dataclasses.replace(table, labels=arrays[key], layout=Layout(label_column=key))


def _read_sparse(content: bytes, request: Reading) -> Sheet:
    """Return the table of a file from `scipy.sparse.save_npz`."""
    from scipy import sparse

    with _through_library("a sparse matrix"):
        matrix = sparse.load_npz(io.BytesIO(content))
        if hasattr(matrix, "check_format"):  # A wrong index would write outside the dense matrix.
            matrix.check_format(full_check=True)
    return read_object(matrix, request)


def _read_xlsx(content: bytes, request: Reading) -> Sheet:
    """Return the table on the first visible sheet of a workbook that is not empty."""
    with _through_library("xlsx", "xlsx"):
        import openpyxl

        opened = functools.partial(openpyxl.load_workbook, io.BytesIO(content), read_only=True)
        sheets = opened(data_only=True).worksheets
        for sheet in [x for x in sheets if x.sheet_state == "visible"] or sheets:
            sheet.reset_dimensions()  # Some programs write wrong dimensions.
            rows, width, blanks = [], 0, set()
            for row in sheet.iter_rows():
                rows.append(["" if cell.value is None else cell.value for cell in row])
                unknown = (cell for cell in row if cell.value is None and cell.data_type == "n")
                blanks |= {cell.coordinate for cell in unknown if hasattr(cell, "coordinate")}
                width = max(width, len(row))
                if len(rows) * width > _MOST_CELLS:
                    raise ValueError(f"its sheet has more than the limit of {_MOST_CELLS:,} cells.")
            if blanks:
                _refuse_formulas(opened()[sheet.title], blanks)
            used = [k for k in range(width) if any(k < len(x) and x[k] != "" for x in rows)]
            if used:
                break
        # A sheet has titles and headers just as text has, so it goes through the same parser.
        text = io.StringIO()
        cells = ([*row, *[""] * width][used[0] : used[-1] + 1] for row in rows if used)
        csv.writer(text, lineterminator="\n").writerows(cells)
    table = read_delimited(text.getvalue(), request._replace(separator=","))
    if len(sheets) == 1:
        return table
    notes = f"of its {len(sheets)} sheets, {sheet.title!r} was read", *table.layout.notes
    return dataclasses.replace(table, layout=Layout(notes=notes))


def _refuse_formulas(sheet: "Worksheet", blanks: set[str]) -> None:
    """Raise ValueError if one of these cells, which have no value, holds a formula."""
    sheet.reset_dimensions()
    for cell in itertools.chain.from_iterable(sheet.iter_rows()):
        if cell.data_type == "f" and cell.coordinate in blanks:
            raise ValueError(
                f"the formula in cell {cell.coordinate} was saved without its value. Open the file "
                "in a spreadsheet and save it again."
            )


def _read_parquet(content: bytes, request: Reading) -> Sheet:
    """Return the table of a Parquet file, after checking its size from its metadata."""
    with _through_library("Parquet", "parquet"):
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        about = file.metadata
        check_shape(about.num_rows, about.num_columns, copies=3)
        check_unpacked(sum(about.row_group(k).total_byte_size for k in range(about.num_row_groups)))
        frame = file.read(use_threads=False).to_pandas()
        # A named index becomes a column, as it would in a CSV file, unless it is distinct words.
        levels = (frame.index.get_level_values(k) for k in range(frame.index.nlevels))
        kept = [x.name for x in levels if x.dtype.kind in "fiub" or not x.is_unique]
        frame = frame.reset_index([x for x in kept if x is not None and x not in frame.columns])
    return read_object(frame, request)


def _read_stata(content: bytes, request: Reading) -> Sheet:
    """Return the table of a .dta file. Its labelled values are categories with no known order."""
    import pandas as pd

    with _through_library("a Stata file"):
        frame = pd.read_stata(io.BytesIO(content))
    return dataclasses.replace(read_object(frame, request), ordered=frozenset())


def read_arff(text: str, request: Reading) -> Sheet:
    """Return the table in a text of Weka's ARFF format."""
    import pandas as pd

    # The library accepts no comment after a row, no date, and only a space after a keyword. It
    # also truncates the numbers of a column that is declared as integer.
    text = _ARFF_COMMENT.sub(lambda found: found[1] or "", text)
    text = _ARFF_DATE.sub(r"\1string", re.sub(r"(?m)^[ \t]*(@\w+)[ \t]+", r"\1 ", text))
    if weighted := _ARFF_WEIGHT.search(text):
        line = text.count("\n", 0, weighted.end()) + 1
        raise ValueError(f"row {line} has a weight in braces. Weights of rows are not read.")
    check_shape(text.count("\n"), text.lower().count("@attribute"), copies=4)
    with _through_library("ARFF", "arff"):
        import arff

        found = arff.loads(re.sub(r"(?im)^(@attribute .*\s)integer\s*$", r"\1real", text))
    frame = pd.DataFrame(found["data"], columns=[name for name, _ in found["attributes"]])
    for name, kind in found["attributes"]:
        if isinstance(kind, list):
            frame[name] = pd.Categorical(frame[name], [*dict.fromkeys(kind)])
        elif kind != "STRING":
            frame[name] = frame[name].astype(float)
    if frame.empty:
        raise ValueError("it is empty: it has no rows.")
    return read_object(frame, request)


def is_libsvm(text: str, request: Reading) -> bool:
    """Return whether a text is in LIBSVM's format, judging by its first row with any features.

    New data whose rows hold only labels are LIBSVM if the training file was.
    """
    row = _MORE_THAN_A_LABEL.search(text)
    trained = request.like is not None and request.like.first_index is not None
    return bool(_LIBSVM_START.match(row[0]) if row else trained and text.strip())


def _libsvm_row(row: int, line: str) -> tuple[str | None, np.ndarray]:
    """Return a line's label, if it has one, and an array with a row for each index and value."""
    # Both patterns match any line.
    label, pairs = _LIBSVM_ROW.match(line).groups()  # type: ignore[union-attr]
    if bad := pairs[_LIBSVM_PAIRS.match(pairs).end() :].split():  # type: ignore[union-attr]
        raise ValueError(f"row {row} holds {bad[0]!r}, which is not an index:finite number.")
    entries = np.array(pairs.replace(":", " ").split(), np.float64).reshape(-1, 2)
    if len(set(entries[:, 0].tolist())) < len(entries):
        raise ValueError(f"row {row} gives an index twice.")
    return label, entries


def read_libsvm(text: str, request: Reading) -> Sheet:
    """Return the rows of a LIBSVM text as a dense table.

    Indices count from 1, unless a 0 occurs. New data keep the training file's first index and its
    width.
    """
    check_shape(text.count("\n"), 1)
    lines = (line.partition("#")[0].strip() for line in text.split("\n"))
    parsed = [_libsvm_row(row, line) for row, line in enumerate(lines, 1) if line]
    labels, rows = zip(*parsed or [_libsvm_row(0, "")], strict=True)
    indices, values = np.concatenate(rows).T
    first, like = int(indices.min(initial=1)), request.like
    if like and like.first_index is not None:
        if first < like.first_index:
            raise ValueError(
                "it has the index 0, but the training file counted its columns from 1."
            )
        first = like.first_index
    width = request.width + len(like.dropped) if like else indices.max(initial=1) + 1 - first
    check_shape(len(rows), width)
    if not (known := indices - first < width).all():
        shown = ", ".join(f"{index:.0f}" for index in np.unique(indices[~known])[:10])
        warnings.warn(f"The training data have no index {shown}, so it is left out.", stacklevel=6)
    numbers = np.zeros((len(rows), int(width)))
    owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    numbers[owners[known], indices[known].astype(int) - first] = values[known]
    if not any(labels):
        return Sheet(numbers, layout=Layout(first_index=first), labels=NO_LABELS)
    if None in labels:
        raise ValueError(f"its data row {labels.index(None) + 1} has no label.")
    layout = Layout(label_column=0 if request.labeled else None, first_index=first)
    return Sheet(numbers, layout=layout, labels=np.array(labels, object))
