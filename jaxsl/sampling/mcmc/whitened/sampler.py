"""HMC in the geometry of the patterns, as a `Sampler`."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.sampling.advice import ALLOW_ERRORS
from jaxsl.sampling.mcmc.exact_moves import ExactMoves
from jaxsl.sampling.mcmc.whitened import chains
from jaxsl.sampling.mcmc.whitened.chains import LEAST_CHAINS, Chains, Charted
from jaxsl.sampling.mcmc.whitened.chart import GRAM_ENTRIES
from jaxsl.sampling.mcmc.whitened.table import width
from jaxsl.sampling.mcmc.whitened.warm_up import RHAT, WINDOW, Batch, Setup, set_up
from jaxsl.sampling.outcome import Arrays, Findings, Outcome, Trajectory, Verdict
from jaxsl.sampling.sampler import Driver, Source

# Draws that follow a mixed window may be this much worse by chance.
_RHAT_SLACK = 0.1
# Past this `coarseness` of a chart, the guards cut a share of the measure that could be seen.
_COARSE = 0.03
_STANDARDIZE = (
    "Load the table with center=True, standardize=True and bias=True "
    "(--center --standardize --bias)."
)


def _trajectory(setup: Setup, n: int) -> Trajectory:
    """EP's own estimate, as a run that stays at t = 0."""
    found = setup.approximation
    values: Any = (0.0, found.mean @ found.mean / n, 0.0, found.iterations, found.converged)
    return Trajectory._make(np.array([value]) for value in values)


class WhitenedHmc(ExactMoves[Chains]):
    """It needs no start, and takes any valid ones that it is given."""

    geometry: ClassVar[str] = "whitened"

    @property
    def _kept(self) -> int:
        return max(WINDOW, self.draws)

    def memory(self, m: int, n: int, chains: int) -> int:
        tables = 8 * (3 * m + 6 * width(m, n)) * n + 4 * min(m * m, GRAM_ENTRIES)
        return tables + 16 * max(chains, LEAST_CHAINS) * self._kept * n

    def length(self, target: Charted) -> int:
        return int(target.course.moves)

    def begin(self, target: Charted, keys: PRNGKeyArray, start: Array | None) -> Chains:
        return chains.begin(target, keys, start, self._kept)

    def step(self, target: Charted, keys: PRNGKeyArray, state: Chains, index: Array) -> Chains:
        return chains.move(target, keys, state, index)

    def finish(self, target: Charted, state: Chains) -> Outcome:
        acceptance = state.accepted / target.course.moves.astype(np.float32)
        return Outcome(state.weights, records={"draws": state.draws, "acceptance": acceptance})

    def run(self, source: Source, driver: Driver) -> Outcome:
        setup = source.once(self, lambda: set_up(source))
        batch = Batch(source, setup, driver)
        if batch.enter(self.refine - WINDOW):
            batch.mix(self.budget)
            if self.draws:
                batch.draw(self.draws)
        weights, _, _, records = self.finish(batch.target, batch.state)
        assert records is not None
        (ess, rhat), coarseness = batch.mixing, float(batch.chart.coarseness)
        figures = {"ess": ess / len(weights), "rhat": rhat, "coarseness": coarseness}
        figures["moves"] = batch.course.end
        fair = batch.mixed and rhat < RHAT + _RHAT_SLACK and coarseness < _COARSE
        by_chain: Any = {name: np.full(len(weights), x) for name, x in figures.items()}
        by_chain |= {"repaired": batch.restarted, **records}
        return Outcome(
            weights[: driver.chains],
            np.full(driver.chains, fair),  # type: ignore[arg-type]
            _trajectory(setup, source.instance.n),
            {name: x[: driver.chains] for name, x in by_chain.items()},
        )

    def report(self, arrays: Arrays, ok: np.ndarray) -> Verdict:
        figures = {"repaired": int(arrays["repaired"].sum()), "moves": int(arrays["moves"].max())}
        figures |= {"coarseness": arrays["coarseness"].max().item()}
        judged = ok & ~np.isnan(arrays["rhat"])
        if judged.any():
            for name, gather in (("ess", np.sum), ("rhat", np.max), ("acceptance", np.mean)):
                figures[name] = gather(arrays[name][judged]).item()
        return Verdict(arrays["converged"] & ok, figures)

    def warnings(self, findings: Findings) -> Iterator[str]:
        coarse = not findings.figure("coarseness") < _COARSE
        if findings.separable:
            yield (
                f"{findings.failed}, although there are solutions: they are too thin for weights "
                f"in float32. {_STANDARDIZE} {ALLOW_ERRORS}"
            )
        elif findings.separable is None and not findings.ok.all():
            yield (
                f"{findings.failed}: HMC found no weights that meet every constraint. They are "
                f"probably beyond capacity. {ALLOW_ERRORS}"
            )
        if findings.converged[findings.ok].all():
            return
        if coarse:
            yield (
                "The measure is nearly as thin as the rounding of float32 weights, so the samples "
                f"may be biased. {_STANDARDIZE}"
            )
        elif findings.figure("acceptance") < 0.2:
            yield (
                f"{self._unmixed(findings)} It accepted only {findings.figure('acceptance'):.0%} "
                "of its moves, so more would not help. The model is too steep: soften it."
            )
        else:
            budget = 8 * max(self.budget, self._moves(findings))
            yield (
                f"{self._unmixed(findings)} Give it longer, with budget={budget} (--budget "
                f"{budget}). If R-hat does not fall, the measure has separate pieces."
            )
