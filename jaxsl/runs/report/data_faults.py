"""What is wrong with the data itself, where a run fails on it."""

from collections.abc import Iterator

import numpy as np
from scipy import optimize

from jaxsl.models.factor import Factor, allows, panels
from jaxsl.models.instance import Instance, row_blocks

# Separability is decided by a linear program, for data of up to this many entries.
_LINEAR_PROGRAM_ENTRIES, _LINEAR_PROGRAM_SECONDS = 300_000, 10.0
_SHOWN = 5


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more


def faulty_rows(instance: Instance, factor: Factor) -> Iterator[str]:
    """Name the rows that are all zero, and the pairs that ask for opposite things."""
    patterns, labels = np.asarray(instance.patterns), np.asarray(instance.labels)
    probes = np.random.default_rng(0).standard_normal((instance.n, 2))
    images = (
        np.concatenate([patterns[rows] @ probes for rows in row_blocks(patterns)]) * labels[:, None]
    )
    lengths = np.linalg.norm(images, axis=1)
    zero = [str(row) for row in np.flatnonzero(lengths == 0)]
    if zero:
        effect = (
            "they constrain nothing"
            if allows(factor, np.zeros(()))
            else "no weights can satisfy them"
        )
        yield f"All-zero patterns (rows from 0): {_listed(zero)}. At stability 0, {effect}."
    if not factor.is_error(np.array(-1e-9)):
        return  # the margin is negative, so opposite patterns can both be met

    # Parallel rows have images on one line through 0, and contradictory ones on its opposite sides.
    rows = np.flatnonzero(lengths > 0)
    angles = np.arctan2(images[rows, 1], images[rows, 0])
    order = np.argsort(angles % np.pi)
    pairs = []
    for k in np.flatnonzero(np.abs(np.abs(np.diff(angles[order])) - np.pi) < 1e-9):
        a, b = sorted(rows[order[k : k + 2]])
        first, second = (labels[row] * patterns[row].astype(float) / lengths[row] for row in (a, b))
        if np.allclose(first, -second):
            pairs.append((a, b))
    if pairs:
        shown = _listed([f"{a} and {b}" for a, b in sorted(pairs)])
        yield f"Contradictory patterns (rows from 0): {shown}. No weights classify both of a pair."


def separable(instance: Instance, factor: Factor) -> bool | None:
    """Whether some weights classify every pattern; None if that is beside the point or costly."""
    lower, *_, upper = panels(factor)
    if (
        lower is None
        or lower < 0
        or upper is not None
        or instance.m * instance.n > _LINEAR_PROGRAM_ENTRIES
    ):
        return None
    signed = np.asarray(instance.patterns, float) * np.asarray(instance.labels)[:, None]
    lengths = np.linalg.norm(signed, axis=1, keepdims=True)
    signed = (signed / np.maximum(lengths, 1e-300))[lengths[:, 0] > 0]
    options = {"time_limit": _LINEAR_PROGRAM_SECONDS}
    found = optimize.linprog(
        np.zeros(instance.n), -signed, -np.ones(len(signed)), bounds=(None, None), options=options
    )
    return {0: True, 2: False}.get(found.status)
