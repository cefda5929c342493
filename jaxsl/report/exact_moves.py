"""The figures of exact moves and of annealing, and the reasons not to trust them, in words."""

import math
from collections.abc import Iterator

from jaxsl.report.advice import ALLOW_ERRORS
from jaxsl.report.findings import Findings
from jaxsl.sampling.mcmc.samplers import ExactMoves
from jaxsl.sampling.mcmc.whitened.setup import COARSE
from jaxsl.sampling.sampler import Stage
from jaxsl.sampling.zero import log_mass_of_zero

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
