"""Large delimited files, at the speed of pandas' parser.

The layout is worked out from the first and the last rows. Whatever then departs from it raises
ValueError, and the caller reads the file again line by line, which can name the fault.
"""

import dataclasses
import io
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsl.io.reading.delimited import choose_columns, read_table
from jaxsl.io.reading.libsvm import looks_like_libsvm
from jaxsl.io.reading.request import Found, Request
from jaxsl.io.reading.table import Table, find_table
from jaxsl.io.reading.text import split_lines

# A file of fewer bytes is read line by line in less time than it takes to import pandas.
LEAST_BYTES = 2_000_000
# The excerpt has this many rows from each end, and stops early after this many bytes.
_ROWS, _BYTES = 30, 300_000


def _as_written(cell: Any) -> str:
    """Newer versions of pandas turn categories into numbers, and into floats beside a gap."""
    return str(cell).strip().removesuffix(".0" if isinstance(cell, float) else "")


@dataclasses.dataclass(frozen=True)
class _Parsed(Table):
    """A table whose `lines` are only the excerpt, with every row in `frame`."""

    frame: Any

    def text(self, column: int) -> list[str]:
        cells = self.frame[column]
        if cells.dtype != "category":
            raise ValueError("the excerpt took this column for a feature")
        written = [_as_written(cell) for cell in cells.cat.categories]
        if any(cell.startswith("#") for cell in written):
            raise ValueError("a row may be a comment")
        return np.array([*written, ""], object)[cells.cat.codes].tolist()

    def numbers(self, columns: Sequence[int], decimal: str | None) -> np.ndarray:
        return self.frame[list(columns)].to_numpy(np.float64)


def _excerpt(source: Path | bytes) -> tuple[list[str], list[str]]:
    """Whole lines from the beginning, and from the end."""
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        if b"\0" in file.read(64):
            raise ValueError("the file is not text in UTF-8")
        file.seek(0)
        head = [file.readline() for _ in range(3)]
        rows = int(np.clip(_BYTES // max(map(len, head)), 3, _ROWS))
        head += itertools.islice(file, rows)
        middle, size = file.tell(), file.seek(0, io.SEEK_END)
        file.seek(max(middle, size - (rows + 1) * max(map(len, head))))
        tail = file.read().partition(b"\n")[2]
    if not tail:
        raise ValueError("the file has too few lines")
    return split_lines(b"".join(head))[:-1], split_lines(tail)


def read_bulk(source: Path | bytes, request: Request) -> Found:
    """The features and the labels in a file, or in its unpacked content."""
    import pandas as pd

    head, tail = _excerpt(source)
    if looks_like_libsvm(head):
        raise ValueError("it is not a table")
    excerpt = find_table(head + tail, request.label_name)
    features = choose_columns(excerpt, request).features
    decimal = request.decimal or excerpt.decimal_mark(features)
    if excerpt.rows[0] > len(head) or decimal == excerpt.separator:
        raise ValueError("the data begin too late, or the numbers are quoted")
    excerpt.numbers(features, decimal)  # pandas would take True for a number
    kinds = dict.fromkeys(range(excerpt.width), "category") | dict.fromkeys(
        features, np.dtype(float)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frame = pd.read_csv(
            io.BytesIO(source) if isinstance(source, bytes) else source,
            sep=excerpt.separator or r"\s+",
            decimal=decimal,
            skiprows=excerpt.rows[0] - 1,
            header=None,
            dtype=kinds,
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=excerpt.separator != "\t",
            compression=None,
        )
    if frame.shape[1] != excerpt.width:
        raise ValueError("pandas cuts the rows in another way")
    if frame[features[0]].isna().any():
        frame = frame.dropna(how="all")  # rows of nothing but separators
    # An open quote in a title would have swallowed rows.
    if not np.allclose(frame.iloc[0, features[:3]].tolist(), excerpt.row(0, features[:3], decimal)):
        raise ValueError("pandas begins at another row")
    found = read_table(_Parsed(**vars(excerpt), frame=frame), request)
    if not np.isfinite(found.patterns.sum()):
        raise ValueError("a cell is empty or not finite")
    return found
