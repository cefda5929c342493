"""Patterns and labels from NPY and NPZ files. Nothing is ever unpickled."""

import zipfile
import zlib
from typing import Any

import numpy as np

from jaxsl.io.delimited import refuse_hidden_labels
from jaxsl.io.labels import to_signs
from jaxsl.models.layout import Layout

NUMPY_MARKS = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")
_PATTERN_NAMES = ("patterns", "x", "data", "features")
_LABEL_NAMES = ("labels", "y", "label", "target")


def load_numpy(file: Any) -> np.ndarray | dict[str, np.ndarray]:
    """The array of an NPY file, or all the arrays of an NPZ file."""
    try:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise ValueError(
                "it holds Python objects, which would have to be unpickled. Save plain numbers."
            ) from error
        raise ValueError("it is not a NumPy file, or it is damaged or cut short.") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("it is a ZIP archive or a spreadsheet, not an NPZ file. Export it as CSV.")
    return arrays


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


def _signs(labels: np.ndarray, where: str) -> tuple[np.ndarray, tuple[str, str]]:
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    if labels.ndim != 1:
        raise ValueError(f"the labels in {where} have shape {labels.shape}, not (M,).")
    return to_signs(labels.astype(str).tolist(), where)


def _read_matrix(
    matrix: np.ndarray, label_column: str | int | None, labeled: bool
) -> tuple[np.ndarray, np.ndarray | None, Layout]:
    if matrix.ndim != 2 or matrix.size == 0 or not labeled:
        return matrix, None, Layout()
    if label_column is None:
        refuse_hidden_labels(matrix)
        return matrix, None, Layout()
    width = matrix.shape[1]
    if not (str(label_column).lstrip("-").isdigit() and -width <= int(label_column) < width):
        raise ValueError(
            f"there is no label column {label_column!r}. Give an index into its {width} columns."
        )
    column = int(label_column) % width
    labels, classes = _signs(matrix[:, column], f"column {column + 1}")
    return np.delete(matrix, column, axis=1), labels, Layout(None, column, classes)


def read_arrays(
    file: Any, label_column: str | int | None, labeled: bool
) -> tuple[np.ndarray, np.ndarray | None, Layout]:
    """The patterns, the labels as ±1 if there are any, and how they were found."""
    arrays = load_numpy(file)
    if isinstance(arrays, np.ndarray):
        return _read_matrix(arrays, label_column, labeled)
    name = _pick(arrays, _PATTERN_NAMES, [key for key in arrays if arrays[key].ndim == 2])
    if name is None:
        raise ValueError(
            f"it has no (M, N) array of patterns. It holds: {', '.join(arrays) or 'nothing'}."
        )
    patterns = arrays.pop(name)
    key = label_column
    if labeled and key is None:
        key = _pick(arrays, _LABEL_NAMES, [key for key in arrays if arrays[key].ndim == 1])
    if not (labeled and isinstance(key, str) and key in arrays):
        return _read_matrix(patterns, label_column, labeled)
    if arrays[key].ndim == 1 and arrays[key].dtype.kind in "iuf" and (arrays[key] == 1).all():
        return patterns, arrays[key], Layout(None, key)  # patterns that are already signed
    labels, classes = _signs(arrays[key], f"the array {key!r}")
    return patterns, labels, Layout(None, key, classes)
