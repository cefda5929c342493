"""The reader's entry points: for an instance, for the table of a fit, and for new data."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxsl.io.files import as_text, content_of, is_verbatim
from jaxsl.io.reading.cells import are_amounts, missing_labels, to_numbers, to_signs
from jaxsl.io.reading.columns import split_columns
from jaxsl.io.reading.delimited import read_delimited
from jaxsl.io.reading.formats import (
    ARFF_START,
    is_libsvm,
    read_arff,
    read_binary,
    read_libsvm,
    read_object,
)
from jaxsl.io.reading.table import NO_LABELS, Contents, Reading, Sheet
from jaxsl.models.instance import Instance
from jaxsl.models.layout import Layout

_MOST_SKIPPED = 1_000_000
_SEPARATORS: dict[str | None, str] = {"tab": "\t", "\\t": "\t", "space": " "}


def load_instance(
    source: object, label_column: str | int | None = None, *, labels: ArrayLike | None = None,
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
    """Read an instance from a table that has one pattern in each row.

    The table may also hold targets, or labels of two classes. Of the two classes, the lesser number
    or word becomes −1. The instance's `.layout` says what the reader decided, and `Result.predict`
    treats new data alike.

    Args:
        source: a file, an array, a frame or a sparse matrix. A file may be delimited text, LIBSVM,
            NPY, NPZ, xlsx, Parquet, Stata or ARFF, and may be compressed. Its format is told from
            its content.
        label_column: the name, or the index from 0, of the column of labels. In an NPZ file it is
            the name of their array. By default it is found if the data leave no doubt.
        labels: the labels or targets, if they are not in `source`.
        labeled: False if no column holds labels. Every pattern is then labelled +1. It is
            "required" if a column must hold labels or targets, as for `fit`.
        decimal: the decimal mark, "." or ",". This argument and the next three are needed only if
            the text leaves them in doubt.
        separator: the character between the cells. A space stands for any run of white space.
        header: whether the first row names the columns.
        encoding: the text's encoding, as Python names it. UTF-8, UTF-16, UTF-32 and Windows-1250 to
            1254 are detected.
        drop: the names, or the indices from 0, of columns to leave out.
        row_names: False to keep a column that seems to name the rows as a feature.
        center: whether to subtract each column's mean.
        standardize: whether to scale each column to a variance of 1. A constant column is left as
            it is.
        normalize: whether to scale each row to a mean square of 1, after the two steps above.
        bias: whether to append a column of ones at the end. Its weight is the perceptron's
            threshold.
        targets: whether the labels are numbers for a `Channel`. By default they are if they take
            more than ten values, or more than two that are not all whole.
        high_column: for `Between`, the column of the highs. `label_column` then has the lows.
        missing: what to do with cells that are empty, NA, ? and the like, which are otherwise
            refused. "drop" leaves out their rows, and "mean" fills them with their column's mean.
            A row with no label is dropped under both.
        categories: columns in which every spelling is a level, be it a number or a word such as NA.
        footer: the number of rows to leave out at the end. By default a row of totals is refused.
        keep: the only columns to take as features. By default these are all the columns that have
            no other role.
        skip: the number of lines of a text file or a sheet to leave out at the start.
        ignore_case: whether levels that differ only in case are one level. By default such levels
            are refused.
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
        signs, amounts = (answers, None) if layout.classes else (None, answers)
        return Instance(layout.prepare(patterns), signs, targets=amounts, layout=layout)


def read_table(
    source: object,
    labels: ArrayLike | None = None,
    labeled: bool | Literal["required"] = True,
    **options: Any,
) -> Contents:
    """Read a table without centring or scaling it. The options are the fields of `Reading`."""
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


def read_like(
    source: object,
    trained_on: Instance,
    roles: Mapping[str, ArrayLike] | None = None,
    **dialect: Any,
) -> Contents:
    """Read new patterns, with any labels or targets, and prepare them as the training data were.

    `roles` names the columns of the offset and the exposure, if the new data must have them.
    `dialect` has the arguments of `load_instance` that say how the file is written.
    """
    like, has_targets = trained_on.layout or Layout(), trained_on.targets is not None
    width, missing = (
        len(like.levels or ()) or trained_on.n - like.bias,
        "mean" if like.fill else None,
    )
    request = Reading(**dialect, targets=has_targets, missing=missing, like=like, width=width)
    with _naming(source):
        if not isinstance(source, Instance):
            found = _read(source, request._replace(roles=roles))
            if found.answers is not None and len(found.answers) != (m := len(found.patterns)):
                raise ValueError(f"it has {m} rows, but there are {len(found.answers)} labels.")
            return found._replace(patterns=Instance(like.prepare(found.patterns)).patterns)
        own = source.layout or Layout()
        answers = source.targets if has_targets else np.asarray(source.labels)
        if own.preparation or own.levels:
            raise ValueError(
                "it is already prepared. Give raw data, to be prepared as in training."
            )
        if own.classes and like.classes and answers is not None:
            # The instance's −1 and +1 may stand for other classes than in training.
            answers = to_signs(np.where(answers > 0, *own.classes[::-1]), "it", like.classes)[0]
        table = Sheet(np.asarray(source.patterns), own.columns, labels=NO_LABELS)
        return Contents(like.prepare(split_columns(table, request).patterns), answers, own, {})


@contextlib.contextmanager
def _naming(source: object) -> Iterator[None]:
    """Put the source's name in front of the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        name = source if isinstance(source, str | os.PathLike) else "The data"
        raise ValueError(f"{name}: {error}") from error


def _read(source: object, request: Reading, given: ArrayLike | None = None) -> Contents:
    """Return the contents of a source, with labels as ±1. In new data, a missing label is NaN."""
    request = _checked(request)
    found = split_columns(_parse(source, request), request, given)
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


def _checked(request: Reading) -> Reading:
    """Check a request's arguments, and return it with its shorthands spelled out."""
    if request.decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {request.decimal!r}.')
    separator = _SEPARATORS.get(request.separator, request.separator)
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\n\r'):
        raise ValueError(f"the separator must be one character, or tab, not {separator!r}.")
    if request.missing not in (None, "drop", "mean"):
        raise ValueError(f'missing must be "drop" or "mean", not {request.missing!r}.')
    if not 0 <= request.skip <= _MOST_SKIPPED:
        raise ValueError(f"skip must be from 0 to {_MOST_SKIPPED:,} lines, not {request.skip}.")
    lists = {name: getattr(request, name) for name in ("drop", "categories", "keep")}
    lists = {name: [x] if isinstance(x, str | int) else x for name, x in lists.items()}
    return request._replace(separator=separator, **lists)


def _parse(source: object, request: Reading) -> Sheet:
    """Parse a source with the parser for its format."""
    if not isinstance(source, str | os.PathLike):
        return read_object(source, request)
    content, file = content_of(Path(source).expanduser())
    if table := read_binary(content, request):
        return table
    text = as_text(content, request.encoding)
    file = file if not request.encoding and is_verbatim(content, text) else None
    del content  # A large file's bytes need not stay in memory while it is parsed.
    if ARFF_START.match(text):
        return read_arff(text, request)
    if request.separator is None and is_libsvm(text, request):
        return read_libsvm(text, request)
    return read_delimited(text, request, file)
