"""Data that is already in memory: arrays, pandas frames and SciPy sparse matrices."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from jaxsl.io.memory import require_memory
from jaxsl.io.reading.arrays import read_matrix
from jaxsl.io.reading.delimited import LABEL_NAMES
from jaxsl.io.reading.request import Found, Request
from jaxsl.models.layout import Layout


def _label_of(names: list[str], request: Request) -> int | None:
    wanted = request.label_column
    if request.like is not None:
        return request.label_like_training(names, len(names))
    if wanted is None:
        found = [k for k, name in enumerate(names) if name.lower() in LABEL_NAMES]
        return found[0] if request.labeled and len(found) == 1 else None
    if str(wanted) in names:
        return names.index(str(wanted))
    if isinstance(wanted, int) and -len(names) <= wanted < len(names):
        return wanted % len(names)
    raise ValueError(
        f"there is no label column {wanted!r}. Its columns are {', '.join(names[:20])}."
    )


def _read_frame(frame: Any, request: Request) -> Found:
    names = [str(name) for name in frame.columns]
    label = _label_of(names, request)
    features = [k for k in range(len(names)) if k != label]
    patterns = np.empty((len(frame), len(features)))
    for place, k in enumerate(features):
        try:
            patterns[:, place] = frame.iloc[:, k].to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError):
            raise ValueError(
                f"the column {names[k]!r} is not numeric. For labels, give label_column."
            ) from None
    for row, place in np.argwhere(~np.isfinite(patterns))[:1]:
        raise ValueError(
            f"row {frame.index[row]}, column {names[features[place]]!r} is NaN or infinite."
        )
    layout = Layout(tuple(names[k] for k in features))
    if label is None:
        found = read_matrix(patterns, request._replace(label_column=None))  # refuses hidden labels
        return found._replace(layout=layout)
    if frame.iloc[:, label].isna().any():
        raise ValueError(f"the column {names[label]!r} has missing labels.")
    layout = dataclasses.replace(layout, label_column=names[label], label_position=label)
    return Found(
        patterns, frame.iloc[:, label].astype(str).tolist(), layout, f"the column {names[label]!r}"
    )


def read_object(source: Any, request: Request) -> Found:
    """The patterns in a frame, a sparse matrix, or anything that NumPy takes as an array."""
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return _read_frame(source, request)
    if sparse.issparse(source):
        require_memory(
            8 * np.prod(source.shape, dtype=float), f"A dense matrix of shape {source.shape}"
        )
        source = source.toarray()
    matrix = np.asarray(source)
    return read_matrix(matrix[None] if matrix.ndim == 1 and request.like else matrix, request)
