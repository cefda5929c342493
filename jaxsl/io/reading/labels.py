"""Two classes, however they are written, as −1 and +1."""

from collections.abc import Sequence

import numpy as np

from jaxsl.io.reading.table import is_number


def _key(label: str) -> tuple[int, float, str]:
    """What makes two labels the same class, and orders them: 1 is 1.0, and Yes is yes."""
    return (
        (0, float(label.replace(",", ".")), "") if is_number(label) else (1, 0.0, label.casefold())
    )


def _shown(key: tuple[int, float, str]) -> str:
    return key[2] if key[0] else f"{key[1]:.12g}"


def to_signs(labels: Sequence[str], where: str) -> tuple[np.ndarray, tuple[str, str]]:
    """The labels as ±1, and the two classes. The lesser number or word becomes −1."""
    keys = {label: _key(label) for label in set(labels)}
    if any(np.isnan(key[1]) for key in keys.values()):
        raise ValueError(f"the labels in {where} hold NaN.")
    classes = sorted(set(keys.values()))
    if len(classes) != 2:
        shown = ", ".join(map(_shown, classes[:10])) + (", ..." if len(classes) > 10 else "")
        raise ValueError(
            f"the labels must be exactly two classes, but {where} holds {len(classes)}: {shown}."
        )
    sign_of = {label: 1.0 if key == classes[1] else -1.0 for label, key in keys.items()}
    signs = np.fromiter(map(sign_of.get, labels), float, len(labels))
    return signs, (_shown(classes[0]), _shown(classes[1]))


def to_known_signs(labels: Sequence[str], where: str, classes: tuple[str, str]) -> np.ndarray:
    """The labels as ±1, given the classes of a training set."""
    signs = {_shown(_key(classes[0])): -1.0, _shown(_key(classes[1])): 1.0}
    shown = {label: _shown(_key(label)) for label in set(labels)}
    for label in sorted(set(shown.values()) - signs.keys()):
        raise ValueError(
            f"{where} holds {label}, but the training classes are {' and '.join(classes)}."
        )
    return np.array([signs[shown[label]] for label in labels])
