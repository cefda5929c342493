"""What is wrong with the data itself, where a run fails on it."""

from collections.abc import Iterator

import numpy as np

from jaxsl.models.factor import Factor, allows, is_hard
from jaxsl.models.instance import Instance, offsets_of, row_blocks

# Two rows are parallel if the ratios of their entries agree to this share.
_PARALLEL = 1e-14
_SHOWN = 5


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more


def _opposite(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one row is a negative multiple of the other, entry by entry."""
    largest = np.argmax(np.abs(first))
    ratio = second[largest] / first[largest]
    return ratio < 0 and np.allclose(ratio * first, second, rtol=_PARALLEL, atol=0)


def _contradictions(patterns: np.ndarray, labels: np.ndarray) -> list[tuple[int, int]]:
    """Parallel rows have images on one line through 0, and contradictory ones on its two sides."""
    sizes = np.max([np.abs(patterns[rows], dtype=float).max(0) for rows in row_blocks(patterns)], 0)
    probes = np.random.default_rng(0).standard_normal((len(sizes), 2))
    probes /= np.where(sizes > 0, sizes, 1)[:, None]
    images = np.concatenate([patterns[rows] @ probes for rows in row_blocks(patterns)])
    rows = np.flatnonzero(images.any(axis=1))
    angles = np.arctan2(*(images[rows] * labels[rows, None]).T)
    order = np.argsort(angles % np.pi)
    across = np.flatnonzero(np.abs(np.abs(np.diff(angles[order])) - np.pi) < 1e-9)
    pairs = (np.sort(rows[order[k : k + 2]]) for k in across)
    return sorted((a, b) for a, b in pairs if _opposite(*patterns[[a, b]] * labels[[a, b], None]))


def faulty_rows(instance: Instance, factor: Factor) -> Iterator[str]:
    """Name the rows that are all zero, and the pairs that ask for opposite things.

    Under a soft factor both are normal.
    """
    if not is_hard(factor):
        return
    patterns, labels = np.asarray(instance.patterns), np.asarray(instance.labels, np.float64)
    empty, met = ~patterns.any(axis=1), allows(factor, -offsets_of(instance))
    for rows, effect in ((met, "they constrain nothing"), (~met, "no weights can satisfy them")):
        if zero := [str(row) for row in np.flatnonzero(empty & rows)]:
            where = "At stability 0" if instance.offsets is None else "With their offsets"
            yield f"All-zero patterns (rows from 0): {_listed(zero)}. {where}, {effect}."
    if endless := [str(row) for row in np.flatnonzero(np.isinf(offsets_of(instance)) & ~met)]:
        yield f"Infinite offsets (rows from 0): {_listed(endless)}. No weights can satisfy them."
    # Under a negative margin, or with offsets, opposite patterns can both be met.
    strict = instance.offsets is None and not factor.per_row and factor.is_error(np.array(-1e-9))
    if strict and (pairs := _contradictions(patterns, labels)):
        shown = _listed([f"{a} and {b}" for a, b in pairs])
        yield f"Contradictory patterns (rows from 0): {shown}. No weights classify both of a pair."
