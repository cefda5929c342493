"""The reasons not to trust a run, gathered from its data and from each of its stages.

The warnings about SL are in `localization.py`. Advice names both an argument and its flag.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxsl.mcmc.stages import ExactMoves
from jaxsl.mcmc.whitening import COARSE
from jaxsl.models.instance import Instance, offsets_of, row_blocks
from jaxsl.models.likelihood import Factor, allows, holes, hull, is_hard
from jaxsl.models.mass import log_mass_of_zero
from jaxsl.models.prior import has_atoms
from jaxsl.patterns.separation import is_polytope, separable
from jaxsl.run.record import ReportView
from jaxsl.run.report.localization import ALLOW_ERRORS, missed_modes, of_localization
from jaxsl.stage import Stage

# Two rows are parallel if the ratios of their entries agree to this relative tolerance.
_PARALLEL = 1e-14
# A warning lists at most this many rows.
_SHOWN = 5

_USE_FIT = (
    "For classes that overlap, use jaxsl.fit (jaxsl fit FILE), which is logistic regression. "
)
_STANDARDIZE = (
    "Load the table with center=True, standardize=True and bias=True "
    "(--center --standardize --bias)."
)
_RECENTRE = "Choose coordinates in which the polytope is wide beside its distance from 0."
_NARROW = "Narrow the prior, with a smaller scale: --scale 1"

# If a smaller fraction of the chains is ok, the report asks whether there is any volume at all.
_FEW_OK = 0.1
_HOLES = (
    "Exact moves seldom cross the holes of a factor's support. On independent patterns, SL alone "
    'does not need to: use method="amp" with refine=0 (--method amp --refine 0).'
)


def _listed(items: list[str]) -> str:
    """Return the first few items with commas between, and the number of the others."""
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more


def _opposite(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether one row is a negative multiple of the other, entry by entry."""
    largest = np.argmax(np.abs(first))
    ratio = second[largest] / first[largest]
    return ratio < 0 and np.allclose(ratio * first, second, rtol=_PARALLEL, atol=0)


def _contradictions(patterns: np.ndarray, labels: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of rows that, times their labels, point in opposite directions.

    The rows are projected on a random plane. Parallel rows then lie on one line through 0, and
    contradictory ones on its two sides, so sorting by angle makes them neighbours.
    """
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


def faulty_rows(instance: Instance, factor: Factor, linear: bool = True) -> Iterator[str]:
    """Yield warnings that name the all-zero rows, and the pairs that ask for opposite things.

    Under a soft factor both are normal, and there is no warning. Only a `linear` output is sure
    to be the opposite on opposite patterns.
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
    if linear and strict and (pairs := _contradictions(patterns, labels)):
        shown = _listed([f"{a} and {b}" for a, b in pairs])
        yield f"Contradictory patterns (rows from 0): {shown}. No weights classify both of a pair."


def _advice_if_too_thin(run: ReportView) -> str:
    """Return the advice for a measure that is too thin for float32."""
    layout = run.instance.layout
    if layout and layout.scale is not None and (layout.center is not None or not layout.bias):
        return _NARROW
    return _STANDARDIZE if run.instance.offsets is None else _RECENTRE


def _too_thin(run: ReportView) -> str:
    """Return the warning for a measure that float32 can hardly resolve."""
    return (
        "The measure is nearly as thin as the rounding of float32 weights, so the samples may be "
        f"biased. {_advice_if_too_thin(run)}"
    )


def _title(stage: ExactMoves) -> str:
    return "HMC" if stage.geometry in ("sphere", "whitened", "blocks", "softmax") else "MCMC"


def mixing_row(stage: ExactMoves, run: ReportView) -> tuple[str, str]:
    """Return the title and the text of the summary's line about exact moves."""
    ess, rhat, acceptance = (run.figure(name) for name in ("ess", "rhat", "acceptance"))
    parts = [f"{stage.geometry} geometry"]
    parts += [] if math.isnan(ess) else [f"ESS {ess:.0f}"]
    parts += [f"R-hat {rhat:.3f}"] if math.isfinite(rhat) else []
    parts += [] if math.isnan(acceptance) else [f"{acceptance:.0%} accepted"]
    return _title(stage), ", ".join(parts)


def _unmixed(stage: ExactMoves, run: ReportView) -> str:
    """Return the sentences that say that exact moves did not mix."""
    rhat = run.figure("rhat")
    sign = f"R-hat is {rhat:.3g}" if math.isfinite(rhat) else "no chain moved"
    return f"{_title(stage)} did not mix in {run.moves} moves: {sign}. The samples may be biased."


def _longer(stage: ExactMoves, run: ReportView) -> str:
    """Return the advice to raise the budget."""
    budget = 8 * max(stage.budget, run.moves)
    return f"Give it longer, with budget={budget} (--budget {budget})."


def _of_sphere(stage: ExactMoves, run: ReportView) -> Iterator[str]:
    advice = _HOLES if holes(run.model.factor) else 'Use geometry="whitened" (--geometry whitened).'
    if not math.isnan(run.figure("rhat")) and not run.converged[run.ok].all():
        yield f"{_unmixed(stage, run)} {advice}"


def _of_whitened(stage: ExactMoves, run: ReportView) -> Iterator[str]:
    if run.separable:
        yield (
            f"{run.failed}, although there are solutions: they are too thin for weights in "
            f"float32. {_advice_if_too_thin(run)} {ALLOW_ERRORS}"
        )
    elif holes(run.model.factor) and not run.ok.all():
        yield f"{run.failed}: {_title(stage)} found no solution, but there may be many. {_HOLES}"
    elif run.separable is None and not run.ok.all():
        yield (
            f"{run.failed}: {_title(stage)} found no weights that meet every constraint. They are "
            f"probably beyond capacity. {_advice_for_a_table(run)}{ALLOW_ERRORS}"
        )
    if run.converged[run.ok].all():
        return
    if not run.figure("coarseness") < COARSE:
        yield _too_thin(run)
    elif run.figure("acceptance") < 0.2:
        yield (
            f"{_unmixed(stage, run)} It accepted only {run.figure('acceptance'):.0%} of its moves, "
            "so more would not help. The model is too steep: soften it."
        )
    else:
        yield (
            f"{_unmixed(stage, run)} {_longer(stage, run)} If R-hat does not fall, the measure has "
            "separate pieces."
        )


def _of_independent(_: Stage, run: ReportView) -> Iterator[str]:
    if not run.figure("coarseness") < COARSE:
        yield _too_thin(run)
    elif not run.converged.all():
        yield (
            "The measure is too far from a Gaussian for independent proposals, so the samples may "
            'be biased. Use geometry="whitened" (--geometry whitened).'
        )


def _of_single_weights(stage: ExactMoves, run: ReportView) -> Iterator[str]:
    if not run.ok.all() and run.separable is not False:
        yield (
            f"{run.failed}: moves of single weights found no solution for them. The patterns may "
            f"be beyond capacity. {ALLOW_ERRORS}"
        )
    # w = 0 may meet every constraint, outweigh all other solutions, and lie far from them.
    zeros = ~run.weights[run.ok].any(axis=1)
    if 2 * zeros.sum() > len(zeros) and log_mass_of_zero(run.model, run.instance) > -math.inf:
        yield (
            f"{zeros.sum()} of the samples are w = 0, which meets every constraint and classifies "
            "nothing. To leave it out, give a positive margin or use Logistic() "
            "(--factor logistic)."
        )
    if not run.converged[run.ok].all():
        unmixed = _unmixed(stage, run)
        if math.isnan(run.figure("rhat")):
            unmixed = "Too few chains have a solution to tell whether they have mixed."
        yield (
            f"{unmixed} {_longer(stage, run)} If R-hat does not fall, single weights cannot move "
            "between the solutions."
        )


def _of_blocks(stage: ExactMoves, run: ReportView) -> Iterator[str]:
    if not run.ok.all():
        yield f"{run.failed}: HMC found no solution for them. {_longer(stage, run)} {ALLOW_ERRORS}"
    if not run.converged[run.ok].all():
        yield (
            f"{_unmixed(stage, run)} {_longer(stage, run)} If R-hat does not fall, the solutions "
            "lie in separate pieces. On independent patterns, SL alone does not need to cross "
            'between those: use method="amp" with refine=0 (--method amp --refine 0).'
        )


def _of_annealing(_: Stage, run: ReportView) -> Iterator[str]:
    if not run.ok.all() and run.separable is not False:
        yield (
            f"{(~run.ok).sum()} of {len(run.ok)} chains froze before they met every constraint. A "
            "higher effort anneals more slowly."
        )
    if run.ok.any() and not run.converged.any():
        yield (
            "The chains did not mix in their sweeps at the target measure. The ok samples are "
            "valid, but may be biased."
        )


def _advice_for_a_table(run: ReportView) -> str:
    """Return the advice for inseparable labels if they were read from a table, and else nothing."""
    return _USE_FIT if run.instance.layout and run.instance.layout.classes else ""


# Each family of stages has its own warnings.
_WARNINGS: dict[str, Callable[..., Iterator[str]]] = {
    "localization": of_localization,
    "anneal": _of_annealing,
    "sphere": _of_sphere,
    "whitened": _of_whitened,
    "softmax": _of_whitened,
    "single": _of_single_weights,
    "blocks": _of_blocks,
    "slab": _of_single_weights,
    "independent": _of_independent,
    "gibbs": _of_single_weights,
}


def _why_none(run: ReportView) -> str:
    """Return why an instance that is proved to have no solution has none."""
    if is_polytope(run.model, run.instance):
        return (
            "the polytope of the constraints is empty, or has no volume, as a weighted sum of them "
            "proves. So no weight vector separates these patterns within the prior's support"
        )
    margin = float(hull(run.model.factor)[0])
    return (
        "no weight vector separates these patterns"
        + (f" with a margin of {margin:g}" if margin else "")
        + ", as a weighted sum of them proves, so they are beyond capacity"
    )


def _of_any_stage(_: Stage, run: ReportView) -> Iterator[str]:
    """Yield the warnings about a stage that has none of its own."""
    if not run.ok.all():
        yield f"{run.failed}."
    if not (run.corrected or run.converged[run.ok].all()):
        yield "Not every chain converged. The ok samples are valid, but may be biased."


def _may_be_on_walls(run: ReportView) -> bool:
    """Return whether so few chains are ok that there may be no volume.

    Between opposite walls there is none, and yet rounding can put a few chains there.
    """
    prior = run.model.prior
    return bool(run.ok.mean() < _FEW_OK) and not (prior.discrete or has_atoms(prior))


def gather_warnings(run: ReportView) -> Iterator[str]:
    """Yield every warning that applies to a run, the gravest first."""
    yield from faulty_rows(run.instance, run.model.factor, run.model.network is None)
    if not run.ok.any() or _may_be_on_walls(run):
        run = dataclasses.replace(run, separable=separable(run.model, run.instance))
    if run.separable is False:
        yield f"{run.failed}: {_why_none(run)}. {_advice_for_a_table(run)}{ALLOW_ERRORS}"
    yield from missed_modes(run)
    for stage in reversed([*run.stages.values()]):
        yield from _WARNINGS.get(stage.family, _of_any_stage)(stage, run)
        if not stage.needs_start:  # It then owes nothing to the stages before it.
            return
        run = dataclasses.replace(run, corrected=run.exact)
