"""`load_instance`: one entry for every kind of data."""

import contextlib
import dataclasses
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxsl.io.reading import bulk
from jaxsl.io.reading.arrays import NUMPY_MARKS, label_texts, read_arrays
from jaxsl.io.reading.delimited import read_table
from jaxsl.io.reading.frames import read_object
from jaxsl.io.reading.labels import to_known_signs, to_signs
from jaxsl.io.reading.libsvm import looks_like_libsvm, read_libsvm
from jaxsl.io.reading.request import Found, Request
from jaxsl.io.reading.table import find_table
from jaxsl.io.reading.text import split_lines, unpacked
from jaxsl.models.instance import Instance
from jaxsl.models.layout import Layout


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _read(source: Any, request: Request) -> Found:
    if not _is_path(source):
        return read_object(source, request)
    file = unpacked(Path(source).expanduser())
    if (len(file) if isinstance(file, bytes) else file.stat().st_size) >= bulk.LEAST_BYTES:
        with contextlib.suppress(ValueError):
            return bulk.read_bulk(file, request)
    content = file if isinstance(file, bytes) else file.read_bytes()
    if content.startswith(NUMPY_MARKS):
        return read_arrays(io.BytesIO(content), request)
    lines = split_lines(content)
    if looks_like_libsvm(lines):
        return read_libsvm(lines, request)
    return read_table(find_table(lines, request.label_name), request)


def _named(source: Any, error: ValueError) -> ValueError:
    return ValueError(f"{source if _is_path(source) else 'The data'}: {error}")


def _deviations(patterns: np.ndarray) -> tuple[float, ...]:
    varies = (patterns != patterns[0]).any(axis=0)  # a constant's deviation is not 0, but rounding
    return tuple(np.where(varies, patterns.std(axis=0, dtype=float), 1).tolist())


def load_instance(
    source: Any,
    label_column: str | int | None = None,
    *,
    labels: Any = None,
    labeled: bool = True,
    decimal: str | None = None,
    center: bool = False,
    standardize: bool = False,
    normalize: bool = False,
    bias: bool = False,
) -> Instance:
    """Read patterns, one a row, with labels of two classes. The lesser number or word becomes −1.

    `.layout` on the result says what was decided, and `Result.predict` treats new data alike.

    Args:
        source: a file of delimited text, LIBSVM, NPY or NPZ, gzipped or not, told by its content;
            or an array, a pandas frame or a SciPy sparse matrix.
        label_column: the name, or the index from 0, of the labels' column; in an NPZ file, the
            name of their array. By default it is found where the data leave no doubt.
        labels: the labels, if they are not in `source`.
        labeled: False to read every column as a feature, and label every pattern +1.
        decimal: "." or ",", for a file that leaves it in doubt.
        center: take each column's mean out.
        standardize: scale each column to a variance of 1. A constant one is left as it is.
        normalize: then scale each row to a mean square of 1.
        bias: then append a column of ones, whose weight is the perceptron's threshold.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    if (label_column is not None) + (labels is not None) + (not labeled) > 1:
        raise ValueError("Give only one of a label column, labels, and that there are no labels.")
    try:
        found = _read(source, Request(label_column, labeled and labels is None, decimal))
        if labels is not None:
            found = found._replace(labels=label_texts(np.asarray(labels), "labels"), where="labels")
        signs, classes = (
            (None, None) if found.labels is None else to_signs(found.labels, found.where)
        )
        raw = Instance(found.patterns, signs).patterns
        mean = tuple(map(float, np.asarray(raw).mean(axis=0, dtype=float))) if center else None
        layout = dataclasses.replace(
            found.layout,
            classes=classes,
            center=mean,
            scale=_deviations(np.asarray(raw)) if standardize else None,
            normalize=bool(normalize),
            bias=bool(bias),
        )
        return Instance(layout.prepare(raw), signs, layout=layout)
    except ValueError as error:
        raise _named(source, error) from error


def _aligned(found: Found, layout: Layout, width: int) -> np.ndarray:
    """The training data's columns, by name where both have names."""
    patterns, ours, theirs = (
        np.asarray(Instance(found.patterns).patterns),
        found.layout.columns,
        layout.columns,
    )
    if ours and theirs and ours != theirs and not all(map(str.isdigit, ours)):
        places = {name.casefold(): k for k, name in enumerate(ours)}
        missing = [name for name in theirs if name.casefold() not in places]
        if missing:
            raise ValueError(f"it lacks the training data's columns {', '.join(missing[:10])}.")
        return patterns[:, [places[name.casefold()] for name in theirs]]
    if patterns.shape[1] != width:
        raise ValueError(f"it has {patterns.shape[1]} features, and the training data had {width}.")
    return patterns


def read_like(source: Any, trained_on: Instance) -> tuple[np.ndarray, np.ndarray | None]:
    """New patterns, read and prepared as an instance was, and any labels as ±1."""
    layout = trained_on.layout or Layout()
    width = trained_on.n - layout.bias
    try:
        if isinstance(source, Instance):
            own = source.layout or Layout()
            if own.preparation:
                raise ValueError(
                    "it is already prepared. Give raw data, to be prepared like the training set."
                )
            names = own.classes and [
                own.classes[int(label > 0)] for label in np.asarray(source.labels)
            ]
            found, signs = (
                Found(source.patterns, names if layout.classes else None, own),
                np.asarray(source.labels),
            )
        else:
            found, signs = _read(source, Request(like=layout, width=width)), None
        if found.labels is not None:
            signs = to_known_signs(found.labels, found.where, layout.classes or ("-1", "1"))
        return layout.prepare(_aligned(found, layout, width)), signs
    except ValueError as error:
        raise _named(source, error) from error
