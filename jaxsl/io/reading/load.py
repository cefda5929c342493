"""`load_instance`: one entry for every kind of data."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxsl.io.files import NUMPY_MARKS, as_text, content_of, is_verbatim, load_numpy
from jaxsl.io.reading.cells import are_amounts, missing_labels, to_numbers, to_signs
from jaxsl.io.reading.columns import split_columns
from jaxsl.io.reading.delimited import read_delimited
from jaxsl.io.reading.formats import (
    is_libsvm,
    read_arff,
    read_arrays,
    read_binary,
    read_libsvm,
    read_object,
)
from jaxsl.io.reading.table import Contents, Reading, Sheet
from jaxsl.models.instance import Instance
from jaxsl.models.layout import Layout

_MOST_SKIPPED = 1_000_000


def _table(source: Any, request: Reading) -> Sheet:
    if not isinstance(source, str | os.PathLike):
        return read_object(source, request)
    content, file = content_of(Path(source).expanduser())
    if table := read_binary(content, request):
        return table
    if content.startswith(NUMPY_MARKS):
        arrays = load_numpy(io.BytesIO(content))
        return (read_arrays if isinstance(arrays, dict) else read_object)(arrays, request)
    text = as_text(content, request.encoding)
    file, content = file if not request.encoding and is_verbatim(content, text) else None, b""
    if table := read_arff(text, request):
        return table
    if request.separator is None and is_libsvm(text, request):
        return read_libsvm(text, request)
    return read_delimited(text, request, file)


def _checked(request: Reading) -> Reading:
    """Return the request with its shorthands spelled out, or refuse it."""
    if request.decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {request.decimal!r}.')
    names: Any = {"tab": "\t", "\\t": "\t", "space": " "}
    separator = names.get(request.separator, request.separator)
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\n\r'):
        raise ValueError(f"the separator must be one character, or tab, not {separator!r}.")
    if request.missing not in (None, "drop", "mean"):
        raise ValueError(f'missing must be "drop" or "mean", not {request.missing!r}.')
    if not 0 <= request.skip <= _MOST_SKIPPED:
        raise ValueError(f"skip must be from 0 to {_MOST_SKIPPED:,} lines, not {request.skip}.")
    lists: dict[str, Any] = {x: getattr(request, x) for x in ("drop", "categories", "keep")}
    lists = {name: [x] if isinstance(x, str | int) else x for name, x in lists.items()}
    return request._replace(separator=separator, **lists)


def _read(source: Any, request: Reading, given: Any = None) -> Contents:
    """Return the contents of a source, with labels as ±1. In new data, a missing one is NaN."""
    request = _checked(request)
    found = split_columns(_table(source, request), request, given)
    labels, layout, like = found.answers, found.layout, request.like
    if labels is None or layout.order:
        return found
    if request.targets is not False or request.high_column is not None:
        numbers = to_numbers(labels, request.decimal or ".")
        if request.targets or request.high_column is not None or are_amounts(numbers):
            return found._replace(answers=numbers)
    where = "labels" if given is not None else f"the column {layout.label_column!r}"
    if like is None:
        signs, classes = to_signs(labels, where)
        return found._replace(answers=signs, layout=dataclasses.replace(layout, classes=classes))
    labels, classes = np.ravel(labels), like.classes or ("-1", "1")
    signs, known = np.full(len(labels), np.nan), ~missing_labels(labels, classes)
    signs[known] = to_signs(labels[known], where, classes)[0]
    return found._replace(answers=signs)


@contextlib.contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        name = source if isinstance(source, str | os.PathLike) else "The data"
        raise ValueError(f"{name}: {error}") from error


def read_table(
    source: Any, labels: Any = None, labeled: bool | Literal["required"] = True, **options: Any
) -> Contents:
    """Return a table as it is. The options are the fields of `Reading`."""
    request = Reading(labeled=labels is None and labeled, **options)
    if (request.label_column is not None) + (labels is not None) + (not labeled) > 1:
        raise ValueError("Give only one of a label column, labels, and that there are no labels.")
    if request.high_column is not None and request.label_column is None:
        raise ValueError("high_column (--high-column) needs the label_column that has the lows.")
    with _naming(source):
        found = _read(source, request, labels)
        if (request.targets or labeled == "required") and found.answers is None:
            raise ValueError("it has no targets. Give label_column (--label-column).")
        return found


def load_instance(
    source: Any, label_column: str | int | None = None, *, labels: Any = None,
    labeled: bool | Literal["required"] = True, decimal: str | None = None,
    separator: str | None = None,
    header: bool | None = None, encoding: str | None = None, drop: Sequence[str | int] = (),
    row_names: bool = True, center: bool = False, standardize: bool = False,
    normalize: bool = False, bias: bool = False, targets: bool | None = None,
    high_column: str | int | None = None, missing: str | None = None,
    categories: Sequence[str | int] = (), footer: int | None = None,
    keep: Sequence[str | int] | None = None, skip: int = 0, ignore_case: bool = False,
    order: Sequence[str] | None = None,
) -> Instance:  # fmt: skip
    """Read patterns, one a row, with targets, or with labels of two classes, of which the lesser
    number or word becomes −1.

    `.layout` on the result says what was decided, and `Result.predict` treats new data alike.

    Args:
        source: a file of delimited text, LIBSVM, NPY, NPZ, xlsx, Parquet, Stata or ARFF,
            compressed or not, told by its content; or an array, a frame or a sparse matrix.
        label_column: the name, or the index from 0, of the labels' column; in an NPZ file, the
            name of their array. By default it is found where the data leave no doubt.
        labels: the labels, if they are not in `source`.
        labeled: False if no column holds labels. Every pattern is then labelled +1. "required"
            if one must hold labels or targets, as for `fit`.
        decimal: "." or ",". This and the next three are for a text that leaves them in doubt.
        separator: one character. A space stands for any run of white space.
        header: whether the first row names the columns.
        encoding: as Python names it, if it is not UTF-8, UTF-16, UTF-32 or Windows-1250 to 1254.
        drop: the names, or indices from 0, of columns to leave out.
        row_names: False to keep, as a feature, a column that seems to name the rows.
        center: take each column's mean out.
        standardize: scale each column to a variance of 1. A constant one is left as it is.
        normalize: then scale each row to a mean square of 1.
        bias: then append a column of ones, whose weight is the perceptron's threshold.
        targets: whether the labels are numbers for a `Channel`. By default they are, if they have
            over ten values, or over two that are not all whole.
        high_column: for `Between`, the column of the highs. `label_column` then has the lows.
        missing: for cells that are empty, NA, ? and the like, which are otherwise refused: "drop"
            their rows, or fill them with the "mean". A row with no label is dropped under both.
        categories: columns in which every spelling is a level, be it a number or a word such as NA.
        footer: rows to leave out at the end. By default a row of totals is refused.
        keep: the only columns to take as features. By default, all that have no other role.
        skip: lines of a text file or a sheet to leave out at the start.
        ignore_case: levels that differ only in case are one. By default that is refused.
        order: the names of ordered classes, from the lowest. They become the targets 0, 1, ….
    """
    patterns, answers, layout, _ = read_table(
        source, labels, labeled, label_column=label_column, decimal=decimal, separator=separator,
        header=header, encoding=encoding, drop=drop, row_names=row_names, targets=targets,
        high_column=high_column, missing=missing, categories=categories, footer=footer, keep=keep,
        skip=skip, ignore_case=ignore_case, order=order,
    )  # fmt: skip
    with _naming(source):
        layout = layout.fitted(patterns, center, standardize, normalize, bias)
        given = {"targets" if layout.classes is None else "labels": answers}
        return Instance(layout.prepare(patterns), **given, layout=layout)


def read_like(source: Any, trained_on: Instance, roles: Any = None, **dialect: Any) -> Contents:
    """Return new patterns, read and prepared as an instance was, with any labels or targets.

    `roles` are the further columns that the new data must have.
    """
    like = trained_on.layout or Layout()
    amounts = trained_on.targets is not None
    width, missing = len(like.levels or ()) or trained_on.n - like.bias, like.fill and "mean"
    request = Reading(**dialect, targets=amounts, missing=missing or None, like=like, width=width)
    with _naming(source):
        if not isinstance(source, Instance):
            found = _read(source, request._replace(roles=roles))
            if found.answers is not None and len(found.answers) != len(found.patterns):
                raise ValueError(f"it has {len(found.patterns)} rows, but other labels.")
            return found._replace(patterns=Instance(like.prepare(found.patterns)).patterns)
        own = source.layout or Layout()
        signs = source.targets if amounts else np.asarray(source.labels)
        if own.preparation or own.levels:
            raise ValueError(
                "it is already prepared. Give raw data, to be prepared as in training."
            )
        if own.classes and like.classes and signs is not None:
            signs = to_signs(np.array(own.classes)[(signs > 0) * 1], "it", like.classes)[0]
        table = Sheet(np.asarray(source.patterns), own.columns, labels=())
        return Contents(like.prepare(split_columns(table, request).patterns), signs, own, {})
