"""Two classes, however they are written, as −1 and +1; or numbers, as targets."""

import unicodedata
from typing import Any

import numpy as np

from jaxsl.io.reading.table import MISSING, NUMBER, as_number

# These can be classes beside another word, as "none" is beside "some", but not beside a number.
VAGUE = ("none", "-", "--", ".", "missing", "unknown")
# Whole numbers with up to so many values may be classes, and are targets only if that is said.
_MOST_CLASSES = 10


def folded(text: Any) -> str:
    """Without its case, and with one spelling of each accent."""
    return unicodedata.normalize("NFC", str(text).strip()).casefold()


def class_key(label: Any) -> tuple[int, Any]:
    """What makes two labels one class, and orders the classes: 1 is 1.0, and Yes is yes."""
    text = folded(label)
    is_number = NUMBER.fullmatch(text) and "nan" not in text
    return (0, float(f"{float(text.replace(',', '.')):.15g}")) if is_number else (1, text)


def distinct(labels: np.ndarray) -> dict[tuple[int, Any], str]:
    """Each class, as it was first written."""
    cells = np.unique(labels) if labels.dtype.kind == "f" else dict.fromkeys(labels.tolist())
    spelled = [str(x).removesuffix("" if isinstance(x, str) else ".0") for x in cells]
    return {class_key(label): label for label in reversed(spelled)}


def missing_labels(labels: np.ndarray, known: Any = None) -> np.ndarray:
    """Which rows have no label. The `known` classes are all labels."""
    if labels.dtype.kind == "f":
        return np.isnan(labels)
    classes = {key for key in distinct(labels) if key[1] not in set(MISSING) - set(VAGUE)}
    beside_word = len(classes) == 2 and all(is_word for is_word, _ in classes)
    words = set(MISSING) - set(VAGUE) if beside_word else {*MISSING, *VAGUE}
    words -= set(map(folded, known or ()))
    absent = {x for x in set(labels.tolist()) if x is None or folded(x) in words}
    return (
        np.array([x in absent for x in labels.tolist()]) if absent else np.zeros(len(labels), bool)
    )


def are_amounts(values: np.ndarray) -> bool:
    """Whether numbers leave no doubt that they are targets, and not the names of classes."""
    found = np.unique(values)
    many = len(found) > (_MOST_CLASSES if (found == np.round(found)).all() else 2)
    return many and bool(np.isfinite(found).all())


def to_numbers(labels: Any, decimal: str) -> np.ndarray:
    """With NaN for what is none."""
    cells = np.asarray(labels)
    if cells.dtype.kind in "fiub":
        return cells.astype(float)
    written = cells.ravel().tolist()
    values = {cell: as_number(cell, decimal) for cell in set(written)}
    numbers = [values[cell] for cell in written]
    return np.reshape(numbers, cells.shape)


def to_signs(labels: Any, where: str, known: Any = None) -> tuple[np.ndarray, tuple[str, str]]:
    """The labels as ±1, and the classes: those `known`, or with the lesser as −1."""
    labels = np.asarray(labels)
    if labels.ndim != 1 and not (labels.ndim == 2 and 1 in labels.shape):
        raise ValueError(f"{where} have shape {labels.shape}, not (M,).")
    labels = labels.ravel().astype(str) if labels.dtype.kind == "S" else labels.ravel()
    for row in np.flatnonzero(missing_labels(labels, known)):
        raise ValueError(f"row {row + 1} has no label: {where} holds {str(labels[row])!r} there.")
    numeric = labels.dtype.kind == "f"
    cells = np.unique(labels) if numeric else np.array([*dict.fromkeys(labels.tolist())], object)
    found = distinct(cells.astype(str) if numeric else cells)
    classes = known or [found[key] for key in sorted(found)]
    if len(classes) != 2 or found.keys() - set(map(class_key, classes)):
        shown = ", ".join(found[key] for key in sorted(found)[:10]) + ", ..." * (len(found) > 10)
        wanted = f"the training classes, {' and '.join(known)}" if known else "exactly two classes"
        raise ValueError(
            f"the labels must be {wanted}, but {where} holds {len(found)}: {shown}. For other "
            "labels give --label-column, and to leave a column out give --drop. To take numbers as "
            "targets, give targets=True (--channel)."
        )
    positive = cells[np.array([class_key(cell) == class_key(classes[1]) for cell in cells], bool)]
    return np.where(np.isin(labels, positive), 1.0, -1.0), (classes[0], classes[1])
