"""What is wrong with the data itself, where a run fails on it.

The reasons not to trust a run, gathered from its data and from each of its stages.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxsl.models.declared import has_atoms
from jaxsl.models.factor import Factor, allows, hull, is_hard
from jaxsl.models.instance import Instance, offsets_of, row_blocks
from jaxsl.patterns.separation import is_polytope, separable
from jaxsl.run.report import exact_moves
from jaxsl.run.report.findings import ALLOW_ERRORS, Findings
from jaxsl.run.report.localization import of_localization
from jaxsl.stage import Stage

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


# By a stage's family.
_WARNINGS: dict[str, Callable[[Any, Findings], Iterator[str]]] = {
    "localization": of_localization,
    "anneal": exact_moves.of_annealing,
    "sphere": exact_moves.of_sphere,
    "whitened": exact_moves.of_whitened,
    "single": exact_moves.of_single_weights,
    "slab": exact_moves.of_single_weights,
    "independent": exact_moves.of_independent,
    "gibbs": exact_moves.of_single_weights,
}

# With a smaller share of the chains ok, it is asked whether there is any volume.
_FEW_OK = 0.1


def _why_none(findings: Findings) -> str:
    if is_polytope(findings.model, findings.instance):
        return (
            "the polytope of the constraints is empty, or has no volume, as a weighted sum of them "
            "proves. So no weight vector separates these patterns within the prior's support"
        )
    margin = float(hull(findings.model.factor)[0])
    return (
        "no weight vector separates these patterns"
        + (f" with a margin of {margin:g}" if margin else "")
        + ", as a weighted sum of them proves, so they are beyond capacity"
    )


def _of_any_stage(_: Stage, findings: Findings) -> Iterator[str]:
    if not findings.ok.all():
        yield f"{findings.failed}."
    if not (findings.corrected or findings.converged[findings.ok].all()):
        yield "Not every chain converged. The ok samples are valid, but may be biased."


def _may_be_on_walls(findings: Findings) -> bool:
    """Between opposite walls there is no volume, and yet rounding can put a few chains there."""
    prior = findings.model.prior
    return bool(findings.ok.mean() < _FEW_OK) and not (prior.discrete or has_atoms(prior))


def gather_warnings(findings: Findings) -> Iterator[str]:
    """Every warning that applies, the gravest first."""
    yield from faulty_rows(findings.instance, findings.model.factor)
    if not findings.ok.any():
        findings = dataclasses.replace(
            findings, separable=separable(findings.model, findings.instance)
        )
    elif _may_be_on_walls(findings) and separable(findings.model, findings.instance) is False:
        findings = dataclasses.replace(findings, separable=False)
    if findings.separable is False:
        yield f"{findings.failed}: {_why_none(findings)}. {findings.for_a_table}{ALLOW_ERRORS}"
    for stage in reversed(findings.stages.values()):
        yield from _WARNINGS.get(stage.family, _of_any_stage)(stage, findings)
        if not stage.needs_start:  # so it owes nothing to those before it
            return
        findings = dataclasses.replace(findings, corrected=findings.exact)
