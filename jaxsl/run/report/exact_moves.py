"""The figures of exact moves and of annealing, and the reasons not to trust them, in words.

Whether log Z can be trusted, in words.
"""

import math
from collections.abc import Iterator

from jaxsl.mcmc.stages import ExactMoves
from jaxsl.mcmc.whitening import COARSE
from jaxsl.models.zero import log_mass_of_zero
from jaxsl.run.report.findings import ALLOW_ERRORS, Findings
from jaxsl.smc.population import Count, Doubt
from jaxsl.stage import Stage

_STANDARDIZE = (
    "Load the table with center=True, standardize=True and bias=True "
    "(--center --standardize --bias)."
)
_RECENTRE = "Choose coordinates in which the polytope is wide beside its distance from 0."
_NARROW = "Narrow the prior, with a smaller scale: --scale 1"


def _mend(run: Findings) -> str:
    """Return the advice for a measure that is too thin for float32."""
    layout = run.instance.layout
    if layout and layout.scale is not None and (layout.center is not None or not layout.bias):
        return _NARROW
    return _STANDARDIZE if run.instance.offsets is None else _RECENTRE


def _too_thin(run: Findings) -> str:
    return (
        "The measure is nearly as thin as the rounding of float32 weights, so the samples may be "
        f"biased. {_mend(run)}"
    )


def _title(stage: ExactMoves) -> str:
    return "HMC" if stage.geometry in ("sphere", "whitened") else "MCMC"


def mixing_row(stage: ExactMoves, run: Findings) -> tuple[str, str]:
    """The row of the summary, with its title."""
    ess, rhat, acceptance = (run.figure(name) for name in ("ess", "rhat", "acceptance"))
    parts = [f"{stage.geometry} geometry"]
    parts += [] if math.isnan(ess) else [f"ESS {ess:.0f}"]
    parts += [f"R-hat {rhat:.3f}"] if math.isfinite(rhat) else []
    parts += [] if math.isnan(acceptance) else [f"{acceptance:.0%} accepted"]
    return _title(stage), ", ".join(parts)


def _unmixed(stage: ExactMoves, run: Findings) -> str:
    rhat = run.figure("rhat")
    sign = f"R-hat is {rhat:.3g}" if math.isfinite(rhat) else "no chain moved"
    return f"{_title(stage)} did not mix in {run.moves} moves: {sign}. The samples may be biased."


def _longer(stage: ExactMoves, run: Findings) -> str:
    budget = 8 * max(stage.budget, run.moves)
    return f"Give it longer, with budget={budget} (--budget {budget})."


def of_sphere(stage: ExactMoves, run: Findings) -> Iterator[str]:
    advice = 'Use geometry="whitened" (--geometry whitened).'
    if not math.isnan(run.figure("rhat")) and not run.converged[run.ok].all():
        yield f"{_unmixed(stage, run)} {advice}"


def of_whitened(stage: ExactMoves, run: Findings) -> Iterator[str]:
    if run.separable:
        yield (
            f"{run.failed}, although there are solutions: they are too thin for weights in "
            f"float32. {_mend(run)} {ALLOW_ERRORS}"
        )
    elif run.separable is None and not run.ok.all():
        yield (
            f"{run.failed}: {_title(stage)} found no weights that meet every constraint. They are "
            f"probably beyond capacity. {run.for_a_table}{ALLOW_ERRORS}"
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


def of_independent(_: Stage, run: Findings) -> Iterator[str]:
    if not run.figure("coarseness") < COARSE:
        yield _too_thin(run)
    elif not run.converged.all():
        yield (
            "The measure is too far from a Gaussian for independent proposals, so the samples may "
            'be biased. Use geometry="whitened" (--geometry whitened).'
        )


def of_single_weights(stage: ExactMoves, run: Findings) -> Iterator[str]:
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


def of_annealing(_: Stage, run: Findings) -> Iterator[str]:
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


OF_VOLUME = "converged: a normal probability, one wall at a time"
NO_SOLUTIONS = "there are no solutions, as a weighted sum of the constraints proves, so Z is 0"
NONE_FOUND = "did not converge: a population found no solutions. There may be none"
_UNMIXED = "the moves did not mix"
_DOUBTS = {
    Doubt.SCATTERED: f"{_UNMIXED}: independent populations disagree far beyond their errors",
    Doubt.CORRELATED: f"{_UNMIXED}: the particles keep their ancestors' weights for too long",
    Doubt.REJECTED: f"{_UNMIXED}: few of them were accepted",
    Doubt.UNCHECKED: (
        "the cross-check, SMC from another start, did not finish, so a missed mode cannot be "
        "ruled out"
    ),
    Doubt.DISPUTED: (
        "SMC from other starts disagrees, so the measure has several modes. log Z is the highest "
        "of the counts, and may still fall short"
    ),
    Doubt.THIN: (
        "the measure is nearly as thin as float32 rounding. Centre and standardize the columns"
    ),
}


def of_populations(found: Count, size: int, rough: bool) -> str:
    """`rough` says that the error is above what was aimed for."""
    if found.populations == 0:
        return "converged: w = 0 is the only solution"
    if found.doubt:
        reason = f"did not converge: {_DOUBTS[found.doubt]}"
    else:
        reason = f"converged: {found.populations} populations of {size}"
    return (
        f"{reason}. A higher effort would lower the error" if rough and not found.doubt else reason
    )
