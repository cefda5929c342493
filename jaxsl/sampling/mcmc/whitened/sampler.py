"""HMC in the geometry of the patterns, as a `Sampler`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.inference.table import width
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.outline import outline
from jaxsl.sampling.advice import ALLOW_ERRORS
from jaxsl.sampling.mcmc.exact_moves import ExactMoves
from jaxsl.sampling.mcmc.whitened import chains
from jaxsl.sampling.mcmc.whitened.chains import Chains, Charted
from jaxsl.sampling.mcmc.whitened.walls import GRAM_ENTRIES
from jaxsl.sampling.mcmc.whitened.warm_up import RHAT, Batch, Setup, set_up
from jaxsl.sampling.mcmc.window import LEAST_CHAINS, WINDOW, gathered
from jaxsl.sampling.options import Options
from jaxsl.sampling.outcome import Arrays, Findings, Outcome, Trajectory, Verdict
from jaxsl.sampling.sampler import Driver, Source

# Draws that follow a mixed window may be this much worse by chance.
_RHAT_SLACK = 0.1
# Past this `coarseness` of a chart, the guards cut a share of the measure that could be seen.
COARSE = 0.03
_STANDARDIZE = (
    "Load the table with center=True, standardize=True and bias=True "
    "(--center --standardize --bias)."
)
_RECENTRE = "Choose coordinates in which the polytope is wide beside its distance from 0."


def _trajectory(setup: Setup, n: int) -> Trajectory:
    """EP's own estimate, as a run that stays at t = 0."""
    found = setup.approximation
    values: Any = (0.0, found.mean @ found.mean / n, 0.0, found.iterations, found.converged)
    return Trajectory._make(np.array([value]) for value in values)


class WhitenedHmc(ExactMoves[Chains]):
    """It needs no start, and takes any valid ones that it is given.

    It is `dense` if the prior makes it whiten every direction, however few the patterns.
    """

    dense: bool = eqx.field(static=True, default=False)
    geometry: ClassVar[str] = "whitened"

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        found = super().planned(model, instance, options)
        return dataclasses.replace(found, dense=not outline(model.prior).isotropic)

    @property
    def _kept(self) -> int:
        return max(WINDOW, self.draws)

    def memory(self, m: int, n: int, chains: int) -> int:
        m += self.dense * n
        tables = 8 * (3 * m + 6 * width(m, n)) * n + 4 * min(m * m, GRAM_ENTRIES)
        return tables + 16 * max(chains, LEAST_CHAINS) * self._kept * n

    def length(self, target: Charted) -> int:
        return int(target.course.moves)

    def begin(self, target: Charted, keys: PRNGKeyArray, start: Array | None) -> Chains:
        return chains.begin(target, keys, start, self._kept)

    def step(self, target: Charted, keys: PRNGKeyArray, state: Chains, index: Array) -> Chains:
        return chains.move(target, keys, state, index)

    def finish(self, target: Charted, state: Chains) -> Outcome:
        return Outcome(state.weights)

    def run(self, source: Source, driver: Driver) -> Outcome:
        setup = source.once(self, lambda: set_up(source))
        batch = Batch(source, setup, driver)
        if batch.enter(self.refine - WINDOW):
            batch.mix(self.budget)
            if self.draws:
                batch.draw(self.draws)
        coarseness = float(batch.chart.coarseness)
        fair = batch.mixed and batch.mixing.rhat < RHAT + _RHAT_SLACK and coarseness < COARSE
        return Outcome(
            batch.state.weights[: driver.chains],
            np.full(driver.chains, fair),  # type: ignore[arg-type]
            _trajectory(setup, source.instance.n),
            batch.records(coarseness=coarseness),
        )

    def report(self, arrays: Arrays, ok: np.ndarray) -> Verdict:
        figures = gathered(arrays, ok) | {"coarseness": arrays["coarseness"].max().item()}
        return Verdict(arrays["converged"] & ok, figures)

    def warnings(self, findings: Findings) -> Iterator[str]:
        coarse = not findings.figure("coarseness") < COARSE
        mend = _STANDARDIZE if findings.instance.offsets is None else _RECENTRE
        if findings.separable:
            yield (
                f"{findings.failed}, although there are solutions: they are too thin for weights "
                f"in float32. {mend} {ALLOW_ERRORS}"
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
                f"may be biased. {mend}"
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
