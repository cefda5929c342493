"""Patterns and labels from NPY and NPZ files."""

from typing import Any

import numpy as np

from jaxsl.io.numpy_files import load_numpy
from jaxsl.io.reading.delimited import refuse_hidden_labels
from jaxsl.io.reading.request import Found, Request
from jaxsl.models.layout import Layout

NUMPY_MARKS = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")
_PATTERN_NAMES = ("patterns", "x", "data", "features")
_LABEL_NAMES = ("labels", "y", "label", "target")


def _pick(arrays: dict[str, np.ndarray], names: tuple[str, ...], fitting: list[str]) -> str | None:
    for wanted in names:
        for name in arrays:
            if name.lower() == wanted:
                return name
    if len(fitting) > 1:
        raise ValueError(
            f"any of {', '.join(fitting)} may be the {names[0]}. Name one {names[0]!r}."
        )
    return fitting[0] if fitting else None


def label_texts(labels: np.ndarray, where: str) -> list[str]:
    """An array of labels, as a file would write them."""
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if labels.ndim != 1:
        raise ValueError(f"the labels in {where} have shape {labels.shape}, not (M,).")
    return list(labels.astype(str))


def read_matrix(matrix: np.ndarray, request: Request) -> Found:
    """The patterns in a matrix, one of whose columns may hold the labels."""
    if matrix.ndim != 2 or matrix.size == 0 or not request.labeled:
        return Found(matrix, None, Layout())
    wanted, width = request.label_column, matrix.shape[1]
    if request.like is not None:
        wanted = request.label_like_training(None, width)
    elif wanted is None:
        refuse_hidden_labels(matrix)
    if wanted is None:
        return Found(matrix, None, Layout())
    if not (str(wanted).lstrip("-").isdigit() and -width <= int(wanted) < width):
        raise ValueError(
            f"there is no label column {wanted!r}. Give an index into its {width} columns."
        )
    column, layout = (
        int(wanted) % width,
        Layout(None, int(wanted) % width, label_position=int(wanted) % width),
    )
    where = f"column {column + 1}"
    return Found(
        np.delete(matrix, column, axis=1), label_texts(matrix[:, column], where), layout, where
    )


def read_arrays(file: Any, request: Request) -> Found:
    """The patterns and the labels in an NPY or NPZ file."""
    arrays = load_numpy(file)
    if isinstance(arrays, np.ndarray):
        return read_matrix(arrays, request)
    name = _pick(arrays, _PATTERN_NAMES, [key for key in arrays if arrays[key].ndim == 2])
    if name is None:
        raise ValueError(
            f"it has no (M, N) array of patterns. It holds: {', '.join(arrays) or 'nothing'}."
        )
    patterns, key = arrays.pop(name), request.label_column
    if request.labeled and key is None:
        key = _pick(arrays, _LABEL_NAMES, [key for key in arrays if arrays[key].ndim == 1])
    if not (request.labeled and isinstance(key, str) and key in arrays):
        return read_matrix(patterns, request)
    labels, where = arrays[key], f"the array {key!r}"
    if request.like is None and labels.shape == patterns.shape[:1] and np.all(labels == 1):
        return Found(patterns, None, Layout())  # patterns that are already signed
    return Found(patterns, label_texts(labels, where), Layout(None, key), where)
