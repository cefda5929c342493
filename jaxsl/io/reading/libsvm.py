"""The sparse text format of LIBSVM: a label, and then index:value pairs."""

import re
import warnings

import numpy as np

from jaxsl.io.limits import check_shape
from jaxsl.io.reading.table import Reading, Sheet
from jaxsl.models.layout import Layout

_MORE_THAN_A_LABEL = re.compile(r"(?m)^(?![ \t]*+[^\s:,;|#]*+[ \t]*+(#|$)).+")
_START = re.compile(r"\s*([^\s:,;]+\s+)?(qid|\d+):[-+.\w]+(\s+\d+:|\s*(#|$))")
_ROW = re.compile(r"\s*([^\s:]++(?!:))?\s*(?:qid:\d+)?(.*)")
_PAIRS = re.compile(r"(\s*+\d++:[-+]?(\d++\.?\d*+|\.\d++)([eE][-+]?\d+)?(?!\S))*+", re.A)


def is_libsvm(text: str, request: Reading) -> bool:
    """By its first row with more than a label. If none has, by whether the training file was."""
    row = _MORE_THAN_A_LABEL.search(text)
    trained = request.like is not None and request.like.first_index is not None
    return bool(_START.match(row[0]) if row else trained and text.strip())


def _parse(row: int, line: str) -> tuple[str | None, np.ndarray]:
    label, pairs = _ROW.match(line).groups()  # type: ignore[union-attr]
    if bad := pairs[_PAIRS.match(pairs).end() :].split():  # type: ignore[union-attr]
        raise ValueError(f"row {row} holds {bad[0]!r}, which is not an index:finite number.")
    entries = np.array(pairs.replace(":", " ").split(), np.float64).reshape(-1, 2)
    if len(set(entries[:, 0].tolist())) < len(entries):
        raise ValueError(f"row {row} gives an index twice.")
    return label, entries


def read_libsvm(text: str, request: Reading) -> Sheet:
    """The rows as a dense table. New data keep the width and first index of the training file."""
    check_shape(text.count("\n"), 1)
    lines = (line.partition("#")[0].strip() for line in text.split("\n"))
    parsed = [_parse(row, line) for row, line in enumerate(lines, 1) if line] or [_parse(0, "")]
    labels, rows = zip(*parsed, strict=True)
    indices, values = np.concatenate(rows).T
    first, like = int(indices.min(initial=1)), request.like
    if like and first < (first := first if like.first_index is None else like.first_index):
        raise ValueError("it has the index 0, but the training file counted its columns from 1.")
    width = request.width + len(like.dropped) if like else indices.max(initial=1) + 1 - first
    check_shape(len(rows), width)
    if not (known := indices - first < width).all():
        shown = ", ".join(f"{index:.0f}" for index in np.unique(indices[~known])[:10])
        warnings.warn(f"The training data have no index {shown}, so it is left out.", stacklevel=6)
    numbers = np.zeros((len(rows), int(width)))
    owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    numbers[owners[known], indices[known].astype(int) - first] = values[known]
    if None in labels and any(labels):
        raise ValueError(f"its data row {labels.index(None) + 1} has no label.")
    layout = Layout(label_column=0 if any(labels) and request.labeled else None, first_index=first)
    return Sheet(numbers, layout=layout, labels=np.array(labels, object) if any(labels) else ())
