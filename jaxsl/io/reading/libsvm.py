"""The sparse text format of LIBSVM: a label, and then index:value pairs."""

import re
import warnings

import numpy as np

from jaxsl.io.memory import require_memory
from jaxsl.io.reading.request import Found, Request
from jaxsl.models.layout import Layout

_LINE = re.compile(r"\s*([^\s:,;]+\s+)?(qid:\d+\s+)?\d+:[-+.\w]+(\s+\d+:[-+.\w]+)*\s*(#.*)?")
_PAIRS = re.compile(r"(\d+:[^\s:]+\s*)*")


def looks_like_libsvm(lines: list[str]) -> bool:
    """Whether the first row that has more than a label is in this format."""
    rows = (
        line
        for line in lines
        if not line.lstrip().startswith("#") and (":" in line or len(line.split(None, 1)) > 1)
    )
    return _LINE.fullmatch(next(rows, "")) is not None


def _parse(row: int, line: str) -> tuple[str | None, np.ndarray]:
    first, *rest = line.split(None, 1)
    label, pairs = (None, line) if ":" in first else (first, "".join(rest))
    pairs = re.sub(r"^qid:\d+\s*", "", pairs)
    try:
        if not _PAIRS.fullmatch(pairs):
            raise ValueError
        entries = np.array(pairs.replace(":", " ").split(), np.float64).reshape(-1, 2)
    except ValueError:
        bad = next((p for p in pairs.split() if not re.fullmatch(r"\d+:[-+.\deE]+", p)), pairs)
        raise ValueError(f"row {row} holds {bad!r}, which is not index:value.") from None
    if not np.isfinite(entries).all():
        column = entries[~np.isfinite(entries[:, 1]), 0][0]
        raise ValueError(f"row {row}, column {column:.0f} is NaN or infinite.")
    if len(np.unique(entries[:, 0])) < len(entries):
        raise ValueError(f"row {row} gives an index twice.")
    return label, entries


def read_libsvm(lines: list[str], request: Request) -> Found:
    """The rows as a dense matrix. Later files keep the width and the first index of the first."""
    texts = ((row, line.partition("#")[0].strip()) for row, line in enumerate(lines, 1))
    labels, rows = zip(*(_parse(row, line) for row, line in texts if line), strict=True)
    entries = np.concatenate(rows)
    indices = entries[:, 0].astype(np.int64)
    first = None if request.like is None else request.like.first_index
    if first is None:
        first = min(int(indices.min()), 1)
    if indices.min() < first:
        raise ValueError("it has the index 0, but the training file counted its columns from 1.")
    width = request.width if request.like else int(indices.max()) + 1 - first
    require_memory(8 * len(rows) * width, f"A dense matrix of {len(rows)} by {width}")
    known = indices - first < width
    if not known.all():
        warnings.warn(
            f"{np.sum(~known)} entries in columns that the training data lack were left out.",
            stacklevel=2,
        )
    patterns = np.zeros((len(rows), width))
    owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    patterns[owners[known], indices[known] - first] = entries[known, 1]
    if None in labels and any(labels):
        raise ValueError(f"its data row {labels.index(None) + 1} has no label.")
    found = list(labels) if request.labeled and any(labels) else None
    return Found(patterns, found, Layout(label_column=0 if found else None, first_index=first))
