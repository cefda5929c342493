"""Tables from arrays, frames and sparse matrices, in memory or in NumPy's files.

The sparse text format of LIBSVM: a label, and then index:value pairs.

xlsx, Parquet, Stata, ARFF and SciPy's sparse NPZ, each through its library.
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
from typing import Any

import numpy as np

from jaxsl.io.files import check_shape, check_unpacked
from jaxsl.io.reading.cells import folded
from jaxsl.io.reading.delimited import read_delimited
from jaxsl.io.reading.table import LABEL_NAMES, Reading, Sheet, from_frame
from jaxsl.models.instance import Instance
from jaxsl.models.layout import Layout


def _with_index(frame: Any, request: Reading) -> Any:
    """A frame's index names its rows, unless it holds the labels or a feature of the training."""
    like = request.like or Layout()
    wanted = {*LABEL_NAMES, request.label_column, like.label_column, *(like.columns or ())}
    taken = {folded(name) for name in wanted - {None}} - set(map(folded, frame.columns))
    levels = [name for name in frame.index.names if name is not None and folded(name) in taken]
    return frame.reset_index(levels) if levels else frame


def read_object(source: Any, request: Reading) -> Sheet:
    """The table of a frame, a sparse matrix, or anything that NumPy takes as an array."""
    if hasattr(source, "iloc") and hasattr(source, "columns") and source.size:
        source = _with_index(source, request)
        names = [str(name).strip() for name in source.columns]
        return from_frame(source, request.decimal or ".", names=names)
    if hasattr(source, "toarray"):
        check_shape(*source.shape)
        source = source.toarray()
    matrix = np.ma.filled(source.astype(float), np.nan) if np.ma.is_masked(source) else source
    matrix = np.atleast_2d(np.asarray(matrix)) if request.like else np.asarray(matrix)
    if matrix.ndim == 2 and matrix.size and matrix.dtype.kind in "OU":
        import pandas as pd

        return from_frame(pd.DataFrame(matrix), request.decimal or ".")
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind in "cmMS" or matrix.dtype.names:
        Instance(matrix)  # which says what is wrong
    return Sheet(matrix)


def _pick(arrays: dict[str, np.ndarray], axes: int, *names: str) -> str | None:
    named = [key for name in names for key in arrays if key.lower() == name]
    found = named[:1] or [key for key in arrays if arrays[key].ndim == axes]
    if len(found) > 1:
        raise ValueError(f"any of {', '.join(found)} may be the {names[0]}. Name one {names[0]!r}.")
    return next(iter(found), None)


def read_arrays(arrays: dict[str, np.ndarray], request: Reading) -> Sheet:
    """The table of an NPZ file, whose labels may be an array of their own."""
    if (name := _pick(arrays, 2, "patterns", "x", "data", "features")) is None:
        raise ValueError(f"it has no (M, N) array of patterns, only: {', '.join(arrays)}.")
    table, key = read_object(arrays.pop(name), request), request.label_column
    if request.targets is not False and key is None and "targets" in arrays:
        key = "targets"
    if request.labeled and key is None:
        key = _pick(arrays, 1, "labels", "y", "label", "target")
    if not (isinstance(key, str) and key in arrays):
        return table
    if not (request.like or request.targets) and np.array_equal(
        arrays[key], np.ones(len(table.numbers))
    ):
        return dataclasses.replace(table, labels=())  # patterns that are already signed
    return dataclasses.replace(table, labels=arrays[key], layout=Layout(label_column=key))


_MORE_THAN_A_LABEL = re.compile(r"(?m)^(?![ \t]*+[^\s:,;|#]*+[ \t]*+(#|$)).+")
_START = re.compile(r"\s*([^\s:,;]+\s+)?(qid|\d+):[-+.\w]+(\s+\d+:|\s*(#|$))")
_ROW = re.compile(r"\s*([^\s:]++(?!:))?\s*(?:qid:\d+)?(.*)")
_PAIRS = re.compile(r"(\s*+\d++:[-+]?(\d++\.?\d*+|\.\d++)([eE][-+]?\d+)?(?!\S))*+", re.A)


def is_libsvm(text: str, request: Reading) -> bool:
    """By its first row with more than a label. If none has, by whether the training file was."""
    row = _MORE_THAN_A_LABEL.search(text)
    trained = request.like is not None and request.like.first_index is not None
    return bool(_START.match(row[0]) if row else trained and text.strip())


def _parse(row: int, line: str) -> tuple[str | None, np.ndarray]:
    label, pairs = _ROW.match(line).groups()  # type: ignore[union-attr]
    if bad := pairs[_PAIRS.match(pairs).end() :].split():  # type: ignore[union-attr]
        raise ValueError(f"row {row} holds {bad[0]!r}, which is not an index:finite number.")
    entries = np.array(pairs.replace(":", " ").split(), np.float64).reshape(-1, 2)
    if len(set(entries[:, 0].tolist())) < len(entries):
        raise ValueError(f"row {row} gives an index twice.")
    return label, entries


def read_libsvm(text: str, request: Reading) -> Sheet:
    """The rows as a dense table. New data keep the width and first index of the training file."""
    check_shape(text.count("\n"), 1)
    lines = (line.partition("#")[0].strip() for line in text.split("\n"))
    parsed = [_parse(row, line) for row, line in enumerate(lines, 1) if line] or [_parse(0, "")]
    labels, rows = zip(*parsed, strict=True)
    indices, values = np.concatenate(rows).T
    first, like = int(indices.min(initial=1)), request.like
    if like and first < (first := first if like.first_index is None else like.first_index):
        raise ValueError("it has the index 0, but the training file counted its columns from 1.")
    width = request.width + len(like.dropped) if like else indices.max(initial=1) + 1 - first
    check_shape(len(rows), width)
    if not (known := indices - first < width).all():
        shown = ", ".join(f"{index:.0f}" for index in np.unique(indices[~known])[:10])
        warnings.warn(f"The training data have no index {shown}, so it is left out.", stacklevel=6)
    numbers = np.zeros((len(rows), int(width)))
    owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    numbers[owners[known], indices[known].astype(int) - first] = values[known]
    if None in labels and any(labels):
        raise ValueError(f"its data row {labels.index(None) + 1} has no label.")
    layout = Layout(label_column=0 if any(labels) and request.labeled else None, first_index=first)
    return Sheet(numbers, layout=layout, labels=np.array(labels, object) if any(labels) else ())


_ARFF = re.compile(r"(\s*+%.*+)*+\s*+@relation\s", re.IGNORECASE)
_ARFF_COMMENT = re.compile(r"""('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")|[ \t]*%.*""")
_ARFF_DATE = re.compile(r"""(?im)^(@attribute (?:'[^']*'|"[^"]*"|\S+)\s+)date\b.*""")
_ARFF_WEIGHT = re.compile(r"(?m),[ \t]*\{[^{}\n]*\}[ \t]*$")
# Stata's files from version 13 on begin with a tag, and earlier ones with their version.
_STATA = re.compile(rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01")
# openpyxl reads some 10⁵ cells a second, and a sheet of a few bytes can claim 10¹⁰.
_MOST_CELLS = 50_000_000
# What each extra installs.
_PACKAGES = {"xlsx": "openpyxl", "parquet": "pyarrow", "arff": "liac-arff"}


@contextlib.contextmanager
def _through_library(kind: str, extra: str = "") -> Iterator[None]:
    """These libraries raise all kinds of errors on a damaged file."""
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


def _refuse_formulas(sheet: Any, blanks: set[str]) -> None:
    """Of the cells that have no value, none may hold a formula."""
    sheet.reset_dimensions()
    for cell in itertools.chain.from_iterable(sheet.iter_rows()):
        if cell.data_type == "f" and cell.coordinate in blanks:
            raise ValueError(
                f"the formula in cell {cell.coordinate} was saved without its value. Open the file "
                "in a spreadsheet and save it again."
            )


def _xlsx(content: bytes, request: Reading) -> Sheet:
    with _through_library("xlsx", "xlsx"):
        import openpyxl

        opened = functools.partial(openpyxl.load_workbook, io.BytesIO(content), read_only=True)
        book = opened(data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in visible or book.worksheets:
            sheet.reset_dimensions()  # some programs write wrong ones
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
            if used := [
                k for k in range(width) if any(r[k : k + 1] not in ([], [""]) for r in rows)
            ]:
                break
        text = io.StringIO()  # a sheet has titles and headers, as text has
        cells = ([*row, *[""] * width][used[0] : used[-1] + 1] for row in rows if used)
        csv.writer(text, lineterminator="\n").writerows(cells)
    table = read_delimited(text.getvalue(), request._replace(separator=","))
    notes = [f"of its {len(book.worksheets)} sheets, {sheet.title!r} was read"]
    notes = [*notes[: len(book.worksheets) - 1], *table.layout.notes]
    return dataclasses.replace(table, layout=dataclasses.replace(table.layout, notes=tuple(notes)))


def _parquet(content: bytes, request: Reading) -> Sheet:
    with _through_library("Parquet", "parquet"):
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        about = file.metadata
        check_shape(about.num_rows, about.num_columns, copies=3)
        check_unpacked(sum(about.row_group(k).total_byte_size for k in range(about.num_row_groups)))
        frame = file.read(use_threads=False).to_pandas()
        # A named index was a column, as it would be in a CSV file. Distinct words name the rows.
        levels = (frame.index.get_level_values(k) for k in range(frame.index.nlevels))
        kept = [x.name for x in levels if x.dtype.kind in "fiub" or not x.is_unique]
        frame = frame.reset_index([x for x in kept if x is not None and x not in frame.columns])
    return read_object(frame, request)


def _stata(content: bytes, request: Reading) -> Sheet:
    """Return the table of a .dta file. Its labelled values are categories with no known order."""
    import pandas as pd

    with _through_library("a Stata file"):
        frame = pd.read_stata(io.BytesIO(content))
    return dataclasses.replace(read_object(frame, request), ordered=frozenset())


def _sparse(content: bytes, request: Reading) -> Sheet:
    from scipy import sparse

    with _through_library("a sparse matrix"):
        matrix = sparse.load_npz(io.BytesIO(content))
        if hasattr(matrix, "check_format"):  # a wrong index would write outside the dense matrix
            matrix.check_format(full_check=True)
    return read_object(matrix, request)


def read_binary(content: bytes, request: Reading) -> Sheet | None:
    """The table in an xlsx, Parquet, Stata or sparse NPZ file. None for any other."""
    if _STATA.match(content):
        return _stata(content, request)
    if content.startswith(b"PAR1") and b"\0" in content:
        return _parquet(content, request)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("it is an old or locked Excel file. Save it as xlsx or CSV.")
    if not content.startswith(b"PK\x03\x04"):
        return None
    with _through_library("NPZ or xlsx, so it is damaged or cut short"):
        members = {x.filename: x.file_size for x in zipfile.ZipFile(io.BytesIO(content)).filelist}
    if sum(members.values()) > 2 * len(content):
        check_unpacked(sum(members.values()))
    if "xl/workbook.xml" in members:
        return _xlsx(content, request)
    return _sparse(content, request) if {"format.npy", "shape.npy"} <= members.keys() else None


def read_arff(text: str, request: Reading) -> Sheet | None:
    """The table in an ARFF file. None for any other text."""
    if not _ARFF.match(text):
        return None
    import pandas as pd

    # The library knows no comment after a row, no date, and only a space after a keyword.
    text = _ARFF_COMMENT.sub(lambda found: found[1] or "", text)
    text = _ARFF_DATE.sub(r"\1string", re.sub(r"(?m)^[ \t]*(@\w+)[ \t]+", r"\1 ", text))
    if weighted := _ARFF_WEIGHT.search(text):
        line = text.count("\n", 0, weighted.end()) + 1
        raise ValueError(f"row {line} has a weight in braces. Weights of rows are not read.")
    check_shape(text.count("\n"), text.lower().count("@attribute"), copies=4)
    with _through_library("ARFF", "arff"):
        import arff

        found = arff.loads(
            re.sub(r"(?im)^(@attribute .*\s)integer\s*$", r"\1real", text)
        )  # or it would truncate
    frame = pd.DataFrame(found["data"], columns=[name for name, _ in found["attributes"]])
    for name, kind in found["attributes"]:
        if isinstance(kind, list):
            frame[name] = pd.Categorical(frame[name], [*dict.fromkeys(kind)])
        elif kind != "STRING":
            frame[name] = frame[name].astype(float)
    if frame.empty:
        raise ValueError("it is empty: it has no rows.")
    return read_object(frame, request)
