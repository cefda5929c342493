"""Tables from arrays, frames and sparse matrices, in memory or in NumPy's files."""

import dataclasses
from typing import Any

import numpy as np

from jaxsl.io.limits import check_shape
from jaxsl.io.reading.labels import folded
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
