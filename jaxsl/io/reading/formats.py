"""xlsx, Parquet, ARFF and SciPy's sparse NPZ, each through its library."""

import contextlib
import csv
import dataclasses
import io
import re
import warnings
import zipfile
from collections.abc import Iterator

from jaxsl.io.limits import check_shape, check_unpacked
from jaxsl.io.reading.arrays import read_object
from jaxsl.io.reading.delimited import read_delimited
from jaxsl.io.reading.table import Request, Table

_ARFF = re.compile(r"(\s*+%.*+)*+\s*+@relation\s", re.IGNORECASE)
# openpyxl reads some 10⁵ cells a second, and a sheet of a few bytes can claim 10¹⁰.
_MOST_CELLS = 50_000_000


@contextlib.contextmanager
def _through_library(kind: str, extra: str = "") -> Iterator[None]:
    """These libraries raise all kinds of errors on a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ImportError as error:
        raise ValueError(
            f"{kind} needs jaxsl's {extra} extra: pip install {error.name or extra}."
        ) from error
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"it cannot be read as {kind}: {error}") from error


def _xlsx(content: bytes, request: Request) -> Table:
    with _through_library("xlsx", "xlsx"):
        import openpyxl

        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write wrong ones
            rows, width = [], 0
            for row in sheet.iter_rows(values_only=True):
                rows.append(["" if cell is None else cell for cell in row])
                width = max(width, len(row))
                if len(rows) * width > _MOST_CELLS:
                    raise ValueError(f"its sheet has more than the limit of {_MOST_CELLS:,} cells.")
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


def _parquet(content: bytes, request: Request) -> Table:
    with _through_library("Parquet", "parquet"):
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        about = file.metadata
        check_shape(about.num_rows, about.num_columns, copies=3)
        check_unpacked(sum(about.row_group(k).total_byte_size for k in range(about.num_row_groups)))
        frame = file.read(use_threads=False).to_pandas()
    return read_object(frame, request)


def _sparse(content: bytes, request: Request) -> Table:
    from scipy import sparse

    with _through_library("a sparse matrix"):
        matrix = sparse.load_npz(io.BytesIO(content))
        if hasattr(matrix, "check_format"):  # a wrong index would write outside the dense matrix
            matrix.check_format(full_check=True)
    return read_object(matrix, request)


def read_binary(content: bytes, request: Request) -> Table | None:
    """The table in an xlsx, Parquet or sparse NPZ file. None for any other."""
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


def read_arff(text: str, request: Request) -> Table | None:
    """The table in an ARFF file. None for any other text."""
    if not _ARFF.match(text):
        return None
    import pandas as pd
    from scipy.io import arff

    with _through_library("dense ARFF with numeric and nominal attributes"):
        records, _ = arff.loadarff(io.StringIO(text))
        columns = {name: records[name] for name in records.dtype.names}
        frame = pd.DataFrame(
            {name: x.astype(str) if x.dtype.kind == "S" else x for name, x in columns.items()}
        )
    return read_object(frame, request)
