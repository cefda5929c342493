"""`load_instance`: one entry for every kind of data file."""

import io
import os
from pathlib import Path

from jaxsl.io.arrays import NUMPY_MARKS, read_arrays
from jaxsl.io.delimited import read_table
from jaxsl.io.table import find_table
from jaxsl.io.text import read_bytes, split_lines
from jaxsl.models.instance import Instance


def load_instance(
    source: str | os.PathLike[str],
    label_column: str | int | None = None,
    *,
    labeled: bool = True,
    decimal: str | None = None,
) -> Instance:
    """Read patterns, one a row, from delimited text or an NPY or NPZ file, gzipped or not.

    The kind of file is told from its content. Of two classes, the lesser number or word becomes
    −1. `.layout` on the result says what was decided.

    Args:
        label_column: the name, or the index from 0, of the labels' column; in an NPZ file, the
            name of their array. By default it is found where the file leaves no doubt.
        labeled: False to read every column as a feature, and label every pattern +1.
        decimal: "." or ",", for a file that leaves it in doubt.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    if label_column is not None and not labeled:
        raise ValueError("A label column was given for a file that is said to have no labels.")
    path = Path(source).expanduser()
    try:
        content = read_bytes(path)
        if content.startswith(NUMPY_MARKS):
            patterns, labels, layout = read_arrays(io.BytesIO(content), label_column, labeled)
        else:
            name = label_column if isinstance(label_column, str) else None
            table = find_table(split_lines(content), name)
            patterns, labels, layout = read_table(table, label_column, labeled, decimal)
        return Instance(patterns, labels, layout=layout)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
